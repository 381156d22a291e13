"""What the dual bound needs of each layer: an affine one's transpose, or another's polygons.

Each step also has its interval `rule`, from `outward`.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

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
    Normalize,
    Pad,
    Permute,
    Product,
    Reshape,
    Upsample,
)
from ibpbench.backends.network.networks import Net
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.curves import curve_of
from ibpbench.suite.certification.prover.disturbances import Disturbances
from ibpbench.suite.certification.prover.outward import Rule, bias_of, guarded, rule_of
from ibpbench.suite.certification.prover.places import (
    averaged_counts,
    gathered,
    moved_places,
    window_places,
)
from ibpbench.suite.certification.prover.polygons import Bilinear, Elementwise
from ibpbench.suite.certification.prover.pools import Difference, Greater, Pick, without_max_pools
from ibpbench.suite.certification.prover.rounding import Box, Floats, sum_bound
from ibpbench.suite.certification.prover.rows import Rows


@dataclass(frozen=True)
class Join:
    """A sum of its sources with these `signs`, each 1, -1 or 0. One source is only reshaped."""

    rule: Rule
    signs: tuple[int, ...]

    def transposed(self, rows: Rows, sources: tuple[int, ...]) -> list[tuple[int, Rows]]:
        """The rows on each source that has any."""
        signed = (pair for pair in zip(sources, self.signs, strict=True) if pair[1])
        return [(s, rows if sign > 0 else Rows(rows.units, -rows.values)) for s, sign in signed]


class Sums:
    """An affine node y = (W z + `bias`) / `divisors`. A node with `divisors` has no bias.

    Without `places`, `weight` is a matrix (outputs, inputs). Otherwise the layer reads windows, as
    a convolution does: `places` (groups, terms, positions) holds their indices in z, and `weight`
    is (groups or 1, outputs of a group, terms).
    """

    def __init__(
        self,
        node: Node,
        rule: Rule,
        weight: NDArray[Any],
        places: Indices | None = None,
        divisors: Indices | None = None,
    ) -> None:
        self.rule, self._weight = rule, weight.astype(np.float64)
        self._places, self._divisors = places, divisors
        bias = bias_of(node.layer) if isinstance(node.layer, Dense | Conv) else np.zeros(1)
        self.bias = bias.repeat(math.prod(node.shape) // len(bias))

    def transposed(self, rows: Rows, wanted: NDArray[np.bool_]) -> Rows:
        """λ = (μ / `divisors`) W, on those units of z that the `rows` reach and are `wanted`."""
        units, (count, *sides) = rows.units, rows.values.shape
        values = rows.values.reshape(count, math.prod(sides))
        if self._divisors is not None:
            values = values / self._divisors[units, None]
        if self._places is None:
            weight = self._weight if count == len(self._weight) else self._weight[units]
            support = np.flatnonzero(wanted)
            products = (weight if wanted.all() else weight[:, support]).T @ values
        else:
            support, products = self._through_windows(self._places, units, values, wanted)
        return Rows(support, products.reshape(len(support), *sides))

    def _through_windows(
        self, places: Indices, units: Indices, values: Floats, wanted: NDArray[np.bool_]
    ) -> tuple[Indices, Floats]:
        (groups, _, positions), width = places.shape, values.shape[1]
        channels, touched = np.divmod(units, positions)
        touched, ranks = _distinct(touched, positions)
        grid = np.zeros((groups * self._weight.shape[1], len(touched), width))
        grid[channels, ranks] = values
        by_group = grid.reshape(groups, self._weight.shape[1], len(touched) * width)
        products = (self._weight.swapaxes(1, 2) @ by_group).reshape(-1, width)
        targets = places.take(touched, 2).ravel()
        is_kept = np.append(wanted, False).take(targets)  # the last place is padding
        support, ranks = _distinct(targets.compress(is_kept), len(wanted))
        entries = np.ones(len(ranks)), ranks, np.cumsum(np.append(False, is_kept), dtype=np.int32)
        return support, csc_array(entries, (len(support), len(targets))) @ products


def _distinct(indices: Indices, size: int) -> tuple[Indices, NDArray[np.int32]]:
    """What `np.unique` gives with its inverse, for `indices` below `size`, without sorting."""
    is_present = np.zeros(size, bool)
    is_present[indices] = True
    distinct, ranks = np.flatnonzero(is_present), np.empty(size, np.int32)
    ranks[distinct] = np.arange(len(distinct))
    return distinct, ranks.take(indices)


Pointwise: TypeAlias = Elementwise | Bilinear
DualStep: TypeAlias = Join | Sums | Pointwise


class DualSteps:
    """The step of each node of a graph, by its index in `graph`, which has no max pools.

    With `disturbances`, the values are those of any run, and not only of real arithmetic.

    Attributes:
        sizes, starts: how many units each value has, and how many all before it have. A unit's
            *place* is its value's start plus its own index.
        nonlinear: the nodes that are relaxed, with their steps.
        most_rows: how many dual bounds, or subdomains, fit in memory at once.
    """

    def __init__(self, graph: Graph, disturbances: Disturbances | None = None) -> None:
        self.disturbances = disturbances
        self.graph, self._originals = without_max_pools(graph)
        self.sizes = [math.prod(shape) for shape in self.graph.shapes]
        self.starts = list(accumulate(self.sizes, initial=0))
        self.most_rows = max(32, 2**21 // self.starts[-1])
        self._steps = {node.index: _step_of(node) for node in self.graph.nodes}
        self.nonlinear = {
            index: step
            for index, step in self._steps.items()
            if isinstance(step, Pointwise) and not step.is_linear
        }

    @classmethod
    def of(cls, net: Net, *, as_run: bool = False) -> Self:
        """The steps of `net`, over the reals or as it is run."""
        network = net.as_network()
        return cls(network.graph, Disturbances(network) if as_run else None)

    def __getitem__(self, index: int) -> DualStep:
        return self._steps[index]

    def source(self, index: int) -> int:
        """The value that a node of one source reads."""
        return self.graph.node(index).sources[0]

    def enclose(self, index: int, *boxes: Box) -> Box:
        """IBP's box for a node, from those of its sources."""
        rule = self[index].rule
        if self.disturbances and index in self._originals:
            rule = partial(self.disturbances.enclose, self._originals[index], rule)
        return guarded(rule, *boxes)

    def disturbance(self, index: int, *boxes: Box) -> Floats | None:
        """(n, units): the most that a run can disturb a node's output, or None if not at all."""
        if self.disturbances and index in self._originals:
            return self.disturbances.bound(self._originals[index], self[index].rule, *boxes)
        return None


def _step_of(node: Node) -> DualStep:
    shape, one = node.given, np.ones((1, 1, 1))
    match layer := node.layer:
        case Dense(weight):
            return Sums(node, rule_of(node), weight)
        case Conv(weight, groups=groups):
            places = window_places(shape, layer.window(shape[1:]))
            filters = weight.reshape(groups, len(weight) // groups, -1)
            return Sums(node, rule_of(node), filters, places.reshape(groups, -1, places.shape[-1]))
        case AvgPool(kernel):
            places = window_places(shape, layer.window(shape[1:]))
            counts = averaged_counts(layer, shape).ravel()
            return Sums(node, rule_of(node), np.ones((1, 1, math.prod(kernel))), places, counts)
        case Permute() | Pad() | Upsample():
            return Sums(node, rule_of(node), one, moved_places(layer, shape)[None, None])
        case Product():
            return Bilinear(rule_of(node))
        case Affine() | Normalize() | BatchNorm():
            return Elementwise(rule_of(node))
        case Activation():
            curve = curve_of(layer)
            return Elementwise(rule_of(node), curve.kinks, curve.curvature, curve.curvature_on)
        case Add() | Flatten() | Reshape() | Dropout():
            return Join(rule_of(node), (1,) * len(node.sources))
        case Pick(places):
            return Sums(node, partial(_picked, places), one, places[None, None])
        case Difference():
            return Join(_difference, (-1, 1))
        case Greater():
            return Join(_greater, (1, 0, 1))
    raise layer.has_no_rule("the dual bound")


def _picked(places: Indices, box: Box) -> Box:
    return gathered(box[0], places), gathered(box[1], places)


def _difference(a: Box, b: Box) -> Box:
    return sum_bound(-a[1], b[0], -1), sum_bound(-a[0], b[1], 1)


def _greater(a: Box, b: Box, _: Box) -> Box:
    return np.maximum(a[0], b[0]), np.maximum(a[1], b[1])
