"""Branching on unstable units: a ReLU is split at 0, and a multiplier β enforces each half.

A subproblem is *hard* if its best cuts together would not prove it. It is then taken alone, given
new cutting planes, and narrowed on every level. Any other is solved in batches, which inherit the
planes and only trim the last level. Narrowing and trimming are dear, so they are rationed by how
many levels of the tree they have spared.
"""

import math
from collections import deque

import numpy as np

from ibpbench.backends.bounds.ascent import Batch, Found
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.cover import Cover, Mask
from ibpbench.suite.certification.prover.multipliers import Multipliers
from ibpbench.suite.certification.prover.region import Region
from ibpbench.suite.certification.prover.rounding import Floats
from ibpbench.suite.certification.search import linear_program, planes
from ibpbench.suite.certification.search.branching import Branching, ConfirmAny, Open, Split
from ibpbench.suite.certification.search.cuts import Cuts, halves
from ibpbench.suite.certification.search.narrowing import Narrower
from ibpbench.suite.certification.search.relaxation import Relaxation, require_time
from ibpbench.suite.certification.search.trimming import trimmed
from ibpbench.suite.certification.search.unit_cuts import UnitCutter

_QUICK_RATES, _SLOW_RATES = [0.5, 0.25], np.geomspace(0.4, 0.1, 6).tolist()
_CAREFUL_RATES, _GENTLE_RATES = np.geomspace(0.4, 0.05, 10).tolist(), [0.15, 0.08]
_NEEDS_ASCENT = 0.15  # the share of what CROWN lacks that α must gain, for the slow rates
_WORTH_A_SWEEP = 0.15  # the share of what a bound lacks that a narrowing must gain, for another
_CANDIDATES = 16
_NARROWING_DEPTH, _TRIMMING_DEPTH = 10, 6  # of a tree that costs as much as one of these does
_FRUITLESS = 0.05  # levels
_SHALLOW = 3  # levels, with which trimming takes over as soon as a narrowing gains little
_WORTH_PLANES = 0.1  # the share of what a bound lacks that they must gain, as they slow each pass
_CUTS_BEFORE_PLANES = 2  # the root gets planes unless so many cuts would prove it
_FEW_UNSTABLE = 32  # for HiGHS


class _Savings:
    """How many levels of the tree the latest tightenings have spared."""

    def __init__(self, depth: int) -> None:
        self._depth, self._latest = depth, deque([3.0], maxlen=8)

    def note(self, rise: float, gain_of_a_cut: float) -> float:
        self._latest.append(np.nan_to_num(np.divide(rise, gain_of_a_cut)).clip(0, 3))
        return self._latest[-1]

    @property
    def least_depth(self) -> float:
        """That of a tree in which one more would pay, by sparing its share of the subproblems.

        Depths are only guessed, and the factor 2 errs on the side of plain branching.
        """
        levels = float(np.mean(self._latest))
        return self._depth - 2 * math.log2(1 - 2**-levels) if levels > _FRUITLESS else math.inf


class ByUnits(Branching):
    """See the module."""

    def __init__(self, relaxation: Relaxation, confirm: ConfirmAny, deadline: float) -> None:
        super().__init__(relaxation, confirm, deadline)
        self._cutter, self._narrower = UnitCutter(relaxation), Narrower(relaxation, deadline)
        self._narrowings, self._trimmings = _Savings(_NARROWING_DEPTH), _Savings(_TRIMMING_DEPTH)
        self._is_program = linear_program.is_linear_program(relaxation.condensed)
        relaxation.trimmed_level = len(relaxation.condensed.nodes) - 1

    def search(self, clause: int, allowance: float, cover: Cover) -> None:
        try:
            super().search(clause, allowance, cover)
        finally:
            self._relaxation.use(None)  # they were proved only in that cover

    def _solve(self, subproblems: Open) -> None:
        relaxation = self._relaxation
        root = relaxation.root(self._cover.region(0), self._clause)
        by_crown = self.goal - relaxation.get(relaxation.ascend(root, [], 0)[1].bounds)[0]
        is_slow = self._lack(subproblems) < (1 - _NEEDS_ASCENT) * by_crown
        self._rates = _SLOW_RATES if is_slow else _QUICK_RATES
        if self._best_if_hard(subproblems, _CUTS_BEFORE_PLANES):
            subproblems = self._with_planes(subproblems)
        waiting = [(subproblems, 0, relaxation.planes)]
        while waiting and not self._is_hopeless:
            require_time(self._deadline)
            one, depth, inherited = waiting.pop()
            relaxation.use(inherited)
            one, cut = self._tightened(one, depth)
            if not cut:
                super()._solve(one)
                continue
            rows = self._left_open(one)
            for split in self._split(one, rows, cut if self._can_make(one, cut) else None):
                both = self._halves(split)
                for side, number in enumerate(split.numbers.reshape(2, 1)):
                    half = Open(
                        number, split.spent, *self._bounded(relaxation.one_of(both, side), [])
                    )
                    waiting.append((half, depth + 1, relaxation.planes))

    def _tightened(self, one: Open, depth: int) -> tuple[Open, Cuts | None]:
        """Tighten a hard subproblem, and give its best cut if it still is hard.

        The few near the root are so sooner.
        """
        count = round(min(_NARROWING_DEPTH // 2 + 2 * depth, self._narrowings.least_depth))
        hard = self._best_if_hard(one, count)
        if hard and depth and self._relaxation.planes:
            one = self._with_planes(one)
            hard = self._best_if_hard(one, count)
        if not hard:
            return one, None
        lack, one = self._lack(one), self._narrowed(one)
        is_shallow = len(self._relaxation.condensed.nodes) <= _SHALLOW
        if is_shallow and self._lack(one) > (1 - _WORTH_A_SWEEP / 2) * lack:
            return one, None
        if self._narrowings.note(lack - self._lack(one), hard[1]) > 1:
            hard = self._best_if_hard(one, count)
        return one, hard[0] if hard else None

    def _can_make(self, one: Open, cut: Cuts) -> bool:
        """Whether the `cut`'s interval is still that of its unit."""
        ends = [self._relaxation.get(table)[cut.columns[0], 0] for table in one.batch[2:4]]
        return bool((cut.intervals[0, ::2] == ends).all())

    def _lack(self, one: Open) -> float:
        return float(self.goal - self._relaxation.get(one.found.bounds)[0])

    def _best_if_hard(self, one: Open, count: int) -> tuple[Cuts, float] | None:
        """A subproblem's best cut with its gain, unless `count` cuts together would prove it."""
        if not (lack := self._lack(one)) > 0:
            return None
        cuts = self._cutter.candidates(*one[2:], np.zeros(1, np.int64), _CANDIDATES, self.goal)
        gains = self._cutter.tried(*one[2:], cuts, self.goal)
        if len(gains) < min(count, _CANDIDATES) or np.sort(gains)[-count:].sum() >= lack:
            return None
        return cuts.take(gains.argmax(0, keepdims=True)), gains.max()

    def _with_planes(self, one: Open) -> Open:
        """Fit new cutting planes, and use them from now on if they gain enough."""
        relaxation, net = self._relaxation, self._relaxation.condensed
        if not planes.takes_planes(net):
            return one
        mix = relaxation.get(one.batch.mix)[: len(net.offsets) - len(net.columns), 0]
        fit = planes.fitted(net, relaxation.columns_of(one.batch, 0), mix, self._deadline)
        if not self.goal - fit.bound < (1 - _WORTH_PLANES) * self._lack(one):
            return one
        number = int(one.numbers[0])
        relaxation.use(planes.proved(fit, net, self._cover, number))
        batch = relaxation.within(one.batch, self._cover.region(number))  # which is a new one
        fitted = relaxation.with_variables(batch, fit.theta, fit.shares)
        stronger = Open(*one[:2], *self._bounded(fitted, []))
        if self._lack(stronger) < self._lack(one):
            return stronger
        relaxation.use(None)  # as where float16 cannot hold their slopes
        return Open(*one[:2], *self._bounded(batch, []))

    def _narrowed(self, one: Open) -> Open:
        number, clause = int(one.numbers[0]), self._clause.item()

        def accept(value: int, units: Indices, is_upper: Mask, given: Multipliers) -> Region:
            self._cover.narrow(number, value, units, is_upper, given)
            return self._cover.region(number)

        while True:
            lack, region = self._lack(one), self._cover.region(number)
            batch = self._narrower.narrowed(one.batch, one.found, region, accept, clause)
            one = Open(*one[:2], *self._bounded(batch, []))
            if not 0 < self._lack(one) < (1 - _WORTH_A_SWEEP) * lack:
                return one

    def _bounded(self, batch: Batch, splits: list[Split]) -> tuple[Batch, Found]:
        relaxation = self._relaxation
        if not splits:
            return relaxation.ascend(batch, _CAREFUL_RATES, self.goal)
        batch, found = relaxation.ascend(batch, self._rates, self.goal)
        numbers = np.concatenate([split.numbers.ravel() for split in splits])
        before = relaxation.get(found.bounds, len(numbers))
        cuts = Cuts(*map(np.concatenate, zip(*(split.cuts for split in splits), strict=True)))
        parents = np.concatenate([split.bounds for split in splits])
        gain = self._cutter.learn(cuts, parents, before, self.goal).mean()
        if not (
            rows := np.flatnonzero(self.goal - before > self._trimmings.least_depth * gain)
        ).size:
            return batch, found
        batch, empty = trimmed(
            relaxation, self._cover, self._clause, numbers, (batch, found), rows, self._deadline
        )
        batch, found = relaxation.ascend(batch, _GENTLE_RATES, self.goal)
        lifts = np.where(np.isin(np.arange(len(numbers)), empty), np.inf, 0)
        found = found._replace(bounds=found.bounds + relaxation.filled(lifts))
        rises = np.fmin(relaxation.get(found.bounds)[rows], self.goal) - before[rows]
        self._trimmings.note(rises.mean(), gain)
        return batch, found

    def _halves(self, split: Split) -> Batch:
        return halves(self._relaxation, split.parents, split.cuts)

    def _cuts(self, subproblems: Open, rows: Indices) -> Cuts:
        return self._cutter.cuts(*subproblems[2:], rows, self.goal)

    def _in_the_network(self, cuts: Cuts) -> tuple[Indices, Floats]:
        relaxation = self._relaxation
        return relaxation.condensed.columns[relaxation.slots[cuts.columns]], cuts.intervals[:, 1]

    def _closed_otherwise(self, subproblems: Open, rows: Indices) -> Mask:
        """Give HiGHS those with few unstable units, if no splitting of them would be enough."""
        relaxation, (numbers, _, batch, found) = self._relaxation, subproblems
        closed = np.zeros(len(rows), bool)
        if not self._is_program:
            return closed
        reach = relaxation.get(found.bounds.clip(max=0) + found.most_losses.sum(0))[rows]
        for place in np.flatnonzero(reach <= self.goal)[::-1].tolist():
            require_time(self._deadline)
            lower, upper, *_ = relaxation.columns_of(batch, rows[place])
            if ((lower < 0) & (upper > 0)).sum() > _FEW_UNSTABLE:
                break
            net, members = relaxation.condensed, relaxation.members(self._clause)[0]
            answer = linear_program.solved(net, (lower, upper), members, self._deadline)
            if isinstance(answer, Multipliers):
                (closed[place],) = self._cover.close(numbers[rows[place : place + 1]], answer)
            elif answer is not None:
                self._confirm_at(answer[:, None])
        return closed
