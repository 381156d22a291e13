"""The driver on a classifier's examples, with its results journalled as they come."""

import base64
import math
from contextlib import closing
from typing import Any

import numpy as np

from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.suite.certification.counterexamples.goals import Counterexample, Goals
from ibpbench.suite.certification.counterexamples.judge import Evidence
from ibpbench.suite.certification.problems.classifier import RobustnessProblem
from ibpbench.suite.certification.problems.journal import Journal
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.prover import Mask
from ibpbench.suite.certification.search.driver import Driver
from ibpbench.suite.certification.search.limits import SearchLimits
from ibpbench.suite.certification.search.pgd import Effort
from ibpbench.suite.certification.search.verifier import Outcome
from ibpbench.suite.checksum import checksum
from ibpbench.suite.progress import Tally

_EXAMPLES_AT_A_TIME = 512
_VALUES_AT_A_TIME = 2**23  # which the attack holds as float64 several times over


class Searches:
    """Searches the examples of `problem` at one radius after another, smallest first.

    The work comes in pieces: the attack on a block of examples, and the verifier on one. A piece
    does not depend on how others went, and is one line of the `journal` with all that it found. So
    a piece that is missing from the journal is simply done again, to the same effect.
    """

    def __init__(
        self,
        problem: RobustnessProblem,
        effort: Effort | None,
        limits: SearchLimits,
        journal: Journal,
        *,
        progress: bool,
    ) -> None:
        self._problem, self._limits, self._journal = problem, limits, journal
        self._attacks, self._progress = effort is not None, progress
        # In half precision the allowance would swamp the bounds, and lose the real proofs too.
        self._as_run = as_run = problem.as_run and problem.precision.itemsize > 2
        self._driver = Driver(problem.net, problem.backend, effort, limits.bound, as_run=as_run)
        self._found: dict[int, Counterexample] = {}  # each serves the larger radii too
        limits.require_suits(problem.perturbations[0])
        if limits.later_stages:
            _ = self._driver.verifier  # a backend that cannot search is refused before any work

    def outcomes(
        self, perturbation: Perturbation, unproved: Mask, over_reals: Mask
    ) -> dict[int, Outcome]:
        """Outcomes by the example's index, for the margins that `unproved` (n, rivals) marks.

        `over_reals` marks those of them that are unproved in real arithmetic too.
        """
        if self._attacks and perturbation.eps > 0:
            self._attack(perturbation, over_reals)
        outcomes = {}
        if self._limits.later_stages:
            wanted = unproved if self._as_run else over_reals
            outcomes = self._verify(perturbation, wanted, over_reals)
        found = {i: Outcome("refuted", each.stage, each.point) for i, each in self._found.items()}
        return outcomes | found

    def _attack(self, perturbation: Perturbation, unproved: Mask) -> None:
        examples, problem = self._open(unproved), self._problem
        fitting = min(problem.claim.block_size, math.ceil(_VALUES_AT_A_TIME / problem.x.shape[1]))
        spans = blocks(len(examples), min(_EXAMPLES_AT_A_TIME, fitting))
        for number, rows in enumerate((examples[span] for span in spans), 1):
            name = f"attack at {perturbation.eps!r} on {checksum(rows.tolist(), {})}"
            if name not in self._journal.entries:
                goals = self._goals(rows, perturbation, unproved)
                title = f"PGD, block {number} of {len(spans)}"
                self._driver.attack_each(goals, title if self._progress else None)
                self._journal.add(name, _saved(rows, goals))
            self._take(self._journal.entries[name])

    def _verify(
        self, perturbation: Perturbation, unproved: Mask, over_reals: Mask
    ) -> dict[int, Outcome]:
        names = {i: f"example {i} at {perturbation.eps!r}" for i in self._open(unproved).tolist()}
        left = [index for index, name in names.items() if name not in self._journal.entries]
        title, outcomes = f"{self._limits.bound} at ε={perturbation.eps:.15g}", {}
        with closing(Tally(title, len(left), shown=self._progress)) as tally:
            for index in left:
                goals = self._goals(rows := np.array([index]), perturbation, unproved)
                goals.unproved_over_reals = over_reals[rows]
                result, stage, _ = self._driver.verify([goals], self._limits.deadline())
                if result == "proved" and self._problem.as_run and not self._as_run:
                    result = "real only"
                self._journal.add(names[index], [result, stage, _saved(rows, goals)])
                tally.add(result)
        for index, name in names.items():
            result, stage, found = self._journal.entries[name]
            outcomes[index] = Outcome(result, stage)
            self._take(found)
        return outcomes

    def _open(self, unproved: Mask) -> Indices:
        is_open = np.asarray(unproved.any(axis=1))
        is_open[[i for i, each in self._found.items() if each.evidence == Evidence.CLEAR]] = False
        return np.flatnonzero(is_open)

    def _goals(self, rows: Indices, perturbation: Perturbation, unproved: Mask) -> Goals:
        problem, known = self._problem, self._found
        x, classes = problem.x[rows], problem.classes[rows]
        goals = Goals.around(problem.judge, x, classes, perturbation, unproved[rows])
        goals.found = {row: known[i] for row, i in enumerate(rows.tolist()) if i in known}
        return goals

    def _take(self, saved: list[Any]) -> None:
        for index, evidence, stage, text in saved:
            point = np.frombuffer(base64.b64decode(text), "<f8").astype(np.float64)
            self._found[index] = Counterexample(Evidence(evidence), stage, point)


def _saved(rows: Indices, goals: Goals) -> list[Any]:
    """The counterexamples of `goals`, whose boxes are those of the examples `rows`, as JSON."""
    return [
        [int(rows[row]), int(evidence), stage, base64.b64encode(point.astype("<f8").data).decode()]
        for row, (evidence, stage, point) in goals.found.items()
    ]
