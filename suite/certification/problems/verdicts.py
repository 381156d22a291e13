"""`certify`: a verdict for each example, and the bounds that they give on the robust error."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ibpbench.backends.backend import REFERENCE, Backend
from ibpbench.backends.network.networks import Net
from ibpbench.backends.network.perturbation import Clip, Norm, Perturbation
from ibpbench.backends.registry import get_backend
from ibpbench.datasets.dataset import Dataset
from ibpbench.errors import InputError, require_known
from ibpbench.suite.certification.problems.classifier import RobustnessProblem
from ibpbench.suite.certification.problems.expectations import Expectations, near_chance_warning
from ibpbench.suite.certification.problems.journal import Journal, open_journal
from ibpbench.suite.certification.problems.radii import largest_radii
from ibpbench.suite.certification.problems.searches import Searches
from ibpbench.suite.certification.prover.prover import Mask
from ibpbench.suite.certification.prover.rounding import Floats
from ibpbench.suite.certification.search.limits import SearchLimits
from ibpbench.suite.certification.search.pgd import Effort
from ibpbench.suite.certification.search.verifier import STAGES, Outcome, VerifierBound
from ibpbench.suite.evaluation import is_certified
from ibpbench.suite.formats.native import network_digest

VERDICTS = ("certified", "undecided", "attacked", "misclassified")

Arithmetic: TypeAlias = Literal["stored", "real"]
ARITHMETICS: tuple[Arithmetic, ...] = get_args(Arithmetic)

_VERDICT_OF = {"proved": "certified", "refuted": "attacked"}


@dataclass(frozen=True, eq=False, repr=False)
class Certification:
    """What `certify` found. The robust error lies between `attack_error` and `certified_error`.

    Attributes:
        eps: the radius, or the largest of the features' radii.
        verdicts: (n,), each "certified", "undecided", "attacked" or "misclassified".
        margins: (n,), the least IBP margin less the allowance for rounding; -∞ after an overflow.
        counterexamples: a point (d,) for each attacked example, by the example's index.
        bound: the last bound that was tried.
        timeout: the seconds that an example had after IBP and the attack, or None for no limit.
        real_only: (n,), the undecided examples that are proved over the reals, but not as run.
    """

    eps: float
    verdicts: NDArray[np.str_]
    margins: Floats
    counterexamples: dict[int, Floats]
    bound: VerifierBound = "ibp"
    timeout: float | None = None
    real_only: Mask = field(kw_only=True)
    _problem: RobustnessProblem = field(kw_only=True)
    _outcomes: tuple[tuple[int, Outcome], ...] = field(default=(), kw_only=True)  # past IBP

    @property
    def norm(self) -> Norm:
        """The norm in which `eps` and `radii` are measured: "inf" or 2."""
        return self._problem.perturbations[0].norm

    @property
    def precision(self) -> str | None:
        """The float type whose runs the certificates cover, or None for `arithmetic="real"`."""
        return self._problem.precision.name if self._problem.as_run else None

    @property
    def counts(self) -> dict[str, int]:
        """How many examples have each verdict."""
        return {verdict: int((self.verdicts == verdict).sum()) for verdict in VERDICTS}

    @property
    def stages(self) -> NDArray[np.str_]:
        """(n,): the stage that decided each example, or else the last bound that was tried.

        It is "ibp", "attack", "crown", "alpha-crown" or "branching", and "" if misclassified.
        """
        known = {"misclassified": "", "attacked": "attack"}
        stages = [known.get(verdict, "ibp") for verdict in self.verdicts.tolist()]
        for index, outcome in self._outcomes:
            stages[index] = outcome.stage
        return np.array(stages)

    @property
    def stage_counts(self) -> dict[str, dict[str, int]]:
        """For "certified" and for "attacked", how many examples each stage decided."""
        stages = self.stages
        return {
            verdict: {
                stage: int((stages[self.verdicts == verdict] == stage).sum()) for stage in STAGES
            }
            for verdict in ("certified", "attacked")
        }

    @property
    def timed_out(self) -> Mask:
        """(n,): the undecided examples whose time ran out."""
        late = [index for index, outcome in self._outcomes if outcome.result == "timeout"]
        return np.isin(np.arange(len(self.verdicts)), late)

    @property
    def clean_error(self) -> float:
        """The share of examples that are misclassified."""
        return self._share("misclassified")

    @property
    def attack_error(self) -> float:
        """The share that are misclassified or attacked: a lower bound on the robust error."""
        return self._share("misclassified", "attacked")

    @property
    def certified_error(self) -> float:
        """The share that are not certified: an upper bound on the robust error."""
        return self._share("misclassified", "attacked", "undecided")

    @property
    def real_certified_error(self) -> float:
        """The share that are not certified even in real arithmetic, as papers report it."""
        return float(np.mean((self.verdicts != "certified") & ~self.real_only))

    @cached_property
    def radii(self) -> Floats:
        """(n,): the largest radii that IBP certifies, to four digits. Found on first use."""
        return largest_radii(self._problem)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in self.counts.items())
        method = "" if self.bound == "ibp" else f", bound={self.bound!r}"
        kind = self._problem.perturbations[0]
        method += f" on {kind}" * bool(kind.is_ball or kind.ratios)
        return f"<Certification at eps={self.eps!r}{method}: {counts}>"

    def _share(self, *verdicts: str) -> float:
        return float(np.isin(self.verdicts, verdicts).mean())


def certify(
    net: Net,
    data: Dataset,
    *,
    eps: ArrayLike,
    clip: Clip = None,
    norm: Norm = "inf",
    backend: Backend | None = None,
    attack: bool = True,
    restarts: int = Effort.restarts,
    steps: int = Effort.steps,
    seed: int = Effort.seed,
    bound: VerifierBound = "ibp",
    timeout: float | None = None,
    arithmetic: Arithmetic = "stored",
    data_order: str | None = None,
    model_order: str | None = None,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    output_labels: Sequence[object] | None = None,
) -> Certification:
    """Prove or refute that `net` gives each example's class on the whole of its ε-box.

    `eps` and each end of `clip` may be arrays shaped like one example of `data`. With `norm` = 2, a
    ball of one radius takes the box's place, and the `bound` is "ibp" or "crown".

    "certified" is proved for the function that the weights define in real arithmetic, and unless
    `arithmetic` is "real", for any run of it in its stored precision. "misclassified" and
    "attacked" are proved where the rounding bound allows, and elsewhere, as in a deep network, they
    are decided by running it. The `backend` only searches. It runs the attack, which is PGD with
    `restarts` restarts of `steps` steps.

    With a `bound` of "crown", "alpha-crown" or "complete", the bounds up to that one are tried on
    the examples that are left, for up to `timeout` seconds each. That is 30 by default for
    "complete", and unlimited for the others. Repeating such a call after an interruption resumes
    it. The default backend is NumPy for IBP, and torch for the other bounds.

    The last arguments state what the model expects. A warning names them if the clean error is
    near chance.

    Args:
        data_order: the order of the pixels in flat rows of data, such as "hwc" for channels last.
        model_order: the order in which the model takes an image's pixels.
        mean, std: the model is given (x - mean) / std. Each is one value, one for each channel, or
            one for each input. `eps` and `clip` stay in the units of x.
        output_labels: the label of each output. For one output, the positive label and the other.
    """
    require_known("arithmetic", arithmetic, ARITHMETICS)
    effort = Effort(restarts, steps, seed)
    limits = limits_for_examples(bound, timeout)
    perturbation, is_slow = Perturbation.checked(eps, clip, norm), limits.bound != "ibp"
    if backend is None:
        backend = get_backend() if is_slow else get_backend(REFERENCE)
    stated = Expectations(data_order, model_order, mean, std, output_labels)
    perturbation = stated.perturbation(net, data, perturbation)
    net, data = stated.applied(net, data)
    problem = RobustnessProblem(net, data, [perturbation], backend, as_run=arithmetic == "stored")
    (result,) = certifications(
        problem, effort if attack else None, limits, progress=is_slow, warn=True
    )
    result._problem.detach()  # `radii` is found later, when the caller may have changed the weights
    return result


def certifications(
    problem: RobustnessProblem,
    effort: Effort | None = None,
    limits: SearchLimits | None = None,
    *,
    progress: bool = False,
    warn: bool = False,
) -> list[Certification]:
    """The verdicts at each radius, smallest first.

    With no `effort` there is no attack, and with no `limits` no bound past IBP. A search past IBP
    is journalled in the cache, so the same call resumes it.
    """
    limits = limits or SearchLimits()
    with journal_of(problem, effort, limits) if limits.later_stages else nullcontext() as journal:
        return list(certify_at(problem, effort, limits, journal, progress=progress, warn=warn))


def limits_for_examples(bound: VerifierBound, timeout: float | None) -> SearchLimits:
    """Check a user's `bound` and `timeout`. IBP and the attack alone take no time limit."""
    limits = SearchLimits.asked(bound, timeout)
    if bound == "ibp" and timeout is not None:
        raise InputError("a timeout is for the search past IBP: choose a bound, such as complete")
    return limits


def journal_of(
    problem: RobustnessProblem,
    effort: Effort | None,
    limits: SearchLimits,
    folder: Path | None = None,
) -> AbstractContextManager[Journal]:
    """The journal for `certify_at` with these arguments, in `folder` or else in the cache."""
    contents = [network_digest(problem.net), problem.data.digest, problem.classes.tolist()]
    contents.append(problem.net.as_network().squashing or "")
    question = problem.perturbations, problem.as_run, problem.precision
    settings = [*question, effort, limits, problem.backend]
    return open_journal([*contents, *map(repr, settings)], folder)


def certify_at(
    problem: RobustnessProblem,
    effort: Effort | None,
    limits: SearchLimits | None = None,
    journal: Journal | None = None,
    *,
    progress: bool = False,
    warn: bool = False,
) -> Iterator[Certification]:
    """The verdicts at each radius, smallest first. Counterexamples carry over to the next.

    With `warn`, a clean error near chance gets a warning before any search.
    """
    limits = limits or SearchLimits()
    searches = Searches(problem, effort, limits, journal or Journal(), progress=progress)
    wrong = None
    for perturbation in problem.perturbations:
        margins = problem.margins(slice(None), perturbation, as_run=problem.as_run)
        certified = is_certified(margins)
        if wrong is None:
            wrong = problem.misclassified(~certified)
            if warn and (warning := near_chance_warning(float(wrong.mean()), problem.data)):
                warnings.warn(warning, stacklevel=4)
        real = margins.copy()  # real arithmetic is a run with no disturbance
        if problem.as_run:
            rows = ~certified & ~wrong
            real[rows] = np.maximum(real[rows], problem.margins(rows, perturbation, as_run=False))
        holds_over_reals = is_certified(real)
        unproved, over_reals = (
            ~(np.isfinite(m) & (m > 0)) & ~wrong[:, None] for m in (margins, real)
        )
        outcomes = searches.outcomes(perturbation, unproved, over_reals)
        verdicts = np.select([wrong, certified], ["misclassified", "certified"], "undecided")
        for index, outcome in outcomes.items():
            verdicts[index] = _VERDICT_OF.get(outcome.result, "undecided")
            holds_over_reals[index] |= outcome.result == "real only"
        ordered = tuple(sorted(outcomes.items()))
        yield Certification(
            perturbation.eps,
            verdicts,
            margins.min(axis=1),
            {index: outcome.point for index, outcome in ordered if outcome.point is not None},
            limits.bound,
            limits.timeout,
            real_only=holds_over_reals & (verdicts == "undecided"),
            _problem=problem,
            _outcomes=ordered,
        )
