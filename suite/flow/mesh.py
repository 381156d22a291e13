"""Adaptive step sizes for the gradient flow.

Time is divided into *legs*, each of a few equal steps. The step is chosen again for each leg, from
the curvature of the loss and the rate at which it falls.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.errors import InputError
from ibpbench.suite.proximal import pulls

# From the indices of k examples to their Gram matrix (k, k), at the present weights.
GramOf: TypeAlias = Callable[[NDArray[np.int64]], NDArray[Any]]

_LONGEST_BURST = 8
_MOST_STEPS = 1e12  # weeks of work if the step never grows, even at a microsecond each
_SAMPLE = 64  # the number of examples from which the curvature is estimated

# The limits on the coarser trajectory, before any halving.
_STEP_TIMES_CURVATURE = 1.5  # an explicit step is stable up to 2
_FALL_IN_A_STEP = 0.04  # the change in the logarithm of the loss
_GROWTH = 0.5  # a leg's length over the time so far: the curvature misses inactive neurons


@dataclass(frozen=True)
class Mesh:
    """The rule that chooses the length of each leg of `burst` steps.

    `burst` is constant because a GPU compiles again for each new number of steps. `stable` is a
    step size that is stable whatever the weights.
    """

    stable: float
    burst: int

    @classmethod
    def over(cls, time: float, intervals: int, stable: float) -> Self:
        """The mesh of a flow until `time`, with so many `intervals` between its evaluations."""
        if time / stable > _MOST_STEPS:
            raise InputError(
                f"time {time:g} is over {_MOST_STEPS:g} stable steps of {stable:.3g}: "
                "lower time or eps, or rescale the data"
            )
        return cls(stable, min(max(1, math.ceil(time / intervals / stable)), _LONGEST_BURST))

    def leg_end(
        self,
        time: float,
        interval: tuple[float, float],
        curvature: float,
        fall: float,
        halvings: int,
    ) -> float:
        """The time at which the leg that starts at `time` ends.

        The rest of `interval` is divided into the fewest equal legs that meet the limits above,
        each halved `halvings` times. `curvature` is the Hessian's largest eigenvalue, and `fall` is
        |d log L / dt|. Rounding to a whole number of legs nearly always gives the backends one
        mesh, though their figures differ in the last digits.
        """
        start, end = interval
        left = end - time
        steps = left * max(
            min(curvature / _STEP_TIMES_CURVATURE, 1 / self.stable), fall / _FALL_IN_A_STEP
        )
        longest = min(end - start, max(self.burst * self.stable, _GROWTH * time))
        legs = math.ceil(2**halvings * max(steps / self.burst, left / longest) - 1e-6)
        return end if legs <= 1 else max(time + left / legs, math.nextafter(time, end))


def curvature_and_descent(margins: NDArray[Any], gram_of: GramOf) -> tuple[float, float]:
    """Estimate the Hessian's largest eigenvalue, and pᵀHp = -dL/dt, from the `margins` u (n,).

    H is the Gram matrix and p = sigmoid(-u). Between kinks the Hessian has the nonzero eigenvalues
    of D^½ H D^½, where D = diag(p (1 - p)). A large data set is replaced by a systematic sample,
    drawn in proportion to p. That is good for pᵀHp only at the start: later the examples' gradients
    nearly cancel, and a sample's do not.
    """
    p = pulls(margins)
    rows, weights = np.arange(len(p)), p
    if len(p) > _SAMPLE:
        order = np.argsort(p, kind="stable")  # the data's own order may be periodic
        running = p[order].cumsum()
        weights = np.full(_SAMPLE, running[-1] / _SAMPLE)
        rows = order[np.searchsorted(running, weights.cumsum() - weights / 2)]
    gram = gram_of(rows).astype(np.float64)
    if not np.isfinite(gram).all():
        return math.inf, 0.0
    roots = np.sqrt(weights * (1 - p[rows]))
    curvature = np.linalg.eigvalsh(roots[:, None] * gram * roots)[-1]
    return float(curvature), float(weights @ gram @ weights)
