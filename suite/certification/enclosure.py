"""IBP in float64 that rounds outwards, so that its intervals hold the real-valued network.

docs/certification.md derives the error bounds, one rounding at a time: change both together.
Every sum is a plain matrix product, and every activation is flat, (n, units).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ibpbench.backends.layer_tree import layer_arrays
from ibpbench.backends.layers import (
    AvgPool,
    Conv,
    Dense,
    Flatten,
    Layer,
    MaxPool,
    Normalize,
    ReLU,
    Shape,
)
from ibpbench.backends.memory import blocks, require_memory
from ibpbench.backends.networks import Network
from ibpbench.suite.certification.claims import Claim, Indices
from ibpbench.suite.certification.rounding import Box, Floats, require_ieee_arithmetic

Rule: TypeAlias = Callable[[Floats, Floats], Box]

# Added to whatever is not zero. Its square is far above anything that underflow can lose, and yet
# an exact zero stays exact, which decides the ties of a dead network.
_FLOOR = 2.0**-400


class Enclosure:
    """Intervals that provably contain differences of the outputs of `net` over boxes."""

    def __init__(self, net: Network) -> None:
        require_ieee_arithmetic()
        weights = sum(array.size for layer in net.layers for array in layer_arrays(layer).values())
        require_memory(17 * weights, "certifying this network", "choose a smaller one")
        *body, head = net.layers
        if not isinstance(head, Dense):
            body, head = [*body, head], Dense(np.eye(net.outputs))
        self._rules = [_rule(layer, shape) for layer, shape in zip(body, net.shapes, strict=False)]
        # The last row is the constant 0 that follows the outputs in a `Claim`.
        self._head_weight = np.pad(head.weight.astype(np.float64), [(0, 1), (0, 0)])
        self._head_bias = np.pad(_bias(head), (0, 1))
        # A block stays in the cache, unless reading the weights again for each would cost more.
        widest = max(map(_values_read, net.layers, net.shapes, net.shapes[1:]))
        self._block_size = max(1, max(2**19, weights // 8) // widest)

    def differences(self, lower: Floats, upper: Floats, claim: Claim, cases: Indices) -> Box:
        """Two of (n, comparisons): bounds on the left sides of `claim` over the boxes (n, d).

        Each difference is folded into the last layer. After an overflow they are (-∞, ∞).
        """
        require_ieee_arithmetic()
        bounds = np.empty((2, len(cases), len(claim.gaps)))
        with np.errstate(all="ignore"):
            for case in np.unique(cases):
                rules = [*self._rules, self._folded_head(claim.ahead[case], claim.behind[case])]
                members = np.flatnonzero(cases == case)
                for block in blocks(len(members), self._block_size):
                    rows = members[block]
                    bounds[:, rows] = _propagate(rules, lower[rows], upper[rows])
        return bounds[0], bounds[1]

    def _folded_head(self, ahead: Indices, behind: Indices) -> Rule:
        weight, bias = self._head_weight, self._head_bias
        return _Affine(weight[ahead] - weight[behind], bias[ahead] - bias[behind])


def _propagate(rules: list[Rule], lower: Floats, upper: Floats) -> Box:
    finite = np.ones((len(lower), 1), bool)
    for rule in rules:
        lower, upper = rule(lower, upper)
        # At once: a sum that overflowed to -∞ may really be positive, and a ReLU would hide it.
        finite &= np.isfinite(upper - lower).all(axis=1, keepdims=True)
    return np.where(finite, lower, -np.inf), np.where(finite, upper, np.inf)


def _rule(layer: Layer, shape: Shape) -> Rule:
    match layer:
        case Dense(weight):
            return _Affine(weight, _bias(layer))
        case Conv(weight, _, stride, padding):
            taps = _taps(shape, weight.shape[2:], stride, padding)
            matrix = weight.reshape(len(weight), -1)
            return _Affine(matrix, _bias(layer), taps.reshape(matrix.shape[1], -1))
        case AvgPool(kernel, stride):
            shares = np.full((1, math.prod(kernel)), 1 / math.prod(kernel))
            return _Affine(shares, np.zeros(1), _taps(shape, kernel, stride))
        case Normalize(mean, std):
            mean, std = (np.repeat(a.astype(np.float64), math.prod(shape[1:])) for a in (mean, std))
            return partial(_normalize, mean, std)
        case MaxPool(kernel, stride):
            taps = _taps(shape, kernel, stride)
            return _exact(lambda x: x.take(taps, axis=1).max(axis=2).reshape(len(x), -1))
        case ReLU():
            return _exact(lambda x: np.maximum(x, 0))
        case Flatten():
            return _exact(lambda x: x)


def _exact(increasing: Callable[[Floats], Floats]) -> Rule:
    return lambda lower, upper: (increasing(lower), increasing(upper))


def _normalize(mean: Floats, std: Floats, lower: Floats, upper: Floats) -> Box:
    def moved(end: Floats, outwards: int) -> Floats:
        shifted = end - mean
        scaled = shifted / std
        return scaled + outwards * (_slack(0) * np.abs(scaled) + _FLOOR * (shifted != 0))

    return moved(lower, -1), moved(upper, 1)


class _Affine:
    """z → W z + b, on the whole of z or on each window of `taps` (..., terms, positions)."""

    def __init__(self, weight: NDArray[Any], bias: Floats, taps: Indices | None = None) -> None:
        self._weight, self._bias, self._taps = weight.astype(np.float64, copy=False), bias, taps
        self._slack = _slack(weight.shape[1])
        self._magnitude = np.abs(self._weight)
        np.maximum(self._magnitude, _FLOOR, out=self._magnitude, where=self._weight != 0)
        self._bias_error = self._slack * np.abs(bias) + _FLOOR * (bias != 0)

    def __call__(self, lower: Floats, upper: Floats) -> Box:
        centre = (lower + upper) / 2
        spread = np.maximum(upper - centre, centre - lower)
        spread += self._slack * np.abs(centre)
        spread += _FLOOR * ((lower != 0) | (upper != 0))
        centre = self._product(self._weight, centre, self._bias)
        radius = self._product(self._magnitude, spread, self._bias_error)
        radius *= 1 + self._slack
        return centre - radius, centre + radius

    def _product(self, weight: Floats, x: Floats, bias: Floats) -> Floats:
        if self._taps is None:
            return x @ weight.T + bias
        windows = np.hstack([x, np.zeros((len(x), 1))]).take(self._taps, axis=1)
        return (weight @ windows + bias[:, None]).reshape(len(x), -1)


def _slack(terms: int) -> float:
    """2 (n + 8) u, which outweighs every rounding in a layer whose sums have n terms."""
    return (terms + 8) * 2.0**-52


def _bias(layer: Dense | Conv) -> Floats:
    return np.zeros(len(layer.weight)) if layer.bias is None else layer.bias.astype(np.float64)


def _taps(shape: Shape, kernel: Shape, stride: Shape, padding: Shape = (0, 0)) -> Indices:
    """(channels, window, positions): each window's places in a flat image. Padding is one past."""
    size = math.prod(shape)
    borders = [(side, side) for side in (0, *padding)]
    places = np.pad(np.arange(size).reshape(shape), borders, constant_values=size)
    windows = sliding_window_view(places, kernel, axis=(1, 2))
    strided = windows[:, :: stride[0], :: stride[1]].transpose(0, 3, 4, 1, 2)
    return strided.reshape(shape[0], math.prod(kernel), -1)


def _values_read(layer: Layer, given: Shape, produced: Shape) -> int:
    """The size of the largest array that `layer` needs for one example."""
    window = layer.weight.shape[2:] if isinstance(layer, Conv) else getattr(layer, "kernel", ())
    gathered = given[0] * math.prod(window) * math.prod(produced[1:])
    return max(math.prod(given), gathered, math.prod(produced))
