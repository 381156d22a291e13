"""α-CROWN's intermediate bounds, as far as they pay.

Within one clause they need only hold where its splits do and it fails. Multipliers for those
constraints make the last layers' bounds much tighter.
"""

import math
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.bounds.ascent import Batch, Found
from ibpbench.backends.compute.ops import Ops
from ibpbench.backends.network.layers import Array
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.cover import Mask
from ibpbench.suite.certification.prover.multipliers import Multipliers
from ibpbench.suite.certification.prover.region import Region
from ibpbench.suite.certification.search.relaxation import (
    SMALL_BATCH,
    Relaxation,
    rows_of,
)

_RATES = np.geomspace(0.35, 0.06, 8).tolist()
# The share of its widths that a block must lose for the next to be tried: at the root, and below.
_WORTHWHILE = 0.02, 0.25
_FRUITLESS, _LONGEST_REST = 0.03, 8

# (a value, its units, which ends are upper, their multipliers) → the region that the prover made
Accept: TypeAlias = Callable[[int, Indices, Mask, Multipliers], Region]


class Narrower:
    """Tightens the columns of a `relaxation`. A fruitless level is tried less often."""

    def __init__(self, relaxation: Relaxation, deadline: float) -> None:
        self._relaxation, self._deadline = relaxation, deadline
        self._rests, self._waits = np.zeros((2, len(relaxation.condensed.nodes)), int)

    def narrowed(
        self, batch: Batch, found: Found, region: Region, accept: Accept, clause: int | None = None
    ) -> Batch:
        """Tighten level by level, and first the columns that cost the bounds `found` most.

        The subproblems of `batch` share their box. With a `clause`, the new bounds hold only where
        that fails.
        """
        relaxation, losses = self._relaxation, self._relaxation.get(found.most_losses)
        weight = 0 if clause is None else first_weights(relaxation, found)[0]
        self._waits -= 1
        for level in np.flatnonzero(self._waits < 0).tolist():
            if level == 0 and clause is None:
                continue  # it has no lines to choose
            left = relaxation.unstable(batch, level)
            left, gains = left[np.argsort(-losses[left].sum(axis=1), kind="stable")], []
            size = max(SMALL_BATCH, relaxation.batch_size // 4) // 2
            size = len(left) if len(left) <= 2 * size else size
            while left.size and time.monotonic() < self._deadline:
                block, left = np.split(left, [size])
                region, gain = self._narrow(batch, block, weight, clause, region, accept)
                batch = relaxation.within(batch, region)
                size = relaxation.batch_size // 2
                gains.append(gain)
                if not gain > _WORTHWHILE[clause is not None]:
                    break
            is_fruitful = max(gains, default=0) > _FRUITLESS
            self._rests[level] = (
                0 if is_fruitful else min(2 * self._rests[level] + 1, _LONGEST_REST)
            )
            self._waits[level] = self._rests[level]
        return batch

    def _narrow(
        self,
        batch: Batch,
        block: Indices,
        weight: float,
        clause: int | None,
        region: Region,
        accept: Accept,
    ) -> tuple[Region, float]:
        """The region after a `block` of one level, and the share of its widths that it lost."""
        relaxation, net = self._relaxation, self._relaxation.condensed
        lower, upper = (relaxation.get(ends)[block, 0] for ends in (batch.lower, batch.upper))
        columns, signs = np.tile(block, 2), np.repeat([1.0, -1.0], len(block))
        widths = np.tile(upper - lower, 2)
        arguments = map(relaxation.filled, (0 * columns, columns, signs, weight * widths))
        rows, picks = relaxation.run(picking, batch, *arguments)
        rows, found = relaxation.ascend(rows, _RATES, math.inf, picks)
        gains = (relaxation.get(found.bounds, len(columns)) - np.append(lower, -upper)) / widths
        if (better := np.flatnonzero(gains > _WORTHWHILE[0] / 2)).size:
            whose = relaxation.clauses[:1] if clause is None else np.array([clause])
            given = relaxation.multipliers(rows, found, better, whose)
            index = net.nodes[relaxation.level_of[block[0]]]
            units = net.columns[relaxation.slots[columns[better]]] - region.steps.starts[index]
            region = accept(region.steps.source(index), units, signs[better] < 0, given)
        return region, 2 * float(np.nan_to_num(gains).clip(0, 1).mean())


def first_weights(relaxation: Relaxation, found: Found) -> NDArray[Any]:
    """(n,): a margin's multiplier starts near the unit's width over the margin's own range."""
    return 0.6 / relaxation.get(relaxation.run(_ranges, found))


def _ranges(ops: Ops, found: Found) -> Array:
    return ops.abs(found.on_input).sum(0) + found.most_losses.sum(0)


def picking(
    ops: Ops, batch: Batch, rows: Array, columns: Array, signs: Array, weights: Array
) -> tuple[Batch, Array]:
    """For each of `rows`, a bound on a signed column, with its constraints at these `weights`."""
    lower, upper = (x if x.shape[1] == 1 else ops.take(x, rows) for x in batch[2:4])
    scale, theta, mix, shares = (rows_of(ops, table, rows) for table in batch[4:])
    picks = ops.updated(0 * scale, (columns, ops.arange(len(columns), signs)), signs)
    variables = scale * weights, theta, mix * weights, shares
    return Batch(batch.lowest, batch.highest, lower, upper, *variables), picks
