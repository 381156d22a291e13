"""What a model expects of its data: a pixel order, a normalisation and a label for each output.

Pixels and labels are only rearranged, which is exact. The normalisation becomes the model's first
layer, so ε stays in the data's units and the prover bounds its rounding like any other layer's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ibpbench.backends.network.inputs import check_example_shape
from ibpbench.backends.network.layers import Normalize, Permute, Reshape, Shape
from ibpbench.backends.network.networks import Net
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.checks import finite_array
from ibpbench.datasets.dataset import Dataset, has_channels_last
from ibpbench.datasets.labels import class_indices, named_classes
from ibpbench.errors import InputError, require_known
from ibpbench.suite.evaluation import require_dataset, without_final_sigmoid

_FEWEST_FOR_CHANCE = 10  # examples
_NEAR_CHANCE = 0.75  # of chance's error

# Channel, height and width, from the axis that changes most slowly to the one that changes fastest.
ORDERS = tuple(map("".join, permutations("chw")))


@dataclass(frozen=True)
class Expectations:
    """What the user has stated. `certify` describes each field, and None leaves it unstated."""

    data_order: str | None = None
    model_order: str | None = None
    mean: ArrayLike | None = None
    std: ArrayLike | None = None
    output_labels: Sequence[object] | None = None

    def __post_init__(self) -> None:
        for order in self.data_order, self.model_order:
            if order is not None:
                require_known("pixel order", order, ORDERS)

    def applied(self, net: Net, data: Dataset) -> tuple[Net, Dataset]:
        """`net` behind its normalisation, and `data` in the model's order of pixels and labels."""
        require_dataset(net, data)
        net = self._labelled(net)
        arranged = self.arranged(net, data)
        if (layer := self.normalization(net, data)) is not None:
            network = net.as_network()
            net = network.with_layers([layer, network.graph])
        return net, arranged

    def built_in(self, net: Net, data: Dataset) -> Net:
        """The network of `applied`, behind layers that put the pixels of `data` in its order."""
        (given, taken), (prepared, _) = self._orders(net, data), self.applied(net, data)
        if given == taken:
            return prepared
        network, sides = prepared.as_network(), self._sides_as_given(net, data)
        moves = Reshape(sides), Permute(tuple(map(given.index, taken))), Reshape(net.input_shape)
        return network.with_layers([*moves, network.graph], data.shape)

    def arranged(self, net: Net, data: Dataset) -> Dataset:
        """`data` with its pixels in the order of the inputs, and its classes in the outputs'."""
        check_example_shape(net, (len(data), math.prod(data.shape)), data.name)
        x, (given, taken) = self._in_model_order(net, data, data._stored), self._orders(net, data)
        if is_image(data.shape) and is_image(net.input_shape):
            self._require_shape(x.shape[1:], net, data)
        is_reordering = net.classes and set(net.classes) == set(data.classes)
        classes = tuple(net.classes or ()) if is_reordering else data.classes
        if given == taken and classes == data.classes:
            return data
        labels = class_indices(np.array(data.classes), classes)[data.labels]
        return Dataset._of(x, labels, classes, data._origin)

    def perturbation(self, net: Net, data: Dataset, given: Perturbation) -> Perturbation:
        """`given`, with its values for each feature of `data` in the order of the inputs."""
        require_dataset(net, data)
        given.require_fit(data.shape)
        if len(data.shape) == 1:  # flat data has no shape to tell channels first from last
            given.require_fit(self._sides_as_given(net, data))
        return given.rearranged(lambda values: self._in_model_order(net, data, values).ravel())

    def _in_model_order(self, net: Net, data: Dataset, x: NDArray[Any]) -> NDArray[Any]:
        given, taken = self._orders(net, data)
        if given == taken:
            return x.reshape(-1, *data.shape)
        x = x.reshape(-1, *self._sides_as_given(net, data))
        return x.transpose(0, *(1 + given.index(axis) for axis in taken))

    def _sides_as_given(self, net: Net, data: Dataset) -> Shape:
        given, taken = self._orders(net, data)
        if given == taken:
            return net.input_shape
        return tuple(map(self.image_sides(net, data).__getitem__, given))

    def normalization(self, net: Net, data: Dataset) -> Normalize | None:
        """The layer that computes (x - mean) / std on the model's input, if either is stated."""
        if self.mean is None and self.std is None:
            return None
        mean = self._spread("--mean", 0.0 if self.mean is None else self.mean, net, data)
        std = self._spread("--std", 1.0 if self.std is None else self.std, net, data)
        if (std <= 0).any():
            raise InputError(f"--std must be positive, not {std.min():g}")
        return Normalize(mean, std)

    def image_sides(self, net: Net, data: Dataset) -> dict[str, int]:
        """The lengths of the axes "c", "h" and "w": the data's, the model's, or else a square's."""
        if is_image(data.shape):
            return dict(zip("chw", data.shape, strict=True))
        if is_image(net.input_shape):
            sides, order = _long_sides(net.input_shape), self._model_order(net, data)
            axes = order if len(sides) == 3 else order.replace("c", "")
            return {"c": 1} | dict(zip(axes, sides, strict=True))
        size = math.prod(data.shape)
        for channels in 1, 3:
            if channels * (side := math.isqrt(size // channels)) ** 2 == size:
                return {"c": channels, "h": side, "w": side}
        raise InputError(
            f"the data and the model are both flat, and {size:,} values make no square image: "
            "to state a pixel order or a value for each channel, save the data as (n, C, H, W)"
        )

    def sentences(self, net: Net, data: Dataset) -> list[str]:
        """What `applied` does to `net` and `data`, for the description of a result."""
        given, taken = self._orders(net, data)
        said = []
        if given != taken:
            said.append(f"Pixels are put from the order {given} into the model's, {taken}.")
        if self.mean is not None or self.std is not None:
            mean, std = _shown(self.mean, "0"), _shown(self.std, "1")
            said.append(f"The model is given (x - {mean}) / {std}, and ε is in the units of x.")
        if len(data.classes) < net.outputs and not (net.classes or self.output_labels):
            said.append(f"Each class is the output of that number, among {net.outputs}.")
        return said

    def _orders(self, net: Net, data: Dataset) -> tuple[str, str]:
        """The order in which the data has its pixels, and that in which the model takes them."""
        taken = self._model_order(net, data)
        if is_image(data.shape):
            if self.data_order is not None:
                raise InputError(
                    f"--data-order is for flat rows, and {data.name} has images of shape "
                    f"{data.shape}: give the order that the model takes them in as --model-order"
                )
            return "chw", taken
        if self.model_order is not None and self.data_order is None:
            raise InputError(f"{data.name} has flat rows: give their order too, as --data-order")
        return self.data_order or taken, taken

    def _model_order(self, net: Net, data: Dataset) -> str:
        """As stated, or else as the shape of the model's input shows, or else channels first."""
        if self.model_order is not None:
            return self.model_order
        if not is_image(data.shape):
            return "hwc" if has_channels_last(net.input_shape) else "chw"
        if _long_sides(data.shape) == _long_sides(net.input_shape):
            return "chw"
        # The model has its channels last, or the data still has, as with two channels.
        channels, height, width = data.shape
        moved: dict[Shape, str] = {
            (height, width, channels): "hwc",
            (width, channels, height): "wch",
        }
        return moved.get(net.input_shape, "chw")

    def _require_shape(self, shape: Shape, net: Net, data: Dataset) -> None:
        if _long_sides(shape) != _long_sides(net.input_shape):
            raise InputError(
                f"{data.name} has images of shape {shape}, but the network takes "
                f"{net.input_shape}: give the order of its axes as --model-order, such as hwc"
            )

    def _labelled(self, net: Net) -> Net:
        """`net` as logits, with any `output_labels` in the place of the classes that it knows."""
        net = without_final_sigmoid(net)
        if self.output_labels is None:
            return net
        classes = named_classes("--output-labels", self.output_labels)
        if len(classes) != (count := max(2, net.outputs)):
            raise InputError(
                f"--output-labels needs {count:,} labels, not {len(classes)}: one for each output, "
                "or for a single output the positive label and then the other"
            )
        return net.with_classes(classes)

    def _spread(self, flag: str, given: ArrayLike, net: Net, data: Dataset) -> NDArray[Any]:
        """One value, or else a value for each of the model's inputs, in their shape."""
        values = finite_array(flag, given).astype(np.float64).ravel()
        if values.size == 1:
            return values
        if values.size != math.prod(net.input_shape):
            sides, order = self.image_sides(net, data), self._model_order(net, data)
            if values.size != sides["c"]:
                raise InputError(
                    f"{flag} has {values.size} values: give one, one for each of the "
                    f"{sides['c']} channels, or one for each of the model's inputs"
                )
            values = values.reshape([-1 if axis == "c" else 1 for axis in order])
            values = np.broadcast_to(values, [sides[axis] for axis in order]).copy()
        return values.reshape(net.input_shape)


def near_chance_warning(clean_error: float, data: Dataset) -> str | None:
    """A warning if the clean error on `data` is near that of a guess, or above it."""
    chance = 1 - 1 / len(data.classes)
    if len(data) < _FEWEST_FOR_CHANCE or clean_error < _NEAR_CHANCE * chance:
        return None
    return (
        f"the clean error is {clean_error:.0%} (chance: {chance:.0%}): if the model is trained, it "
        "may expect other data, so see --data-order, --model-order, --mean, --std, --scale and "
        "--output-labels"
    )


def is_image(shape: Shape) -> bool:
    """Whether an example of `shape` has more than one axis, apart from those of length 1."""
    return len(_long_sides(shape)) > 1


def _shown(values: ArrayLike | None, default: str) -> str:
    if values is None:
        return default
    numbers = [f"{value:g}" for value in np.ravel(values)]
    return (
        numbers[0]
        if len(numbers) == 1
        else f"({', '.join(numbers[:4])}{', ...' * (len(numbers) > 4)})"
    )


def _long_sides(shape: Shape) -> list[int]:
    return [side for side in shape if side > 1]
