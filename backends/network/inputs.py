"""Checks on the examples, labels and boxes that are given to a network."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ibpbench.backends.network.activations import Sigmoid
from ibpbench.backends.network.layers import Flatten, Reshape, Shape
from ibpbench.backends.network.networks import Net, Network
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.checks import finite_array, require_type
from ibpbench.errors import InputError


@dataclass(frozen=True, eq=False)
class Inputs:
    """Finite examples (n, d) as they are stored: floats, or bytes that stand for byte / divisor."""

    stored: NDArray[Any]
    divisor: float = 1.0

    @property
    def is_bytes(self) -> bool:
        return self.stored.dtype == np.uint8

    def floats(self, dtype: DTypeLike = np.float64) -> NDArray[Any]:
        """The values. Bytes are divided in float64 and rounded to `dtype`, with no copy between."""
        if not self.is_bytes:
            return self.stored
        return np.divide(self.stored, self.divisor, np.empty_like(self.stored, dtype), dtype=float)

    def extremes(self) -> NDArray[Any]:
        """(2, d): the least and the greatest value of each feature."""
        return Inputs(np.array([self.stored.min(0), self.stored.max(0)]), self.divisor).floats()

    def block(self, rows: slice) -> "Inputs":
        return Inputs(self.stored[rows], self.divisor)


def check_network(net: object) -> None:
    """Refuse what is not a network."""
    require_type("net", net, Net, "a TwoLayerNet or a Network")


def final_sigmoid(net: Net) -> int | None:
    """The index of the sigmoid that gives the network's only output, if there is one."""
    if not isinstance(net, Network) or net.squashing or net.outputs != 1:
        return None
    steps = [node for node in net.graph.nodes if not isinstance(node.layer, Flatten | Reshape)]
    return steps[-1].index if steps and isinstance(steps[-1].layer, Sigmoid) else None


def require_logits(net: Net) -> None:
    """Refuse a network whose margin y f(x) would have the sign of y whatever the example."""
    if final_sigmoid(net):
        raise InputError("a margin needs the logit: leave out the network's final Sigmoid")


def check_examples(net: Net, x: ArrayLike, name: str = "x") -> NDArray[Any]:
    """`x` as (n, d), from flat examples or from examples of the network's input shape."""
    check_network(net)
    x = finite_array(name, x)
    check_example_shape(net, x.shape, name)
    return x.reshape(len(x), -1)


def check_examples_and_labels(
    net: Net, x: ArrayLike | Inputs, y: ArrayLike, perturbation: Perturbation
) -> tuple[Inputs, NDArray[np.int64]]:
    """The examples and their class indices, checked against `net` and `perturbation`."""
    require_logits(net)
    if isinstance(x, Inputs):
        check_network(net)
        check_example_shape(net, x.stored.shape, "x")
    else:
        flat = check_examples(net, x)
        perturbation.require_fit(np.shape(x)[1:])  # a flat network takes images in any order
        x = Inputs(flat)
    labels = check_labels(net, y, len(x.stored))
    perturbation.require_fit(net.input_shape)
    if perturbation.clip:
        perturbation.require_inside(x.extremes())
    return x, labels


def check_example_shape(net: Net, shape: Shape, name: str) -> None:
    """Refuse a batch of `shape` unless its examples are flat or have the network's input shape.

    The right number of values is not enough, since images may have their channels last. A network
    whose input is flat takes any shape of the right size.
    """
    dim = math.prod(net.input_shape)
    flattens = len(net.input_shape) == 1 and len(shape) > 1 and math.prod(shape[1:]) == dim
    if not (flattens or shape[1:] in ((dim,), net.input_shape)):
        expected = ", ".join(map(str, net.input_shape))
        raise InputError(f"{name} has shape {shape}, but the network takes (n, {expected})")
    if shape[0] == 0:
        raise InputError(f"{name} has shape {shape}: there are no examples")


def check_label_shape(shape: Shape, count: int) -> None:
    """Refuse labels of `shape` unless there is exactly one for each of `count` examples."""
    if shape != (count,):
        raise InputError(f"the labels y must have shape ({count},), one each, not {shape}")


def check_labels(net: Net, y: ArrayLike, count: int) -> NDArray[np.int64]:
    """`y` as class indices (count,). For one output it is ±1, and +1 is class 0."""
    y = finite_array("y", y)
    check_label_shape(y.shape, count)
    if net.outputs == 1:
        wrong, wanted = np.abs(y) != 1, "one output takes labels +1 and -1"
    else:
        wrong = (y < 0) | (y >= net.outputs) | (y != np.floor(y))
        wanted = f"{net.outputs} outputs takes labels 0 to {net.outputs - 1}"
    if wrong.any():
        index = wrong.argmax()
        raise InputError(f"a network with {wanted}, but y[{index}] is {y[index]:g}")
    return (y < 0 if net.outputs == 1 else y).astype(np.int64)


def check_box(net: Net, lower: ArrayLike, upper: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
    """Check the corners of n boxes, and return each as (n, d). `lower` may equal `upper`."""
    lower, upper = check_examples(net, lower, "lower"), check_examples(net, upper, "upper")
    if lower.shape != upper.shape:
        raise InputError(f"lower has shape {lower.shape}, but upper has shape {upper.shape}")
    if (lower > upper).any():
        example, feature = np.argwhere(lower > upper)[0]
        raise InputError(f"lower exceeds upper in example {example}, feature {feature}")
    return lower, upper
