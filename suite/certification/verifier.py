"""The stages past IBP and the attack, from cheap to dear, each on what the last one left."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from ibpbench.backends.interface import Backend
from ibpbench.backends.linear_bounder import Ascent
from ibpbench.backends.memory import blocks
from ibpbench.backends.networks import Net
from ibpbench.suite.certification.branching import Branching, Confirm
from ibpbench.suite.certification.claims import Claim, Indices
from ibpbench.suite.certification.cover import Cover
from ibpbench.suite.certification.region import Region
from ibpbench.suite.certification.relaxation import OutOfTimeError, Relaxation, require_time
from ibpbench.suite.certification.rounding import Box, Floats

Method: TypeAlias = Literal["ibp", "crown", "alpha-crown", "complete"]
BOUNDS: tuple[Method, ...] = get_args(Method)
STAGES = ("ibp", "attack", "crown", "alpha-crown", "branching")

_RATES = np.geomspace(0.5, 0.05, 20).tolist()
_NARROWING_RATES = np.geomspace(0.5, 0.1, 10).tolist()
_NARROWING_SHARE = 1 / 3  # of the time that is left, at most


class Outcome(NamedTuple):
    """The `stage` is the one that decided, or else the last. A refutation has its `point` (d,)."""

    result: Literal["proved", "refuted", "unknown", "timeout"]
    stage: str
    point: Floats | None = None


class Verifier:
    """Decides a `claim` about `net` on one box at a time. The `backend` only searches."""

    def __init__(self, net: Net, claim: Claim, backend: Backend) -> None:
        self._relaxation, self._claim = Relaxation(net, backend), claim

    @np.errstate(all="ignore")  # the search may overflow, and the prover minds that
    def decide(
        self,
        box: Box,
        case: int,
        clauses: Indices,
        confirm: Confirm,
        *,
        bound: Method,
        deadline: float,
        attack: Callable[[Indices], Floats | None] | None = None,
    ) -> Outcome:
        """Whether the `clauses` of a `case` hold on a `box` (d,), by the stages up to `bound`.

        The `deadline` is a value of `time.monotonic()`. `attack` is one that is too dear to come
        before the bounds: it is given the clauses that they leave, and confirms what it finds.
        """
        root = Region(self._relaxation.circuit, {0: (box[0][None], box[1][None])})
        left, stage = partial(self._left, root, case, deadline), "crown"
        try:
            self._narrow(root, (), deadline)
            clauses = left(clauses, ())
            if clauses.size and bound != "crown":
                stage = "alpha-crown"
                clauses = left(clauses, _RATES)
            if clauses.size and attack and (point := attack(clauses)) is not None:
                return Outcome("refuted", "attack", point)
            if clauses.size and bound != "crown":
                with suppress(OutOfTimeError):
                    self._narrow(root, _NARROWING_RATES, share_of(deadline, _NARROWING_SHARE))
                clauses = left(clauses, _RATES)
            if not clauses.size or bound != "complete":
                return Outcome("unknown" if clauses.size else "proved", stage)
            stage = "branching"
            branching = Branching(self._relaxation, root, self._claim, case, clauses)
            if (point := branching.search(confirm, deadline)) is not None:
                return Outcome("refuted", stage, point)
            return Outcome("proved" if branching.cover.is_proved else "unknown", stage)
        except OutOfTimeError:
            return Outcome("timeout", stage)

    def _narrow(self, root: Region, rates: Sequence[float], deadline: float) -> None:
        for site in range(len(self._relaxation.values)):
            if self._relaxation.gains_from_narrowing(site):
                self._relaxation.narrow(root, site, rates, deadline)

    def _left(
        self, root: Region, case: int, deadline: float, clauses: Indices, rates: Sequence[float]
    ) -> Indices:
        """Those of `clauses` that one bound on the whole of `root` does not prove."""
        relaxation = self._relaxation
        columns = {value: np.zeros(0, np.int64) for value in (0, *relaxation.values)}
        cover = Cover(relaxation.circuit, root, columns, self._claim, case, clauses)
        for block in blocks(len(clauses), relaxation.linear.boxes_at_a_time):
            require_time(deadline)
            relaxation.close(cover, cover.batch(range(block.start, block.stop)), Ascent(rates))
        return cover.open_clauses


def share_of(deadline: float, share: float) -> float:
    """The time by which this `share` of what is left until `deadline` will have passed."""
    now = time.monotonic()
    return now + share * (deadline - now)
