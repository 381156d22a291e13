"""Handing a `Dataset` to a network, and turning its margins into errors and losses."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.network.inputs import Inputs, check_network, final_sigmoid
from ibpbench.backends.network.layers import Flatten
from ibpbench.backends.network.networks import Net, Network
from ibpbench.datasets.dataset import Dataset
from ibpbench.datasets.labels import SIGNS, listed
from ibpbench.errors import InputError

SIGMOID_CLASSES = ("1", "0")  # a single sigmoid is the probability of the label 1
_NAME_THE_OUTPUTS = "name its outputs with --output-labels, or in Python with net.with_classes(...)"


def require_dataset(net: Net, data: Dataset) -> None:
    """Refuse a `net` that is not a network, and `data` that is not a `Dataset`."""
    if not isinstance(data, Dataset):
        raise InputError(f"data must be a Dataset, not {type(data).__name__}: use Dataset(x, y)")
    check_network(net)


def check_data(net: Net, data: Dataset) -> None:
    """As `require_dataset`, and refuse images whose pixels `net` would read in another order."""
    require_dataset(net, data)
    given, taken = ([n for n in shape if n > 1] for shape in (data.shape, net.input_shape))
    if len(given) > 1 and len(taken) > 1 and given != taken:
        raise InputError(
            f"{data.name} has images of shape {data.shape}, channels first, but the network takes "
            f"{net.input_shape}: give the examples flat, in the network's order"
        )


def inputs_of(data: Dataset) -> Inputs:
    """The examples of `data` as a backend takes them. Unlike `data.x`, bytes stay bytes."""
    return Inputs(data._stored, data._divisor)


def as_classifier(net: Net, data: Dataset) -> Net:
    """`net` as a classifier of `data`: it gives logits, and it knows its classes."""
    net = without_final_sigmoid(net)
    if net.classes:
        return net
    names = dict(zip(_outputs_of_classes(net, data), data.classes, strict=True))
    return net.with_classes(tuple(names.get(k, str(k)) for k in range(max(2, net.outputs))))


def without_final_sigmoid(net: Net) -> Net:
    """`net`, or the logit before its sigmoid if that is its only output, as for an ONNX file."""
    if not isinstance(net, Network) or not (index := final_sigmoid(net)):
        return net
    before = [net.graph.before(index)] if index > 1 else []
    logit = net.with_layers(before if 1 < index == net.graph.last else [*before, Flatten()])
    logit.squashing = "Sigmoid"
    return logit.with_classes(net.classes or SIGMOID_CLASSES)


def is_rematched(net: Net, data: Dataset) -> bool:
    """Whether `net` trains on `data` otherwise than it would by the order of the classes alone."""
    if without_final_sigmoid(net) is not net:
        return True
    try:
        return _outputs_of_classes(net, data) != _presumed_outputs(net, data)
    except InputError:
        return True


def labels_for(net: Net, data: Dataset) -> NDArray[Any]:
    """The labels of `data` as `net` takes them: ±1 for one output, class indices for several.

    They are matched to the network's classes by name. The labels ±1, on either side, stand for the
    first and the second of two classes. A network that does not know its classes takes the data's
    in order, or, if those are too few, as the numbers of its outputs.
    """
    outputs = np.array(_outputs_of_classes(net, data))[data.labels]
    if outputs.min() < 0:
        raise InputError(
            f"{data.name} has the label {data.classes[data.labels[outputs.argmin()]]!r}, but the "
            f"network's classes are {listed(net.classes or ())}: keep fewer with --classes, or "
            f"{_NAME_THE_OUTPUTS}"
        )
    return 1.0 - 2.0 * outputs if net.outputs == 1 else outputs


def _outputs_of_classes(net: Net, data: Dataset) -> list[int]:
    """The index of each of the data's classes among the network's, or -1 if it is not there."""
    if net.classes is None:
        return _presumed_outputs(net, data)
    position = {name: index for index, name in enumerate(net.classes)}
    outputs = [position.get(name, -1) for name in data.classes]
    are_signs = SIGNS in (net.classes, data.classes) and len(position) == len(outputs) == 2
    # The label 1 of (0, 1) is the second class, and that of ±1 the first: which is meant?
    names_disagree = any(output not in (-1, index) for index, output in enumerate(outputs))
    return [0, 1] if are_signs and not names_disagree else outputs


def _presumed_outputs(net: Net, data: Dataset) -> list[int]:
    count = len(data.classes)
    if count == max(2, net.outputs):
        return list(range(count))
    misfit = (
        f"the labels do not fit: {data.name} has {count:,} classes, but the network has "
        f"{net.outputs:,} output{'s' * (net.outputs > 1)}"
    )
    if count > net.outputs:
        wanted = f"{net.outputs:,}" if net.outputs > 2 else "two"
        raise InputError(f"{misfit}: choose {wanted} classes with --classes")
    numbers = [int(name) if name.isdecimal() else net.outputs for name in data.classes]
    counts_from_one = sorted(numbers) == list(range(1, count + 1))
    if max(numbers) >= net.outputs or counts_from_one:
        raise InputError(
            f"{misfit}, and it is not clear which are {listed(data.classes)}: list all its classes "
            f"with --classes, or {_NAME_THE_OUTPUTS}"
        )
    return numbers


def is_certified(margins: NDArray[Any]) -> NDArray[np.bool_]:
    """(n,): whether all of an example's `margins` (n, rivals) are finite and above 0."""
    return (np.isfinite(margins) & (margins > 0)).all(axis=1)


def error_rate(margins: NDArray[Any]) -> float:
    """The share of examples that `margins` (n, rivals) do not certify: the clean error at ε = 0."""
    return float(np.mean(~is_certified(margins)))


def losses(margins: NDArray[Any]) -> NDArray[np.float64]:
    """(n,): each example's log(1 + Σ_k exp(-margin_k)), for `margins` (n, rivals)."""
    with np.errstate(invalid="ignore"):
        return np.logaddexp.reduce(-margins.astype(np.float64), axis=1, initial=0)


def mean_loss(margins: NDArray[Any]) -> float:
    """The mean of the `losses`."""
    return float(losses(margins).mean())
