"""Cuts, and the halves that they make of subproblems on the device."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.bounds.ascent import Batch
from ibpbench.backends.compute.ops import Ops
from ibpbench.backends.network.layers import Array
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.search.relaxation import Relaxation, rows_of


class Cuts(NamedTuple):
    """Cuts of some `rows` of a batch, each in one of its columns, or one of its inputs.

    `intervals` (n, 3) holds that unit's lower end, the point, and its upper end. `scales` is that
    of the multiplier that enforces a column's cut, and `scores` what the heuristic expects of it.
    """

    rows: Indices
    columns: Indices
    intervals: NDArray[Any]
    scales: NDArray[Any]
    scores: NDArray[Any]

    def take(self, chosen: NDArray[Any] | slice) -> "Cuts":
        return Cuts(*(part[chosen] for part in self))


def halves(relaxation: Relaxation, parents: Batch, cuts: Cuts, *, of_inputs: bool = False) -> Batch:
    """The lower and then the upper half of each cut."""
    twice = cuts.take(np.arange(2 * len(cuts.rows)) // 2)
    ends = cuts.intervals[:, :2].ravel(), cuts.intervals[:, 1:].ravel()
    values = np.stack([*ends, twice.scales * np.tile([-1, 1], len(cuts.rows))])
    arguments = map(relaxation.filled, (twice.rows, twice.columns, values))
    return relaxation.run(_of_inputs if of_inputs else _of_columns, parents, *arguments)


def _of_columns(ops: Ops, parents: Batch, rows: Array, columns: Array, values: Array) -> Batch:
    entries, news = (columns, ops.arange(len(rows), values)), (*values, 0 * values[0])
    pairs = zip(parents[2:6], news, strict=True)
    tables = [ops.updated(rows_of(ops, table, rows), entries, new) for table, new in pairs]
    return Batch._make([*parents[:2], *tables, *(rows_of(ops, x, rows) for x in parents[6:])])


def _of_inputs(ops: Ops, parents: Batch, rows: Array, inputs: Array, values: Array) -> Batch:
    lowest, highest, *others = (rows_of(ops, table, rows) for table in parents)
    entries = inputs, ops.arange(len(rows), values)
    return Batch(
        ops.updated(lowest, entries, values[0]), ops.updated(highest, entries, values[1]), *others
    )
