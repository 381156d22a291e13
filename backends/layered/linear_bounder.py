"""CROWN on a device, for callers that work with NumPy arrays.

Those arrays have each value's units flattened with the channels first, as in a `Network`. See
`bounds.crown` for the method and its terms.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.bounds.crown import CrownProblem, Splits, Variables, ascent_step, crown
from ibpbench.backends.bounds.interval import interval
from ibpbench.backends.bounds.linear import Nonlinear
from ibpbench.backends.bounds.lines import free_slopes, lines_around
from ibpbench.backends.compute.batch_norm import folded
from ibpbench.backends.compute.forward import apply, channels_last
from ibpbench.backends.compute.ops import Ops
from ibpbench.backends.compute.optimizers import State
from ibpbench.backends.execution.interface import Runtime
from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.activations import Activation, Rectifier
from ibpbench.backends.network.graph import Graph, Node
from ibpbench.backends.network.layers import (
    Add,
    Array,
    AvgPool,
    Conv,
    Dense,
    Identity,
    Pad,
    Permute,
    Upsample,
)

Values: TypeAlias = NDArray[Any]
Box: TypeAlias = tuple[Values, Values]  # corners (n, units)
Boxes: TypeAlias = Callable[[int], Box]  # the bounds that are known on each value

_VALUES_PER_UNIT = 24  # held for each row in an ascent: coefficients, α, β, moments and gradients


@dataclass(frozen=True)
class Ascent:
    """The learning rates and the starting point of the optimisation of α, β and the mix.

    Adam takes one step for each of `rates`. With all the defaults, the bound is plain CROWN's. The
    dictionaries are keyed by the index of a nonlinear node. `alphas` and `betas` hold arrays
    (n, k, units), and `splits` arrays (n, units). A rectifier without
    `alphas` starts at CROWN's α, and one with `splits` must have `betas`.
    """

    rates: Sequence[float] = ()
    alphas: dict[int, Values] = field(default_factory=dict)
    betas: dict[int, Values] = field(default_factory=dict)
    mix: Values | None = None
    splits: dict[int, Splits] = field(default_factory=dict)


class Proposal(NamedTuple):
    """Lower bounds (n, k) in the backend's own precision, and the variables that gave them.

    The bounds prove nothing, but the prover can turn the `multipliers` into bounds that do. The
    dictionaries are keyed as in an `Ascent`, and hold arrays (n, k, units of the node's output)
    unless noted. `on_input` (n, k, d) holds the coefficients on the network's input.
    """

    bounds: Values
    mix: Values
    multipliers: dict[int, Values]
    followed: dict[int, Values]  # (n, windows), as in `Lines`
    coefficients: dict[int, Values]
    gaps: dict[int, Values]  # (n, units), as in `Lines`
    on_input: Values
    alphas: dict[int, Values]
    betas: dict[int, Values]


class LinearBounder:
    """Linear bounds on any value of a `graph`, whose arrays are on the device.

    Attributes:
        nonlinear: the nodes that are relaxed.
        worth_tightening: the indices of those whose input CROWN may bound better than IBP.
    """

    def __init__(self, ops: Ops, runtime: Runtime, graph: Graph) -> None:
        self._ops, self._runtime, self.nonlinear = ops, runtime, graph.of_kind(Nonlinear)
        self.worth_tightening = {n.index for n in self.nonlinear if _gains_on_ibp(graph, n)}
        with runtime.scope():
            self.graph = folded(graph)
            origin = channels_last(ops, runtime.put(np.zeros((1, *graph.input_shape))))
            self._anchors = list(self.graph.walk(self._anchor, origin))
        held = [n.given for n in self.graph.nodes if not isinstance(n.layer, Add | Identity)]
        units = sum(map(math.prod, [*held, graph.shapes[-1]]))
        tiling = runtime.tiling(math.prod(graph.input_shape))
        fitting = max(1, tiling.workspace // (runtime.dtype.itemsize * _VALUES_PER_UNIT * units))
        self._compiles = ops.compile(crown, 2, False) is not crown
        self.rows_at_a_time = 1 << fitting.bit_length() - 1 if self._compiles else fitting
        self.boxes_at_a_time = min(self.rows_at_a_time, 4 * tiling.linear_examples)

    def propose(
        self, boxes: Boxes, target: int, rows: Values, gaps: Values, ascent: Ascent
    ) -> Proposal:
        """Bound `rows` · z - `gaps` from below, for the value z with the index `target`.

        `rows` is (n, k, rows in a mix, units of z), and `gaps` lacks the last axis. The work is
        done in one block, so the caller should keep n k to about `rows_at_a_time`.
        """
        ops, (n, k) = self._ops, rows.shape[:2]

        def by_box(arrays: Mapping[int, Array]) -> dict[int, Values]:
            return {index: self._flat(x, 1)[:n] for index, x in arrays.items() if x is not None}

        def by_row(arrays: Mapping[int, Array]) -> dict[int, Values]:
            return {index: self._flat(x, 2)[:n, :k] for index, x in arrays.items()}

        with self._runtime.scope():
            problem = self._problem(boxes, target, rows, gaps, ascent)
            variables = self._ascend(target, problem, ascent)
            found = ops.compile(crown, 2, False)(ops, target, problem, variables)
            return Proposal(
                np.array(self._runtime.get(found.bounds)[:n, :k]),
                np.array(self._runtime.get(variables.mix)[:n, :k]),
                by_row(found.multipliers),
                by_box({index: lines.followed for index, lines in problem.lines.items()}),
                by_row(found.coefficients),
                by_box({index: lines.gap for index, lines in problem.lines.items()}),
                self._flat(found.on_input, 2)[:n, :k],
                by_row(variables.alphas),
                by_row(variables.betas),
            )

    def bound_unstable(
        self, boxes: Boxes, node: Node, rates: Sequence[float] = ()
    ) -> Iterator[tuple[NDArray[np.int64], Proposal]]:
        """Bound the `unstable` inputs of a nonlinear node by CROWN, or with `rates` by α-CROWN.

        It yields blocks of units (n, m). The 2 m rows of each proposal pick those units, and then
        their negatives. A box with few unstable units fills its block with stable ones.
        """
        (target,) = node.sources
        mask = unstable(node, boxes(target))
        order = np.argsort(~mask, axis=1, kind="stable")
        size = max(1, self.rows_at_a_time // (2 * len(mask)))
        for block in blocks(int(mask.sum(axis=1).max()), size):
            units = order[:, block]
            rows = np.zeros((len(units), 2, units.shape[1], mask.shape[1]), self._runtime.dtype)
            np.put_along_axis(rows, units[:, None, :, None], np.reshape([1, -1], (2, 1, 1)), axis=3)
            rows = rows.reshape(len(units), -1, 1, mask.shape[1])
            yield units, self.propose(boxes, target, rows, 0 * rows[..., 0], Ascent(rates))

    def interval(self, node: Node, boxes: Sequence[Box]) -> Box:
        """IBP's box for a node of `graph`, from those of its sources."""
        ops, count = self._ops, len(boxes[0][0])
        with self._runtime.scope():
            given = [self._put_box(box, node.sources[0]) for box in boxes]
            lower, upper = ops.compile(interval, 1, False)(ops, node.layer, *given)
            return self._flat(lower, 1)[:count], self._flat(upper, 1)[:count]

    def _anchor(self, node: Node, *anchors: Array) -> Array:
        """Any anchor will do after a nonlinear node, so one with a pole or steep growth takes 0."""
        if isinstance(node.layer, Activation) and node.layer.bends_one_way:
            return 0 * anchors[0]
        return apply(self._ops, node.layer, *anchors)

    def _problem(
        self, boxes: Boxes, target: int, rows: Values, gaps: Values, ascent: Ascent
    ) -> CrownProblem:
        ops, put, upstream = self._ops, self._put, self.graph.ancestors(target)
        lines, free = {}, {}
        for node in (node for node in self.nonlinear if node.index in upstream):
            index, box = node.index, self._put_box(boxes(*node.sources), *node.sources)
            lines[index] = ops.compile(lines_around, 2, False)(ops, node.layer, box)
            if isinstance(node.layer, Rectifier) and (ascent.rates or index in ascent.alphas):
                free[index] = ops.compile(free_slopes, 2, False)(ops, node.layer, box)
        return CrownProblem(
            self.graph,
            self._anchors,
            self._put_box(boxes(0), 0),
            lines,
            free,
            {i: Splits(put(scale, i), put(end, i)) for i, (scale, end) in ascent.splits.items()},
            put(rows, target, 2),
            self._runtime.put(self._padded(gaps, 2)),
        )

    def _ascend(self, target: int, problem: CrownProblem, ascent: Ascent) -> Variables:
        ops, zero = self._ops, 0 * problem.gaps[:, :, 0]
        mix = (
            1 + 0 * problem.gaps
            if ascent.mix is None
            else self._runtime.put(self._padded(ascent.mix, 2))
        )
        alphas = {
            index: self._put(ascent.alphas[index], index, 2)
            if index in ascent.alphas
            else free.alpha[:, None] + zero.reshape(*zero.shape, *[1] * (free.alpha.ndim - 1))
            for index, free in problem.free.items()
        }
        betas = {index: self._put(ascent.betas[index], index, 2) for index in problem.splits}
        variables = Variables(alphas, betas, mix)
        if not ascent.rates or not (alphas or betas or mix.shape[2] > 1):
            return variables
        moments = [[0 * array for array in variables.arrays()] for _ in range(2)]
        state = State(variables.arrays(), moments, ops.full((), 0.0, zero), [], [])
        for rate in ascent.rates:
            state = ops.compile(ascent_step, 2, False)(ops, target, state, problem, variables, rate)
        return variables.with_arrays(state.params)

    def _put_box(self, box: Box, index: int) -> tuple[Array, Array]:
        return self._put(box[0], index), self._put(box[1], index)

    def _put(self, values: Values, index: int, leading: int = 1) -> Array:
        """Flat `values` (..., units) on the device, shaped like the graph's value `index`."""
        values = self._padded(values, leading)
        shaped = values.reshape(*values.shape[:-1], *self.graph.shapes[index])
        return self._runtime.put(np.moveaxis(shaped, values.ndim - 1, -1))

    def _padded(self, values: Values, leading: int) -> Values:
        """Repeat `values` up to a power of two on the `leading` axes, to limit recompilation."""
        if not self._compiles:
            return values
        counts = values.shape[:leading]
        return values[np.ix_(*(np.arange(1 << (n - 1).bit_length()) % n for n in counts))]

    def _flat(self, array: Array, leading: int) -> Values:
        """Undo the layout of `_put`, but not its padding. The result may be a view of `array`."""
        values = np.moveaxis(self._runtime.get(array), -1, leading)
        return values.reshape(*values.shape[:leading], -1)


def kinks_of(node: Node) -> tuple[float, ...]:
    """The kinks of a piecewise linear activation. A curved one or a max pool has none."""
    layer = node.layer
    return layer.kinks if isinstance(layer, Activation) and not layer.curvature else ()


def unstable(node: Node, box: Box) -> NDArray[np.bool_]:
    """A mask (n, units) of a nonlinear node's inputs on whose intervals it may not be linear."""
    (lower, upper), kinks = box, kinks_of(node)
    if not kinks:
        return lower < upper
    return np.asarray(np.any([(lower < kink) & (kink < upper) for kink in kinks], axis=0))


def _gains_on_ibp(graph: Graph, node: Node) -> bool:
    """Whether CROWN may improve on IBP's bounds for the input of a nonlinear node.

    It cannot if no other such node and at most one layer of weighted sums come first, since IBP
    is then exact. It is also not tried if no sum lies between this node and the one before.
    """
    sums = others = 0
    while index := node.sources[0]:
        node = graph.node(index)
        if isinstance(node.layer, Nonlinear) and not sums:
            return False
        sums += isinstance(node.layer, Add | AvgPool | Conv | Dense | Pad | Permute | Upsample)
        others += isinstance(node.layer, Add | Nonlinear)
    return sums + others > 1
