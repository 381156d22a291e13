"""Each example's largest certified radius, to four significant digits.

The search bisects a fixed list of decimals, the *ladder*, in which an index is a *rung*. So a
printed radius is itself certified, and every backend arrives at the same one.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import TypeAlias

import numpy as np

from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.suite.certification.problems.classifier import RobustnessProblem
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.prover import Mask
from ibpbench.suite.certification.prover.rounding import Floats
from ibpbench.suite.evaluation import is_certified

# (examples, a rung of the ladder for each) → whether each is certified at that radius
IsCertified: TypeAlias = Callable[[Indices, Indices], Mask]

_BLOCK = 2048
_NEAR = (0, 1, -1, 2, -4, 5, -32, 33)  # the offsets from the backend's guess to try first


def largest_radii(problem: RobustnessProblem) -> Floats:
    """(n,): each example's radius that IBP certifies while the ladder's next is not certified.

    It is 0 if even 1e-12 is not certified.
    """
    rows = np.arange(len(problem.x))
    rungs = [_highest_rungs(problem, rows[block]) for block in blocks(len(rows), _BLOCK)]
    return _ladder()[np.concatenate(rungs)]


@cache
def _ladder() -> Floats:
    """0, then 1.000e-12, 1.001e-12, ..., 9.999e11, each as the float nearest to it."""
    digits = np.arange(1000.0, 10000.0)
    decades = [digits / 10**-power if power < 0 else digits * 10**power for power in range(-15, 9)]
    return np.concatenate([[0], *decades])


def _highest_rungs(problem: RobustnessProblem, rows: Indices) -> Indices:
    """The highest certified rung of each of the examples `rows`.

    The backend's fast bounds give a guess, and the prover tries the rungs around it. Two proofs
    settle a right guess. Whatever is left is bisected by the prover alone.
    """
    proves = partial(_proves, problem)
    low, high = np.zeros(len(rows), np.int64), np.full(len(rows), len(_ladder()))
    if problem.backend.loader.framework.ops:  # the reference is no quicker than a proof
        guesses = _bisect(partial(_seems_certified, problem), rows, low.copy(), high.copy())
        for offset in _NEAR:
            _narrow(proves, rows, guesses + offset, low, high)
    return _bisect(proves, rows, low, high)


def _bisect(test: IsCertified, rows: Indices, low: Indices, high: Indices) -> Indices:
    while (high - low > 1).any():
        _narrow(test, rows, (low + high) // 2, low, high)
    return low


def _narrow(test: IsCertified, rows: Indices, rungs: Indices, low: Indices, high: Indices) -> None:
    """Raise `low` to the `rungs` that pass, and lower `high` to those that fail."""
    between = np.flatnonzero((low < rungs) & (rungs < high))
    if between.size:
        passed = test(rows[between], rungs[between])
        for end, moved in ((low, between[passed]), (high, between[~passed])):
            end[moved] = rungs[moved]


def _proves(problem: RobustnessProblem, rows: Indices, rungs: Indices) -> Mask:
    return is_certified(problem.margins(rows, _at(problem, rungs), as_run=problem.as_run))


def _seems_certified(problem: RobustnessProblem, rows: Indices, rungs: Indices) -> Mask:
    with np.errstate(over="ignore"):
        box = _at(problem, rungs).box(problem.x[rows])
        return is_certified(problem.model.box_margins(*box, problem.classes[rows]))


def _at(problem: RobustnessProblem, rungs: Indices) -> Perturbation:
    return problem.perturbations[0].at(_ladder()[rungs, None])
