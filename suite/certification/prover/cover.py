"""The record of a proof on one box, whose open subproblems always cover what is left to prove."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibpbench.suite.certification.prover.ball import Balls, FirstSums
from ibpbench.suite.certification.prover.claims import Claim, Indices
from ibpbench.suite.certification.prover.dual_steps import DualSteps, Multipliers
from ibpbench.suite.certification.prover.region import Region
from ibpbench.suite.certification.prover.rounding import Box, Floats


class Subproblems(NamedTuple):
    """n open subproblems: their subdomains as a `Region`, and clauses as in `Claim.linear`."""

    numbers: Sequence[int]
    region: Region
    weights: Floats
    gaps: Floats


class Cut(NamedTuple):
    """Split `row` of a batch of subproblems, where `unit` of the graph's `value` is `point`."""

    row: int
    value: int
    unit: int
    point: float


class _Subproblem(NamedTuple):
    clause: int
    ends: Floats  # (2, columns)
    holds_over_reals: bool


class Cover:
    """An attempt at the open clauses of a `proof`.

    A *subproblem* is one clause on one subdomain. At the start there is one for each clause,
    numbered from 0. It is removed only when a dual bound proves it or when its two halves take its
    place, so a subproblem that the search forgets stays open. After `concede`, a
    proof over the reals is enough, and the whole proof is only that.

    `columns` maps values of the graph to the sorted units that may be split or narrowed. A
    subproblem stores its own bounds for those units, and has the root's for all others.
    """

    def __init__(self, proof: "Proof", columns: Mapping[int, Indices]) -> None:
        self.proof, self._columns, root = proof, columns, proof.root
        self._root = {value: root.box(value) for value in {0, *columns}}
        ends, self._numbers = self._table(root)[0], count()
        self._starts = dict(
            zip(columns, accumulate(map(len, columns.values()), initial=0), strict=False)
        )
        is_real = np.isin(proof.clauses, proof.real_clauses, invert=True)
        pairs = zip(proof.clauses.tolist(), is_real.tolist(), strict=True)
        self._open = {next(self._numbers): _Subproblem(c, ends, holds) for c, holds in pairs}

    def open_clauses(self, *, over_reals: bool = False) -> Indices:
        """The clauses that still have an open subproblem, in order."""
        left = (each for each in self._open.values() if not (over_reals and each.holds_over_reals))
        return np.array(sorted({each.clause for each in left}), np.int64)

    def holds_over_reals(self, number: int) -> bool:
        """Whether an open subproblem lacks only the allowance for a run's rounding."""
        return self._open[number].holds_over_reals

    def concede(self) -> None:
        """Give up the proof for a run. It cannot be taken back."""
        self.proof.has_conceded = True

    def batch(self, numbers: Sequence[int]) -> Subproblems:
        """The open subproblems with these `numbers`, to be narrowed and then closed or split."""
        clauses, ends, _ = zip(*(self._open[number] for number in numbers), strict=True)
        table = np.stack(ends, axis=1)
        boxes = {v: np.repeat(np.stack(box), len(numbers), axis=1) for v, box in self._root.items()}
        for value, units in self._columns.items():
            boxes[value][:, :, units], table = np.split(table, [len(units)], axis=2)
        known = {value: (lower, upper) for value, (lower, upper) in boxes.items()}
        weights, gaps = self.proof.claim.linear(self.proof.case, np.array(clauses))
        balls = self.proof.root.balls
        region = Region(self.proof.steps, known, balls and balls.take(np.zeros(len(numbers), int)))
        return Subproblems(tuple(numbers), region, weights, gaps)

    def close(
        self, batch: Subproblems, mix: NDArray[Any], multipliers: Mapping[int, Multipliers]
    ) -> NDArray[np.bool_]:
        """Remove the subproblems that the dual bound proves, and return their mask (n,).

        `mix` and `multipliers` are as in `Region.margins`.
        """
        margins = batch.region.margins(batch.weights, batch.gaps, mix, multipliers)
        over_reals, proved = (np.asarray((each > 0).any(axis=1)) for each in margins)
        for row, number in enumerate(batch.numbers):
            if over_reals[row] or self.holds_over_reals(number):
                self._open[number] = self._open[number]._replace(holds_over_reals=True)
                proved[row] |= self.proof.has_conceded
            if proved[row]:
                del self._open[number]
        return proved

    def split(self, batch: Subproblems, cuts: Sequence[Cut]) -> list[tuple[int, int]]:
        """Replace each cut subproblem by its lower and upper halves, and return their numbers."""
        assert batch.region.balls is None, "a half of the input's box may lack the ball's centre"
        table, halves = self._table(batch.region), []
        for row, value, unit, point in cuts:
            whole = self._open[batch.numbers[row]]
            column = self._starts[value] + np.searchsorted(self._columns[value], unit)
            below, above = table[row].copy(), table[row].copy()
            below[1, column] = above[0, column] = point if np.isfinite(point) else 0
            halves.append((next(self._numbers), next(self._numbers)))
            for number, ends in zip(halves[-1], (below, above), strict=True):
                self._open[number] = whole._replace(ends=ends)
            del self._open[batch.numbers[row]]
        return halves

    def _table(self, region: Region) -> Floats:
        """(n, 2, columns): the lower and upper bounds that `region` has for the stored units."""
        boxes = (np.stack(region.box(v), 1)[:, :, units] for v, units in self._columns.items())
        return np.concatenate([*boxes], axis=2)


class Proof:
    """What is proved so far of some `clauses` of a claim's `case`, on a `box` with corners (d,).

    With `balls`, which has one, it is proved only on the points of the box that lie in that.

    Attributes:
        root: the box with its intermediate bounds, which searches may tighten.
        clauses: those that are still open. Only a `Cover` can remove one.
        real_clauses: those of them that are open in real arithmetic too.
        has_conceded: whether the proof is now only over the reals.
        has_crown_bounds: whether the CROWN stage has ended, and need not be repeated.
    """

    def __init__(
        self,
        steps: DualSteps,
        box: Box,
        claim: Claim,
        case: int,
        clauses: Indices,
        real_clauses: Indices | None = None,
        balls: Balls | None = None,
    ) -> None:
        known = {0: (box[0][None], box[1][None])}
        if balls:
            first = FirstSums(steps.graph, lambda index: steps[index].rule)
            known |= first.boxes(balls, known[0], steps.disturbances)
        self.steps, self.root = steps, Region(steps, known, balls)
        self.claim, self.case, self.clauses = claim, case, clauses
        self.real_clauses = clauses if real_clauses is None else real_clauses
        self.has_conceded = self.has_crown_bounds = False

    def accept(self, cover: Cover) -> None:
        """Remove the clauses that `cover` has proved."""
        assert cover.proof is self
        self.clauses = np.intersect1d(self.clauses, cover.open_clauses())
        self.real_clauses = np.intersect1d(self.real_clauses, cover.open_clauses(over_reals=True))
