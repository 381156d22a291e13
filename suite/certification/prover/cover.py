"""The record of a proof on one box, whose open subproblems always cover what is left to prove."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibpbench.suite.certification.prover.claims import Claim, Indices
from ibpbench.suite.certification.prover.dual_steps import DualSteps, Multipliers
from ibpbench.suite.certification.prover.region import Region
from ibpbench.suite.certification.prover.rounding import Box, Floats


class Subproblems(NamedTuple):
    """n open subproblems: their subdomains as a `Region`, and clauses as in `Claim.linear`."""

    subproblems: Sequence[int]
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


class Cover:
    """A proof in progress that some `clauses` of a claim's `case` hold on the one box of `root`.

    A *subproblem* is one clause on one subdomain. At the start there is one for each clause,
    numbered from 0. It is removed only when a dual bound proves it or when its two halves take its
    place, so a subproblem that the search forgets stays open.

    `columns` maps values of the graph to the sorted units that may be split or narrowed. A
    subproblem stores its own bounds for those units, and has the root's for all others.
    """

    def __init__(
        self,
        steps: DualSteps,
        root: Region,
        columns: Mapping[int, Indices],
        claim: Claim,
        case: int,
        clauses: Indices,
    ) -> None:
        self._steps, self._columns, self._claim, self._case = steps, columns, claim, case
        self.subject, self.clauses = (root, claim, case), clauses.copy()
        self._root = {value: root.box(value) for value in {0, *columns}}
        ends, self._numbers = self._table(root)[0], count()
        self._starts = dict(
            zip(columns, accumulate(map(len, columns.values()), initial=0), strict=False)
        )
        self._open = {next(self._numbers): _Subproblem(clause, ends) for clause in clauses.tolist()}

    @property
    def is_proved(self) -> bool:
        """Whether no subproblem is open."""
        return not self._open

    @property
    def open_clauses(self) -> Indices:
        """The clauses that still have an open subproblem, in order."""
        return np.array(sorted({subproblem.clause for subproblem in self._open.values()}), np.int64)

    def batch(self, subproblems: Sequence[int]) -> Subproblems:
        """The open `subproblems`, to be narrowed and then closed or split."""
        clauses, ends = zip(*(self._open[subproblem] for subproblem in subproblems), strict=True)
        table = np.stack(ends, axis=1)
        boxes = {
            v: np.repeat(np.stack(box), len(subproblems), axis=1) for v, box in self._root.items()
        }
        for value, units in self._columns.items():
            boxes[value][:, :, units], table = np.split(table, [len(units)], axis=2)
        known = {value: (lower, upper) for value, (lower, upper) in boxes.items()}
        weights, gaps = self._claim.linear(self._case, np.array(clauses))
        return Subproblems(tuple(subproblems), Region(self._steps, known), weights, gaps)

    def close(
        self, batch: Subproblems, mix: NDArray[Any], multipliers: Mapping[int, Multipliers]
    ) -> NDArray[np.bool_]:
        """Remove the subproblems that the dual bound proves, and return their mask (n,).

        `mix` and `multipliers` are as in `Region.margins`.
        """
        margins = batch.region.margins(batch.weights, batch.gaps, mix, multipliers)
        proved = np.asarray((margins > 0).any(axis=1))
        for row in np.flatnonzero(proved).tolist():
            del self._open[batch.subproblems[row]]
        return proved

    def split(self, batch: Subproblems, cuts: Sequence[Cut]) -> list[tuple[int, int]]:
        """Replace each cut subproblem by its lower and upper halves, and return their numbers."""
        table, halves = self._table(batch.region), []
        for row, value, unit, point in cuts:
            clause = self._open[batch.subproblems[row]].clause
            column = self._starts[value] + np.searchsorted(self._columns[value], unit)
            below, above = table[row].copy(), table[row].copy()
            below[1, column] = above[0, column] = point if np.isfinite(point) else 0
            halves.append((next(self._numbers), next(self._numbers)))
            self._open.update(
                zip(
                    halves[-1],
                    (_Subproblem(clause, below), _Subproblem(clause, above)),
                    strict=True,
                )
            )
            del self._open[batch.subproblems[row]]
        return halves

    def _table(self, region: Region) -> Floats:
        """(n, 2, columns): the lower and upper bounds that `region` has for the stored units."""
        boxes = (np.stack(region.box(v), 1)[:, :, units] for v, units in self._columns.items())
        return np.concatenate([*boxes], axis=2)


class Proof:
    """What is proved so far of some `clauses` of a claim's `case`, on a `box` with corners (d,).

    Attributes:
        root: the box with its intermediate bounds, which searches may tighten.
        clauses: those that are still open. Only a `Cover` can remove one.
        has_crown_bounds: whether the CROWN stage has ended, and need not be repeated.
    """

    def __init__(self, steps: DualSteps, box: Box, claim: Claim, case: int, clauses: Indices):
        self.root = Region(steps, {0: (box[0][None], box[1][None])})
        self.claim, self.case, self.clauses = claim, case, clauses
        self.has_crown_bounds = False

    def accept(self, cover: Cover) -> None:
        """Remove the clauses that `cover` has proved."""
        assert cover.subject == (self.root, self.claim, self.case)
        proved = np.setdiff1d(cover.clauses, cover.open_clauses)
        self.clauses = np.setdiff1d(self.clauses, proved)
