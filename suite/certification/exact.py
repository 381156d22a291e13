"""A small network's outputs in fractions, which settle a tie wherever they are rational."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.layer_tree import layer_arrays, map_leaves, shaped_leaves
from ibpbench.backends.layers import (
    Activation,
    Affine,
    BatchNorm,
    Clamp,
    Conv,
    Dense,
    Layer,
    LeakyReLU,
    Normalize,
    ReLU,
    Residual,
    Sigmoid,
    Tanh,
)
from ibpbench.backends.networks import Network
from ibpbench.backends.numpy.rules import apply
from ibpbench.checks import finite_array
from ibpbench.suite.certification.places import largest_array

Fractions: TypeAlias = NDArray[np.object_]

_MOST_OPERATIONS = 20_000  # in a forward pass: a tenth of a second in fractions
_MOST_BITS = 10_000  # in a denominator, which grows with each different divisor

fractions: Any = np.frompyfunc(Fraction, 1, 1)


class _DeclinedError(Exception):
    """A value may be irrational, or is too long to go on with."""


def exact_outputs(net: Network, points: NDArray[Any]) -> dict[int, Fractions]:
    """The outputs (1, outputs) at each of `points` (n, d) that can be worked out, by its row."""
    if _operations(net) > _MOST_OPERATIONS:
        return {}
    layers, outputs = map_leaves(_in_fractions, net.layers), {}
    for row, point in enumerate(points):
        with suppress(_DeclinedError):
            outputs[row] = _forward(layers, fractions(point).reshape(1, *net.input_shape))
    return outputs


def _operations(net: Network) -> int:
    total = 0
    for layer, given, produced in shaped_leaves(net.layers, net.shapes):
        terms = layer.weight[0].size if isinstance(layer, Dense | Conv) else 1
        total += max(terms * math.prod(produced), largest_array(layer, given, produced))
    return total


def _in_fractions(layer: Layer) -> Layer:
    """`layer` without a float in it: one would round each fraction that it met."""
    arrays = {name: finite_array(name, array) for name, array in layer_arrays(layer).items()}
    scalars = {name: value for name, value in vars(layer).items() if isinstance(value, float)}
    return replace(layer, **{name: fractions(value) for name, value in (arrays | scalars).items()})


def _forward(layers: Sequence[Layer], x: Fractions) -> Fractions:
    for layer in layers:
        x = fractions(_apply(layer, x))  # a whole number would be divided in floats
        if any(value.denominator.bit_length() > _MOST_BITS for value in x.flat):
            raise _DeclinedError
    return x


def _apply(layer: Layer, x: Fractions) -> NDArray[Any]:
    """The reference's own rule, wherever that keeps fractions exact."""
    reference: Any = apply
    match layer:
        case Residual(body, shortcut):
            return _forward(body, x) + _forward(shortcut, x)
        case BatchNorm(weight, bias, mean, variance, epsilon):
            roots = np.array([_root(value + epsilon) for value in variance])
            scaling = Affine(np.ones_like(roots) if weight is None else weight, bias)
            return _forward([Normalize(mean, roots), scaling], x)
        case Sigmoid() | Tanh() if not x.any():  # 0 is the only place where they are rational
            return x + Fraction(1, 2) if isinstance(layer, Sigmoid) else x
        case Activation() if not isinstance(layer, ReLU | LeakyReLU | Clamp):
            raise _DeclinedError
    return reference(layer, x)


def _root(square: Fraction) -> Fraction:
    root = Fraction(math.isqrt(square.numerator), math.isqrt(square.denominator))
    if root**2 != square:
        raise _DeclinedError
    return root
