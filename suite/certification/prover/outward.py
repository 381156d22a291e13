"""Each layer's interval rule in float64, rounded outwards so that it encloses the exact result.

A `Rule` maps the n boxes of each input, with flat corners (n, units), to those of the output.
Every sum is a plain matrix product. docs/proofs.md derives the error bounds, one rounding at a
time: change both together.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.activations import Activation
from ibpbench.backends.network.graph import Node
from ibpbench.backends.network.layers import (
    Add,
    Affine,
    AvgPool,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Flatten,
    MaxPool,
    Normalize,
    Pad,
    Permute,
    Product,
    Reshape,
    Shape,
    Upsample,
)
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.curves import Directed, curve_of
from ibpbench.suite.certification.prover.places import (
    averaged_counts,
    gathered,
    moved_places,
    pooled_places,
    window_places,
)
from ibpbench.suite.certification.prover.rounding import (
    FLOOR,
    Box,
    Floats,
    product_bound,
    quotient_bound,
    slack,
    sum_bound,
)

Rule: TypeAlias = Callable[..., Box]

MOST_HELD = 2**21  # weights of one dense layer that are kept in float64
_TILE = 2**18


def is_finite(box: Box) -> NDArray[np.bool_]:
    """(n, 1): whether nothing has overflowed.

    Ask after every rule: a sum that overflowed to -∞ may really be positive, and a ReLU hides it.
    """
    return np.asarray(np.isfinite(box[1] - box[0]).all(axis=1, keepdims=True))


def unbounded_unless(finite: NDArray[np.bool_], box: Box) -> Box:
    """`box` where `finite` (n, 1) holds, and elsewhere (-∞, ∞)."""
    if finite.all():
        return box
    return np.where(finite, box[0], -np.inf), np.where(finite, box[1], np.inf)


def guarded(rule: Rule, *boxes: Box) -> Box:
    """The result of `rule`, which is (-∞, ∞) for a box that overflows."""
    box = rule(*boxes)
    return unbounded_unless(is_finite(box), box)


def rule_of(node: Node) -> Rule:
    """The rule of one node."""
    shape = node.given
    match layer := node.layer:
        case Dense(weight):
            return _dense(weight, bias_of(layer))
        case Conv(weight, groups=groups):
            filters = weight.reshape(groups, len(weight) // groups, -1)
            places = window_places(shape, layer.window(shape[1:]))
            by_group = places.reshape(groups, filters.shape[-1], -1)
            return WeightedSums(filters, bias_of(layer).reshape(groups, -1, 1), by_group)
        case AvgPool(kernel):
            places = window_places(shape, layer.window(shape[1:]))
            sums = WeightedSums(np.ones((1, math.prod(kernel))), np.zeros(1), places)
            counts = averaged_counts(layer, shape).ravel()
            return _in_turn(sums, _increasing(partial(quotient_bound, counts)))
        case MaxPool():
            places = pooled_places(layer, shape)
            return _exact(lambda x: x.take(places, axis=1).max(axis=2).reshape(len(x), -1))
        case Affine(weight, bias):
            return _in_turn(*_scaling(weight, bias, shape))
        case Normalize(mean, std):
            return _normalizing(mean, std, shape)
        case BatchNorm(weight, bias, mean, variance, epsilon):
            with np.errstate(over="ignore"):
                root = np.sqrt(variance.astype(np.float64) + epsilon)
            root[np.isinf(root)] = np.nan  # dividing by it would hide the overflow
            return _in_turn(_normalizing(mean, root, shape), *_scaling(weight, bias, shape))
        case Activation():
            return curve_of(layer).enclose
        case Flatten() | Reshape() | Dropout():
            return _in_turn()
        case Permute() | Pad() | Upsample():
            return _exact(partial(gathered, places=moved_places(layer, shape)))
        case Product():
            return _products
        case Add():
            return lambda x, y: (sum_bound(x[0], y[0], -1), sum_bound(x[1], y[1], 1))
    raise layer.has_no_rule("the prover's IBP")


class WeightedSums:
    """The rule of z → W z + b. With `places` (..., terms, positions), W acts on those windows."""

    def __init__(self, weight: NDArray[Any], bias: Floats, places: Indices | None = None) -> None:
        self._weight, self._bias, self._places = weight.astype(np.float64, copy=False), bias, places
        self._slack = slack(weight.shape[-1])
        self._magnitude = _raised_magnitude(self._weight)
        self._bias_error = self._slack * np.abs(bias) + FLOOR * (bias != 0)

    def __call__(self, box: Box) -> Box:
        lower, upper = box
        centre = (lower + upper) / 2
        spread = np.maximum(upper - centre, centre - lower)
        spread += self._slack * np.abs(centre)
        spread += FLOOR * ((lower != 0) | (upper != 0))
        centre = self._sums(self._weight, centre, self._bias)
        radius = self._sums(self._magnitude, spread, self._bias_error)
        radius *= 1 + self._slack
        return centre - radius, centre + radius

    def _sums(self, weight: Floats, x: Floats, bias: Floats) -> Floats:
        if self._places is None:
            return x @ weight.T + bias
        return (weight @ gathered(x, self._places) + bias).reshape(len(x), -1)


def _dense(weight: NDArray[Any], bias: Floats) -> Rule:
    """A large layer is widened to float64 a few rows at a time, which changes no bound."""
    if weight.size <= MOST_HELD:
        return WeightedSums(weight, bias)
    tiles = blocks(len(weight), max(1, _TILE // weight.shape[1]))

    def tiled(box: Box) -> Box:
        parts = (WeightedSums(weight[rows], bias[rows])(box) for rows in tiles)
        lower, upper = zip(*parts, strict=True)
        return np.hstack(lower), np.hstack(upper)

    return tiled


def comparisons_rule(
    sums: csr_array, is_difference: NDArray[np.bool_], weight: Floats, bias: Floats
) -> Rule:
    """The rule of z → C (W z + b), with C W and C b multiplied out for tighter bounds.

    `sums` (comparisons, outputs) holds the floats nearest to C, none of them between 0 and 2⁻⁴⁰⁰ in
    size. A row that `is_difference` has at most two entries, both ±1, so its products are rounded
    only once. Any other row's bounds are widened by the rounding error of C W and C b.
    """
    rule = WeightedSums(sums @ weight, sums @ bias)
    if is_difference.all():
        return rule
    share = slack(sums.shape[1]) * ~is_difference
    weight_error, bias_error = (abs(sums) @ _raised_magnitude(part) for part in (weight, bias))
    errors = WeightedSums(share[:, None] * weight_error, share * bias_error)

    def widened(box: Box) -> Box:
        size = magnitude(box)
        (least, most), (_, error) = rule(box), errors((size, size))
        return sum_bound(-error, least, -1), sum_bound(error, most, 1)

    return widened


def bias_of(layer: Dense | Conv) -> Floats:
    """(outputs,): the layer's bias in float64, or zeros."""
    return np.zeros(len(layer.weight)) if layer.bias is None else layer.bias.astype(np.float64)


def magnitude(box: Box) -> Floats:
    """(n, units): the greatest |z| in each box."""
    return np.maximum(np.abs(box[0]), np.abs(box[1]))


def _raised_magnitude(values: Floats) -> Floats:
    """|values|, with every nonzero entry raised to at least `FLOOR`."""
    sizes = np.abs(values)
    sizes[(sizes < FLOOR) & (values != 0)] = FLOOR
    return sizes


def _in_turn(*rules: Rule) -> Rule:
    """Affine rules, one after another. None of them can hide the overflow of an earlier one."""
    return lambda box: reduce(lambda box, rule: rule(box), rules, box)


def _exact(increasing: Callable[[Floats], Floats]) -> Rule:
    return lambda box: (increasing(box[0]), increasing(box[1]))


def _increasing(bound: Directed) -> Rule:
    return lambda box: (bound(box[0], -1), bound(box[1], 1))


def _normalizing(mean: NDArray[Any], std: NDArray[Any], shape: Shape) -> Rule:
    mean, std = by_unit(mean, shape), by_unit(std, shape)
    return _increasing(lambda x, outwards: quotient_bound(std, x - mean, outwards))


def _scaling(weight: NDArray[Any] | None, bias: NDArray[Any] | None, shape: Shape) -> list[Rule]:
    rules: list[Rule] = []
    if weight is not None:
        rules.append(partial(_signed_product, by_unit(weight, shape)))
    if bias is not None:
        rules.append(_increasing(partial(sum_bound, by_unit(bias, shape))))
    return rules


def partners(x: Floats) -> Floats:
    """Flat values with their halves swapped: each one's other factor in a `Product`."""
    return np.roll(x, x.shape[-1] // 2, axis=-1)


def _products(box: Box) -> Box:
    corners = [(x, partners(y)) for x in box for y in box]
    least = np.min([product_bound(x, y, -1) for x, y in corners], axis=0)
    return least, np.max([product_bound(x, y, 1) for x, y in corners], axis=0)


def _signed_product(weight: Floats, box: Box) -> Box:
    lower, upper = box
    least, most = np.where(weight < 0, upper, lower), np.where(weight < 0, lower, upper)
    return product_bound(weight, least, -1), product_bound(weight, most, 1)


def by_unit(values: NDArray[Any], shape: Shape) -> Floats:
    """Values by channel or by element, as one for each place of a flat example."""
    return np.repeat(values.astype(np.float64), math.prod(shape) // values.size)
