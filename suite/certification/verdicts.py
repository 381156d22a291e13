"""One verdict for each example, and the bracket that they put round the true robust error."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.inputs import Clip
from ibpbench.backends.interface import REFERENCE, Backend
from ibpbench.backends.networks import Net
from ibpbench.backends.registry import get_backend
from ibpbench.checks import non_negative
from ibpbench.datasets.dataset import Dataset
from ibpbench.suite.certification.attack import Problem
from ibpbench.suite.certification.pgd import Effort
from ibpbench.suite.certification.radii import largest_radii
from ibpbench.suite.certification.rounding import Floats, outer_box
from ibpbench.suite.evaluation import is_certified

VERDICTS = ("certified", "undecided", "attacked", "misclassified")


@dataclass(frozen=True, eq=False, repr=False)
class Certification:
    """What `certify` found. The robust error lies between `attack_error` and `certified_error`.

    Attributes:
        eps: the radius.
        verdicts: (n,), each "certified", "undecided", "attacked" or "misclassified".
        margins: (n,), the least IBP margin less its rounding error; -∞ after an overflow.
        counterexamples: a point (d,) for each attacked example, by the example's index.
    """

    eps: float
    verdicts: NDArray[np.str_]
    margins: Floats
    counterexamples: dict[int, Floats]
    _problem: Problem = field(kw_only=True)

    @property
    def counts(self) -> dict[str, int]:
        """How many examples have each verdict."""
        return {verdict: int((self.verdicts == verdict).sum()) for verdict in VERDICTS}

    @property
    def clean_error(self) -> float:
        """The share of examples that are misclassified."""
        return self._share("misclassified")

    @property
    def attack_error(self) -> float:
        """The share that are misclassified or attacked."""
        return self._share("misclassified", "attacked")

    @property
    def certified_error(self) -> float:
        """The share that are not certified."""
        return self._share("misclassified", "attacked", "undecided")

    @cached_property
    def radii(self) -> Floats:
        """(n,): the largest certified radii, rounded down to four digits. Found on first use."""
        return largest_radii(self._problem)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in self.counts.items())
        return f"<Certification at eps={self.eps!r}: {counts}>"

    def _share(self, *verdicts: str) -> float:
        return float(np.isin(self.verdicts, verdicts).mean())


def certify(
    net: Net,
    data: Dataset,
    *,
    eps: float,
    clip: Clip = None,
    backend: Backend | None = None,
    attack: bool = True,
    restarts: int = Effort.restarts,
    steps: int = Effort.steps,
    seed: int = Effort.seed,
) -> Certification:
    """Prove or refute that `net` gives each example's class on the whole of its ε-box.

    "certified", "misclassified" and "attacked" are proved of the real-valued function that the
    weights define, whatever the `backend` (by default NumPy), which only searches. The attack is
    PGD with `restarts` descents of `steps` steps; without it, no example is "attacked".
    """
    effort = Effort(restarts, steps, seed)
    problem = Problem(net, data, clip, get_backend(REFERENCE) if backend is None else backend)
    (result,) = certify_at(problem, [eps], effort if attack else None)
    problem.detach()  # `radii` is found later, when the caller may have changed the weights
    return result


def certify_at(
    problem: Problem, radii: Iterable[float], effort: Effort | None, *, progress: bool = False
) -> Iterator[Certification]:
    """The verdicts at each of `radii`, smallest first. A counterexample serves larger boxes too."""
    wrong = None
    found: dict[int, Floats] = {}
    for eps in sorted({non_negative("eps", eps) + 0.0 for eps in radii}):  # -0.0 is 0.0
        box = outer_box(problem.x, eps, problem.clip)
        margins = problem.prover.margins(*box, problem.classes)
        certified = is_certified(margins)
        wrong = problem.misclassified(~certified) if wrong is None else wrong
        if effort is not None:
            unproved = (margins <= 0) & ~wrong[:, None]
            unproved[list(found)] = False
            found |= problem.counterexamples(eps, unproved, effort, progress=progress)
        attacked = np.isin(np.arange(len(margins)), list(found))
        verdicts = np.select(
            [wrong, attacked, certified], ["misclassified", "attacked", "certified"], "undecided"
        )
        points = dict(sorted(found.items()))
        yield Certification(eps, verdicts, margins.min(axis=1), points, _problem=problem)
