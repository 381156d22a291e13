"""The layers of a general network, described once and free of frameworks.

Arrays are laid out as in PyTorch, and shapes leave out the batch axis. A layer is checked when a
`Network` is built from it: `fitted(shape)` gives its tidied form and the shape of its output.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from ibpbench.checks import finite_array, require_type, whole_number
from ibpbench.errors import InputError

Array: TypeAlias = Any  # NumPy's in a `Network`, and a framework's once on its device
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Dense:
    """x → W x + b, for `weight` (outputs, inputs) and `bias` (outputs,) or None."""

    weight: Array
    bias: Array = None
    frozen: bool = False
    array_names: ClassVar[tuple[str, ...]] = ("weight", "bias")

    def fitted(self, shape: Shape) -> tuple[Self, Shape]:
        weight, bias = _weight_and_bias(self, ("outputs", "inputs"))
        if len(shape) != 1:
            raise InputError(f"it takes a vector but is given {shape}; put a Flatten before it")
        if weight.shape[1] != shape[0]:
            raise InputError(f"it takes {weight.shape[1]} inputs but is given {shape[0]}")
        return replace(self, weight=weight, bias=bias), (len(weight),)


@dataclass(frozen=True, eq=False)
class Conv:
    """2-D cross-correlation over zero padding, for `weight` (outputs, inputs, height, width).

    `stride` and `padding` are one number or a (vertical, horizontal) pair.
    """

    weight: Array
    bias: Array = None
    stride: Any = 1
    padding: Any = 0
    frozen: bool = False
    array_names: ClassVar[tuple[str, ...]] = ("weight", "bias")

    def fitted(self, shape: Shape) -> tuple[Self, Shape]:
        weight, bias = _weight_and_bias(self, ("outputs", "inputs", "height", "width"))
        stride, padding = pair("stride", self.stride), pair("padding", self.padding, minimum=0)
        positions = _window_positions(shape, weight.shape[2:], stride, padding)
        if weight.shape[1] != shape[0]:
            raise InputError(f"it takes {weight.shape[1]} channels but is given {shape[0]}")
        layer = replace(self, weight=weight, bias=bias, stride=stride, padding=padding)
        return layer, (len(weight), *positions)


@dataclass(frozen=True, eq=False)
class Normalize:
    """x → (x - mean) / std, with one value in all or one per channel (per feature of a vector).

    As a layer it leaves ε in the units of the raw input. It is never trained.
    """

    mean: Array
    std: Array
    array_names: ClassVar[tuple[str, ...]] = ("mean", "std")

    def fitted(self, shape: Shape) -> tuple[Self, Shape]:
        arrays = {name: finite_array(name, getattr(self, name)) for name in self.array_names}
        for name, array in arrays.items():
            if array.size not in (1, shape[0]):
                raise InputError(f"{name} has {array.size} values for {shape[0]} channels")
        if (arrays["std"] <= 0).any():
            raise InputError("std must be positive")
        mean, std = (np.resize(array, shape[0]) for array in arrays.values())
        return replace(self, mean=mean, std=std), shape


@dataclass(frozen=True)
class ReLU:
    """x → max(x, 0), with derivative 0 at 0."""

    array_names: ClassVar[tuple[str, ...]] = ()

    def fitted(self, shape: Shape) -> tuple[Self, Shape]:
        return self, shape


@dataclass(frozen=True)
class Flatten:
    """(channels, height, width) → a vector, in that order."""

    array_names: ClassVar[tuple[str, ...]] = ()

    def fitted(self, shape: Shape) -> tuple[Self, Shape]:
        return self, (math.prod(shape),)


@dataclass(frozen=True)
class _Pool:
    kernel: Any
    stride: Any = None
    array_names: ClassVar[tuple[str, ...]] = ()

    def fitted(self, shape: Shape) -> tuple[Self, Shape]:
        kernel = pair("kernel", self.kernel)
        stride = kernel if self.stride is None else pair("stride", self.stride)
        positions = _window_positions(shape, kernel, stride, (0, 0))
        return replace(self, kernel=kernel, stride=stride), (shape[0], *positions)


@dataclass(frozen=True)
class AvgPool(_Pool):
    """The mean of each window, without padding. `stride` defaults to `kernel`."""


@dataclass(frozen=True)
class MaxPool(_Pool):
    """The maximum of each window, without padding. `stride` defaults to `kernel`."""


Layer: TypeAlias = Dense | Conv | Normalize | ReLU | Flatten | AvgPool | MaxPool


def trained_arrays(layers: Sequence[Layer]) -> list[Array]:
    """The weight, then the bias if any, of each layer that is not frozen."""
    return [getattr(layer, name) for layer in layers for name in _trained_names(layer)]


def with_trained_arrays(layers: Sequence[Layer], arrays: Sequence[Array]) -> tuple[Layer, ...]:
    """`layers` with `arrays` in the place of their `trained_arrays`."""
    if len(arrays) != (count := sum(len(_trained_names(layer)) for layer in layers)):
        raise InputError(f"the network has {count} trained arrays, but {len(arrays)} were given")
    remaining = iter(arrays)
    return tuple(
        replace(layer, **{name: next(remaining) for name in _trained_names(layer)})
        for layer in layers
    )


def layer_arrays(layer: Layer) -> dict[str, Array]:
    """Every array that `layer` holds, trained or not, by field name."""
    arrays = {name: getattr(layer, name) for name in layer.array_names}
    return {name: array for name, array in arrays.items() if array is not None}


def _trained_names(layer: Layer) -> list[str]:
    trained = isinstance(layer, Dense | Conv) and not layer.frozen
    return list(layer_arrays(layer)) if trained else []


def _weight_and_bias(layer: Dense | Conv, axes: tuple[str, ...]) -> tuple[Array, Array]:
    require_type("frozen", layer.frozen, bool | np.bool_, "true or false")
    weight = finite_array("weight", layer.weight)
    if weight.ndim != len(axes) or weight.size == 0:
        raise InputError(f"weight must have shape ({', '.join(axes)}), not {weight.shape}")
    bias = None if layer.bias is None else finite_array("bias", layer.bias)
    if bias is not None and bias.shape != weight.shape[:1]:
        raise InputError(f"bias must have shape {weight.shape[:1]}, not {bias.shape}")
    return weight, bias


def pair(name: str, value: Any, *, minimum: int = 1) -> Shape:
    """One number or two, as a (vertical, horizontal) pair."""
    sides = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(sides) != 2:
        raise InputError(f"{name} must be one number or two, not {value!r}")
    return tuple(whole_number(name, entry, minimum=minimum) for entry in sides)


def _window_positions(shape: Shape, kernel: Shape, stride: Shape, padding: Shape) -> Shape:
    if len(shape) != 3:
        raise InputError(f"it takes an image (channels, height, width) but is given {shape}")
    sides = zip(shape[1:], kernel, stride, padding, strict=True)
    positions = tuple((side + 2 * pad - size) // step + 1 for side, size, step, pad in sides)
    if min(positions) < 1:
        raise InputError(f"its {kernel} window does not fit in an image of {shape[1:]}")
    return positions
