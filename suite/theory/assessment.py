"""Whether the theorem's assumptions and limits hold for one data set, radius and width."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ibpbench.checks import non_negative, positive, whole_number
from ibpbench.errors import InputError
from ibpbench.suite.theory.inputs import Floats, flat_examples
from ibpbench.suite.theory.kernel import lambda0
from ibpbench.suite.theory.limits import Limits, theorem_limits
from ibpbench.suite.theory.separation import Separation, closest_pair


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """The evidence for one setting. Examples are named by their rows, counted from 0.

    Attributes:
        shape: (n, d).
        value_range: the least and the greatest value in the data.
        xi: ξ, the least Euclidean norm of an example.
        zero_examples: the examples that are all zeros.
        duplicates: each group of identical examples.
    """

    eps: float
    delta: float
    width: int
    shape: tuple[int, ...]
    value_range: tuple[float, float]
    xi: float
    zero_examples: tuple[int, ...]
    duplicates: tuple[tuple[int, ...], ...]
    separation: Separation
    lambda0: float
    limits: Limits

    @property
    def conditions(self) -> dict[str, bool]:
        """Whether each is met: the assumptions on the data, and then the theorem's limits."""
        smallest_width = self.limits.smallest_width
        return {
            "range": self.eps <= self.value_range[0] and self.value_range[1] <= 1,
            "norm": self.xi > 0,
            "separation": self.eps < self.separation.radius,
            "lambda0": self.lambda0 > 0,
            "eps": self.eps <= self.limits.largest_eps,
            "width": smallest_width is not None and self.width >= smallest_width,
        }

    @property
    def covered(self) -> bool:
        """Whether every condition is met, with the theorem's hidden constants taken as 1."""
        return all(self.conditions.values())


def assess(
    x: ArrayLike, *, eps: float, width: int, delta: float = 0.1, progress: bool = False
) -> Assessment:
    """Test the theorem on the examples `x` (n, d), for a chance of failure `delta`."""
    eps, width = non_negative("eps", eps), whole_number("width", width)
    delta = positive("delta", delta)
    if delta >= 1:
        raise InputError(f"delta is a chance of failure, and must be below 1, not {delta:g}")
    x = flat_examples(x)
    least_eigenvalue = lambda0(x, progress=progress)  # first, since it may not fit in memory
    xi = float(np.linalg.norm(x, axis=1).min())
    return Assessment(
        eps=eps,
        delta=delta,
        width=width,
        shape=x.shape,
        value_range=(float(x.min()), float(x.max())),
        xi=xi,
        zero_examples=tuple(np.flatnonzero(~x.any(axis=1)).tolist()),
        duplicates=_duplicates(x),
        separation=closest_pair(x, progress=progress),
        lambda0=least_eigenvalue,
        limits=theorem_limits(x.shape, xi=xi, lambda0=least_eigenvalue, eps=eps, delta=delta),
    )


def rescale(x: ArrayLike, *, eps: float) -> Floats:
    """(n, d): x → ε + (1 - ε) x, which takes [0, 1] into [ε, 1].

    Data that reaches outside [0, 1] is first shrunk into it, by one affine map for all features.
    """
    x = flat_examples(x)
    low, _ = _span(x)
    return ((x - low) / stretch(x, eps=eps) + eps).clip(eps, 1)


def stretch(x: Floats, *, eps: float) -> float:
    """How many of the units of `x` make one unit of `rescale(x)`."""
    if non_negative("eps", eps) >= 1:
        raise InputError(f"rescaling into [ε, 1] needs an eps below 1, not {eps:g}")
    low, high = _span(x)
    return (high - low) / (1 - eps)


def _span(x: Floats) -> tuple[float, float]:
    return min(0.0, float(x.min())), max(1.0, float(x.max()))


def _duplicates(x: Floats) -> tuple[tuple[int, ...], ...]:
    groups = defaultdict(list)
    for index, example in enumerate(x):
        groups[(example + 0.0).tobytes()].append(index)  # adding 0 turns -0 into 0
    return tuple(tuple(group) for group in groups.values() if len(group) > 1)
