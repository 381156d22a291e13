"""What is proved of a claim on one box, and the replay of how it was proved."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.machine.memory import blocks
from ibpbench.errors import InputError
from ibpbench.suite.certification.prover import crown
from ibpbench.suite.certification.prover.ball import Balls, FirstSums
from ibpbench.suite.certification.prover.claims import Claim, Indices
from ibpbench.suite.certification.prover.cover import MOST_SUBPROBLEMS, Cover, Mask
from ibpbench.suite.certification.prover.dual_steps import DualSteps
from ibpbench.suite.certification.prover.multipliers import Multipliers
from ibpbench.suite.certification.prover.planes import Slopes
from ibpbench.suite.certification.prover.record import Kind, Record, Step, Transcript, steps_of
from ibpbench.suite.certification.prover.region import Margins, Mix, Region
from ibpbench.suite.certification.prover.rounding import Box
from ibpbench.suite.certification.prover.rows import require_indices

_MOST_PASSES = 16  # of CROWN over one node, each of which costs a transcript only a few bytes


class Proof:
    """What is proved so far of some `clauses` of a claim's `case`, on a `box` with corners (d,).

    With `balls`, which has one, it is proved only on the points of the box that lie in that.

    Attributes:
        root: the box with its intermediate bounds. It is only to be read.
        clauses: those that are still open.
        real_clauses: those of them that are open in real arithmetic too.
        narrowed: the nodes whose inputs CROWN has wholly tightened.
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
            known |= first.boxes(balls, known[0], steps.disturbance)
        self.steps, self.root = steps, Region(steps, known, balls)
        self.claim, self.case, self.clauses = claim, case, clauses
        self.real_clauses = clauses if real_clauses is None else real_clauses
        self.narrowed: set[int] = set()
        self._record, self._passes = Record(), Counter[int]()

    def crown(self, index: int, proceeds: Callable[[], bool] = lambda: True) -> None:
        """Tighten a nonlinear node's input by CROWN, block after block while it `proceeds`."""
        if index not in self.steps.nonlinear:
            raise InputError("a step asks for CROWN on a linear node")
        if index in self.narrowed or self._passes[index] == _MOST_PASSES:
            return
        self._passes[index] += 1
        with closing(crown.narrow(self.root, index)) as pauses:
            done = next((done for done, _ in enumerate(pauses, 1) if not proceeds()), -1)
        if done < 0:
            self.narrowed.add(index)
        self._record.add(Kind.CROWN, [index, done])

    def narrow(self, value: int, units: Indices, is_upper: Mask, multipliers: Multipliers) -> None:
        """Tighten one end of some `units` of `value`, each by its row of `multipliers`."""
        multipliers.require_rows_for(units, is_upper)
        self.root.narrow(value, units, is_upper, multipliers.choices(self.steps))
        self._record.add(Kind.NARROW, [value], units, is_upper, given=multipliers)

    def close(self, clauses: Indices, multipliers: Multipliers | None = None) -> Margins:
        """Try to prove `clauses` by one dual bound each, by default CROWN's. Return the bounds."""
        given = multipliers or Multipliers.of_crown(len(clauses), self.claim.width)
        require_indices("clause", clauses, self.claim.clauses)
        given.require_rows_for(clauses)
        mix = Mix(given.mix[None], *self.claim.linear(self.case, clauses))
        (real,), (as_run,) = self.root.margins(mix, given.choices(self.steps))
        is_news = (as_run > 0) | ((real > 0) & np.isin(clauses, self.real_clauses))
        self._record.add(Kind.CLOSE, clauses[is_news], given=given.take(is_news))
        self._remove(clauses[as_run > 0], clauses[real > 0])
        return Margins(real, as_run)

    def cover(self, clause: int, search: Callable[[Cover], Any]) -> Any:
        """Run `search` on a `Cover` of one clause, keep what it proves, and return its result."""
        require_indices("clause", clauses := np.array([clause]), self.claim.clauses)
        (weights,), (gaps,) = self.claim.linear(self.case, clauses)
        cover = Cover(self.root, weights, gaps, clause not in self.real_clauses)
        try:
            return search(cover)
        finally:
            if cover.holds or (clause in self.real_clauses and cover.holds_over_reals().all()):
                self._record.add(Kind.BEGIN_COVER, clauses)
                self._record.extend(cover.record)
                self._record.add(Kind.END_COVER)
                self._remove(clauses[: int(cover.holds)], clauses)

    def transcript(self) -> dict[str, NDArray[Any]]:
        """All that was accepted, as flat arrays that `replay` reads."""
        return self._record.transcript()

    @np.errstate(all="ignore")
    def replay(self, transcript: Transcript) -> None:
        """Take the steps of a `transcript` again. Each is checked as if a search had proposed it.

        It ends at the first bound that does not hold, so a proof of another problem costs little.
        A malformed one raises `InputError`. Either way, what was proved until then stands.
        """
        steps = steps_of(transcript, self.claim.width)
        try:
            for kind, arrays, given in steps:
                match kind, arrays:
                    case Kind.CROWN, [head]:
                        index, count_of_blocks = head.tolist()
                        self.crown(index, map(count_of_blocks.__ne__, count(1)).__next__)
                    case Kind.NARROW, [head, units, is_upper]:
                        self.narrow(head.item(), units, is_upper > 0, given)
                    case Kind.CLOSE, [clauses]:
                        if not all(
                            (self.close(*block).real > 0).all()
                            for block in self._blocks(clauses, given)
                        ):
                            return
                    case Kind.BEGIN_COVER, [head]:
                        if not self.cover(head.item(), partial(self._replay_on, steps)):
                            return
                    case _:
                        raise InputError("a step is out of place")
        except (InputError, ValueError, IndexError) as error:
            cause = f": {error}" if isinstance(error, InputError) else ""
            raise InputError(f"the proof does not fit this problem{cause}") from error

    def _replay_on(self, steps: Iterator[Step], cover: Cover) -> bool:
        """Take the `steps` of one cover, and tell whether all its bounds held."""
        for kind, arrays, given in steps:
            match kind, arrays:
                case Kind.SPLIT, _:
                    cover.split(*arrays)
                case Kind.NARROW_PART, [head, units, is_upper]:
                    number, value = head.tolist()
                    cover.narrow(number, value, units, is_upper > 0, given)
                case Kind.PLANES, [head, units, counts, gaps, values]:
                    number, index = head.tolist()
                    cover.add_planes(number, index, Slopes(units, counts, gaps.cumsum(), values))
                case Kind.TRIM, [head, numbers, units, is_upper]:
                    cover.trim(head.item(), numbers, units, is_upper > 0, given)
                case Kind.CLOSE_PARTS, [numbers]:
                    for some, own in self._blocks(numbers, given):
                        if not cover.holds_over_reals(some[~cover.close(some, own)].tolist()).all():
                            return False
                case Kind.END_COVER, _:
                    return True
                case _:
                    break
        raise InputError("a step is out of place")

    def _blocks(
        self, numbers: Indices, given: Multipliers
    ) -> Iterator[tuple[Indices, Multipliers]]:
        given.require_rows_for(numbers)
        size = max(1, self.steps.most_rows // self.claim.width)
        for block in blocks(len(numbers), min(size, MOST_SUBPROBLEMS)):
            yield numbers[block], given.take(block)

    def _remove(self, proved: Indices, over_reals: Indices) -> None:
        self.clauses = np.setdiff1d(self.clauses, proved)
        self.real_clauses = np.setdiff1d(self.real_clauses, over_reals)
