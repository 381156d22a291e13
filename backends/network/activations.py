"""Functions of one value. Bounds, relaxations, splits and file formats follow from their facts."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from ibpbench.backends.network.layers import Array, Layer, Shape
from ibpbench.checks import finite_number, fraction
from ibpbench.errors import InputError


class Activation(Layer):
    """A function f that is applied to each value. At a kink it takes the lesser slope.

    Attributes:
        increasing: whether f never decreases, which every bound requires.
        curvature: a bound on |f''| between the kinks. It is 0 if f is piecewise linear.
        torch_name, onnx_name: its function in `torch.nn.functional` and its ONNX operator. The
            class itself is named as in `torch.nn`. One with settings has rules of its own instead.
        torch_defaults: the further arguments of torch's function, with the values that give f.
    """

    increasing: ClassVar[bool] = False
    curvature: ClassVar[float] = math.inf
    torch_name: ClassVar[str | None] = None
    onnx_name: ClassVar[str | None] = None
    torch_defaults: ClassVar[tuple[tuple[str, float], ...]] = ()

    @property
    def kinks(self) -> tuple[float, ...]:
        """The points at which f has no derivative."""
        return ()

    def value(self, ops: Any, x: Array) -> Array:
        """f(x), by a framework's `ops`."""
        raise self.has_no_rule("evaluation")

    def fitted(self, shape: Shape) -> tuple[Self, Shape]:
        return self, shape


class Rectifier(Activation):
    """x → max(x, slope x), whose relaxation has a free slope for α-CROWN to optimise."""

    increasing, curvature = True, 0.0
    slope: float = 0.0

    @property
    def kinks(self) -> tuple[float, ...]:
        return (0.0,)


@dataclass(frozen=True)
class ReLU(Rectifier):
    """x → max(x, 0), with derivative 0 at 0."""

    torch_name, onnx_name = "relu", "Relu"

    def value(self, ops: Any, x: Array) -> Array:
        return ops.relu(x)


@dataclass(frozen=True)
class LeakyReLU(Rectifier):
    """x → max(x, slope x), for a `slope` between 0 and 1."""

    slope: float = 0.01

    def value(self, ops: Any, x: Array) -> Array:
        return ops.where(x > 0, x, self.slope * x)

    def fitted(self, shape: Shape) -> tuple[Self, Shape]:
        return replace(self, slope=fraction("slope", self.slope)), shape


@dataclass(frozen=True)
class Sigmoid(Activation):
    """x → 1 / (1 + exp(-x))."""

    increasing, curvature = True, 0.0963
    torch_name, onnx_name = "sigmoid", "Sigmoid"

    def value(self, ops: Any, x: Array) -> Array:
        return ops.sigmoid(x)


@dataclass(frozen=True)
class Tanh(Activation):
    """x → tanh(x)."""

    increasing, curvature = True, 0.77
    torch_name, onnx_name = "tanh", "Tanh"

    def value(self, ops: Any, x: Array) -> Array:
        return ops.tanh(x)


@dataclass(frozen=True)
class Softplus(Activation):
    """x → log(1 + exp(x))."""

    increasing, curvature = True, 0.251
    torch_name, onnx_name = "softplus", "Softplus"
    torch_defaults = (("beta", 1.0), ("threshold", 20.0))

    def value(self, ops: Any, x: Array) -> Array:
        return ops.softplus(x)


@dataclass(frozen=True)
class Clamp(Activation):
    """x → min(max(x, low), high), which clips each value. An end of None is left out."""

    low: float | None = None
    high: float | None = None
    increasing, curvature = True, 0.0

    @property
    def kinks(self) -> tuple[float, ...]:
        return tuple(end for end in (self.low, self.high) if end is not None)

    def value(self, ops: Any, x: Array) -> Array:
        # The frameworks' own clips differ in their derivative at an end.
        x = x if self.low is None else ops.where(x <= self.low, self.low, x)
        return x if self.high is None else ops.where(x >= self.high, self.high, x)

    def fitted(self, shape: Shape) -> tuple[Self, Shape]:
        low = None if self.low is None else finite_number("low", self.low)
        high = None if self.high is None else finite_number("high", self.high)
        if low is not None and high is not None and low > high:
            raise InputError(f"low must not exceed high, but they are {low:g} and {high:g}")
        return replace(self, low=low, high=high), shape


ACTIVATIONS: tuple[type[Activation], ...] = (ReLU, LeakyReLU, Sigmoid, Tanh, Softplus, Clamp)
