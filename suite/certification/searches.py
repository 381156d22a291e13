"""The attack and the verifier on a classifier's examples, with results journalled as they come."""

import base64
from contextlib import closing

import numpy as np

from ibpbench.suite.certification.attack import RobustnessProblem
from ibpbench.suite.certification.claims import Indices
from ibpbench.suite.certification.journal import Journal
from ibpbench.suite.certification.pgd import Effort
from ibpbench.suite.certification.prover import Mask
from ibpbench.suite.certification.rounding import Floats, inner_box, outer_box
from ibpbench.suite.certification.search_limits import SearchLimits
from ibpbench.suite.certification.verifier import Outcome, Verifier
from ibpbench.suite.progress import Tally


class Searches:
    """Searches the ε-boxes of `problem`, unless `journal` already has the outcome.

    Each method takes a mask `unproved` (n, rivals) of the margins that are still in question, and
    returns outcomes keyed by the example's index.
    """

    def __init__(
        self, problem: RobustnessProblem, limits: SearchLimits, journal: Journal, *, progress: bool
    ) -> None:
        self._problem, self._limits, self._journal = problem, limits, journal
        self._progress = progress
        # Built at once, so that a backend which cannot search is refused before any work.
        self._verifier = None
        if limits.later_stages:
            self._verifier = Verifier(problem.net, problem.claim, problem.backend)

    def attack(self, eps: float, unproved: Mask, effort: Effort) -> dict[int, Outcome]:
        """The examples that PGD refutes."""
        saved = self._saved(eps, unproved)
        found = {i: o for i, o in saved.items() if (o.result, o.stage) == ("refuted", "attack")}

        def keep(index: int, point: Floats) -> None:
            found[index] = self._save(eps, index, Outcome("refuted", "attack", point))

        left, finished = unproved.copy(), f"attack at {eps!r}"
        left[list(found)] = False
        if left.any() and finished not in self._journal.entries:
            self._problem.counterexamples(eps, left, effort, progress=self._progress, on_found=keep)
            self._journal.add(finished, value=True)
        return found

    def verify(self, eps: float, unproved: Mask) -> dict[int, Outcome]:
        """The verifier's outcome for each unproved example. It is empty if the bound is IBP."""
        if self._verifier is None:
            return {}
        outcomes = self._saved(eps, unproved)
        left = [index for index in _examples(unproved) if index not in outcomes]
        title = f"{self._limits.bound} at ε={eps:.15g}"
        with closing(Tally(title, len(left), shown=self._progress)) as tally:
            for index in left:
                outcome = self._decide(self._verifier, index, eps, np.flatnonzero(unproved[index]))
                outcomes[index] = self._save(eps, index, outcome)
                tally.add(outcome.result)
        return outcomes

    def _decide(self, verifier: Verifier, index: int, eps: float, rivals: Indices) -> Outcome:
        problem, limits = self._problem, self._limits
        x, case = problem.x[index], int(problem.classes[index])

        def confirm(points: Floats) -> Floats | None:
            inside = points[np.isfinite(points).all(axis=1)].astype(np.float64)
            inside = inside.clip(*inner_box(x, eps, problem.clip))
            if len(inside):
                inside = inside[problem.judge.evidence(inside, np.full(len(inside), case)) > 0]
            return inside[0] if len(inside) else None

        box = outer_box(x, eps, problem.clip)
        return verifier.decide(
            box, case, rivals, confirm, bound=limits.bound, deadline=limits.deadline()
        )

    def _save(self, eps: float, index: int, outcome: Outcome) -> Outcome:
        result, stage, point = outcome
        text = None if point is None else base64.b64encode(point.astype("<f8").data).decode()
        self._journal.add(_name(eps, index), [result, stage, text])
        return outcome

    def _saved(self, eps: float, unproved: Mask) -> dict[int, Outcome]:
        outcomes = {}
        for index in _examples(unproved):
            if entry := self._journal.entries.get(_name(eps, index)):
                result, stage, text = entry
                point = text and np.frombuffer(base64.b64decode(text), "<f8").astype(np.float64)
                outcomes[index] = Outcome(result, stage, point)
        return outcomes


def _examples(unproved: Mask) -> list[int]:
    return np.flatnonzero(unproved.any(axis=1)).tolist()


def _name(eps: float, index: int) -> str:
    return f"example {index} at {eps!r}"
