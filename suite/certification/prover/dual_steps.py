"""Each layer's term of the Lagrangian dual bound, in float64. It is valid for any multipliers.

Given coefficients μ on its output y, a step's `backward` returns coefficients λ on its input z and
a constant, such that μ·y ≥ λ·z + constant for every z in the input's box. That holds up to a
rounding error, which is at most a small multiple of the term's *size*, a bound on the sum of the
magnitudes of its products. docs/proofs.md derives the multiple: change both together.

Coefficients are called `rows`, and are (n, k, units): k linear functions for each of n boxes, whose
corners are (n, units). A step's `rule` is its interval rule from `outward`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ibpbench.backends.network.activations import Activation
from ibpbench.backends.network.graph import Graph, Node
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
    Upsample,
)
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.curves import curve_of
from ibpbench.suite.certification.prover.disturbances import Disturbances
from ibpbench.suite.certification.prover.outward import (
    Rule,
    bias_of,
    guarded,
    is_finite,
    magnitude,
    partners,
    rule_of,
)
from ibpbench.suite.certification.prover.places import (
    averaged_counts,
    moved_places,
    pooled_places,
    window_places,
)
from ibpbench.suite.certification.prover.rounding import FLOOR, Box, Floats

_GRID = np.linspace(0, 1, 33)[:, None, None]


class Multipliers(NamedTuple):
    """The multipliers that a search proposes for one node. The bound is valid whatever they are."""

    values: NDArray[Any]  # (n, k, units of the output)
    followed: Any  # for a max pool, (n, windows): the index of the input in each window to take λ


class Term(NamedTuple):
    """One step's λ as `rows` (n, k, units of z), with its `constant` and `size`, both (n, k)."""

    rows: Floats
    constant: Floats
    size: Floats


@dataclass(frozen=True)
class Unchanged:
    """A sum of values, or the same values in another shape. Each input takes μ as its λ."""

    rule: Rule


class Sums:
    """An affine node y = (W z + b) / `divisors`, for which λ = (μ / `divisors`) W.

    Without `places`, `weight` is a matrix (outputs, inputs). Otherwise the layer reads windows, as
    a convolution does: `places` (groups, terms, positions) holds their indices in z, and `weight`
    is (groups or 1, outputs of a group, terms). A node with `divisors` has no bias.
    """

    def __init__(
        self,
        node: Node,
        weight: NDArray[Any],
        places: Indices | None = None,
        divisors: Indices | None = None,
    ) -> None:
        self.rule, self._weight, self._divisors = rule_of(node), weight.astype(np.float64), divisors
        bias = bias_of(node.layer) if isinstance(node.layer, Dense | Conv) else np.zeros(1)
        self._bias, inputs = bias.repeat(math.prod(node.shape) // len(bias)), math.prod(node.given)
        self._scatter: Any = None
        if places is not None:
            entries = np.ones(places.size), (places.ravel(), np.arange(places.size))
            self._scatter = sparse.csr_array(entries, (inputs + 1, places.size))[:inputs]
            self._groups = len(places)

    def backward(self, rows: Floats, box: Box, _: Multipliers | None) -> Term:
        reach = magnitude(guarded(self.rule, (-magnitude(box), magnitude(box))))
        on_sums = rows if self._divisors is None else rows / self._divisors
        return Term(self._transposed(on_sums), rows @ self._bias, dot(np.abs(rows), reach))

    def _transposed(self, rows: Floats) -> Floats:
        flat = rows.reshape(-1, rows.shape[-1])
        if self._scatter is None:
            return (flat @ self._weight).reshape(*rows.shape[:2], -1)
        by_group = flat.T.reshape(self._groups, self._weight.shape[1], -1)
        products = (self._weight.swapaxes(1, 2) @ by_group).reshape(-1, len(flat))
        return np.ascontiguousarray((self._scatter @ products).T).reshape(*rows.shape[:2], -1)


@dataclass(frozen=True)
class Elementwise:
    """An elementwise layer y = f(z), where |f''| ≤ `curvature` between the `kinks`.

    With an infinite curvature f must be monotone on each box that its `rule` bounds, and
    `curvature_on` may bound |f''| there. The graph of f is enclosed by the polygon through some
    sample points, widened by `error` for rounding and for the curvature between them.
    """

    rule: Rule
    kinks: tuple[float, ...] = ()
    curvature: float = 0.0
    curvature_on: Callable[[Box], Floats] | None = None

    def backward(self, rows: Floats, box: Box, multipliers: Multipliers | None) -> Term:
        lower, upper = box
        grid = (lower + (upper - lower) * _GRID[1:-1]) if self.curvature else ()
        z = np.stack([lower, *(np.clip(at, lower, upper) for at in (*grid, *self.kinks)), upper])
        low, high = (ends.reshape(z.shape) for ends in self._at(z.reshape(-1, z.shape[-1])))
        error = (high - low).max(axis=0)
        if math.isinf(self.curvature):
            stray = np.maximum(high[1:] - low[:-1], high[:-1] - low[1:]).max(axis=0)
            if self.curvature_on:
                step = np.diff(z, axis=0).max(axis=0)
                stray = np.fmin(stray, self.curvature_on(box) / 8 * (step**2 + FLOOR) + FLOOR)
            error += np.where(is_finite(self.rule(box)), stray, np.inf)  # a pole may lie between
        elif self.curvature:
            error += self.curvature / 8 * np.diff(z, axis=0).max(axis=0) ** 2 + FLOOR
        if multipliers is None:  # any will do, and for an affine f this is the best
            at_0, at_1 = self._at(np.arange(2.0)[:, None] + np.zeros(lower.shape[1]))[0]
            multipliers = Multipliers(rows * (at_1 - at_0), None)
        return _least_at_corners(rows, multipliers.values, zip(z, low, strict=True), error)

    def _at(self, z: Floats) -> Box:
        return guarded(self.rule, (z, z))


@dataclass(frozen=True)
class Maximum:
    """A max pool, whose windows have the indices `places` (values in a window, windows).

    For any one input z of a window, the maximum lies between z and max(z, m), where m is the
    greatest upper bound of the others. The search chooses z, as `Multipliers.followed`.
    """

    rule: Rule
    places: Indices

    def backward(self, rows: Floats, box: Box, multipliers: Multipliers | None) -> Term:
        multipliers = multipliers or Multipliers(rows, 0)
        (count, units), windows = box[0].shape, np.arange(self.places.shape[1])
        chosen = np.broadcast_to(multipliers.followed, (count, len(windows)))
        followed = self.places[chosen, windows]
        lower, upper = (np.take_along_axis(ends, followed, axis=1) for ends in box)
        others = np.where(self.places == followed[:, None], lower[:, None], box[1][:, self.places])
        rival = others.max(axis=1)
        corners = (lower, lower), (upper, upper), (lower, rival), (upper, np.maximum(upper, rival))
        term = _least_at_corners(rows, multipliers.values, corners, np.zeros_like(lower))
        starts = units * np.arange(count * rows.shape[1]).reshape(count, -1, 1)
        places = (starts + followed[:, None]).ravel()
        on_input: Any = np.bincount(places, term.rows.ravel(), starts.size * units)
        return term._replace(rows=on_input.reshape(count, -1, units))


@dataclass(frozen=True)
class Bilinear:
    """A `Product`. For each pair of factors, μ x y - λ·(x, y) is least at a corner of their box."""

    rule: Rule

    def backward(self, rows: Floats, box: Box, multipliers: Multipliers | None) -> Term:
        on_inputs = np.zeros(rows.shape) + (multipliers.values if multipliers else 0)
        on_product = np.add(*np.split(rows, 2, axis=2))
        on_x, on_y = np.split(on_inputs, 2, axis=2)
        xs, ys = np.split(np.array(box)[:, :, None], 2, axis=3)
        corners = [on_product * (x * y) - on_x * x - on_y * y for x in xs for y in ys]
        most = magnitude(box)
        size = dot(np.abs(rows), most * partners(most) + FLOOR) + dot(np.abs(on_inputs), most)
        return Term(on_inputs, np.min(corners, axis=0).sum(axis=2), size)


DualStep: TypeAlias = Unchanged | Sums | Elementwise | Maximum | Bilinear


class DualSteps:
    """The step of each node of `graph`, by its index, and the `sizes` of the graph's values.

    With `disturbances`, the values are those of any run, and not only of real arithmetic.
    """

    def __init__(self, graph: Graph, disturbances: Disturbances | None = None) -> None:
        self.disturbances = disturbances
        self.graph, self.sizes = graph, [math.prod(shape) for shape in graph.shapes]
        self._steps = {node.index: _step_of(node) for node in graph.nodes}

    def __getitem__(self, index: int) -> DualStep:
        return self._steps[index]


def _step_of(node: Node) -> DualStep:
    shape = node.given
    match layer := node.layer:
        case Dense(weight):
            return Sums(node, weight)
        case Conv(weight, groups=groups):
            places = window_places(shape, layer.window(shape[1:]))
            filters = weight.reshape(groups, len(weight) // groups, -1)
            return Sums(node, filters, places.reshape(groups, -1, places.shape[-1]))
        case AvgPool(kernel):
            places = window_places(shape, layer.window(shape[1:]))
            counts = averaged_counts(layer, shape).ravel()
            return Sums(node, np.ones((1, 1, math.prod(kernel))), places, counts)
        case Permute() | Pad() | Upsample():
            return Sums(node, np.ones((1, 1, 1)), moved_places(layer, shape)[None, None])
        case Product():
            return Bilinear(rule_of(node))
        case MaxPool():
            return Maximum(rule_of(node), np.hstack([*pooled_places(layer, shape)]))
        case Affine() | Normalize() | BatchNorm():
            return Elementwise(rule_of(node))
        case Activation():
            curve = curve_of(layer)
            return Elementwise(rule_of(node), curve.kinks, curve.curvature, curve.curvature_on)
        case Add() | Flatten() | Reshape() | Dropout():
            return Unchanged(rule_of(node))
    raise layer.has_no_rule("the dual bound")


def dot(rows: Floats, values: Floats) -> Floats:
    """(n, k): the inner products of `rows` with their box's `values` (n, units)."""
    return (rows @ values[:, :, None])[:, :, 0]


def _least_at_corners(
    rows: Floats, multipliers: NDArray[Any], corners: Iterable[tuple[Floats, Floats]], error: Floats
) -> Term:
    """The term whose constant is the minimum of μ y - λ z over each unit's polygon, summed.

    That function is linear, so it is least at one of the `corners` (z, y), each two of (n, units).
    The true y may lie up to `error` above or below the polygon, which costs |μ| error more.
    """
    multipliers = np.broadcast_to(multipliers, rows.shape).astype(np.float64)
    least, most_z, most_y = np.full(rows.shape, np.inf), 0 * error, 0 * error
    for z, y in corners:
        at_corner = rows * y[:, None]
        at_corner -= multipliers * z[:, None]
        np.minimum(least, at_corner, out=least)
        most_z, most_y = np.maximum(most_z, np.abs(z)), np.maximum(most_y, np.abs(y))
    sizes = np.abs(rows)
    size = dot(sizes, most_y + error) + dot(np.abs(multipliers), most_z)
    return Term(multipliers, least.sum(axis=2) - dot(sizes, error), size)
