"""The separation radius: the least ε at which two examples' boxes hold parallel points.

For one pair it is the minimum of |α g x - (1 - α) x'|_∞ over g = ±1 and α in [0, 1]. Matrix
products rule out nearly all pairs, and the rest are solved exactly.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ibpbench.backends.machine.memory import blocks
from ibpbench.suite.progress import progress_bar
from ibpbench.suite.theory.inputs import Floats, flat_examples

_SCREEN_SIDE = 1024  # examples along each side of a block of pairs
_SOLVE_VALUES = 2**17  # in each temporary of the exact solver, so that it stays in cache
_ROUNDING = 8 * math.ulp(1)


class Separation(NamedTuple):
    """The separation radius, and the rows i < j of a pair that sets it. One example has no pair."""

    radius: float
    pair: tuple[int, int] | None


def separation_radius(x: ArrayLike, *, progress: bool = False) -> float:
    """The ε below which no point of an example's ε-box is parallel to a point of another's."""
    return closest_pair(x, progress=progress).radius


def closest_pair(x: ArrayLike, *, progress: bool = False) -> Separation:
    """The separation radius of the examples `x` (n, d), and the pair that sets it."""
    x = flat_examples(x)
    count, spans = len(x), blocks(len(x), _SCREEN_SIDE)
    # Opposite directions are never the nearer ones for data of one sign.
    signs = (1, -1) if x.min() < 0 < x.max() else (1,)
    neighbours = np.arange(count - 1)  # any pairs will do to give the screen a first threshold
    best = _improved(Separation(math.inf, None), x, 1, neighbours, neighbours + 1)
    tasks = [(g, a, b) for g in signs for k, a in enumerate(spans) for b in spans[k:]]
    with progress_bar("separation radius", len(tasks), " blocks", shown=progress) as bar:
        for sign, left, right in tasks:
            if best.radius == 0:
                break
            rows, columns = np.nonzero(_may_be_within(sign * x[left], x[right], best.radius))
            rows, columns = rows + left.start, columns + right.start
            best = _improved(best, x, sign, rows[rows < columns], columns[rows < columns])
            bar.update()
    return best


def _may_be_within(left: Floats, right: Floats, radius: float) -> NDArray[np.bool_]:
    """For each pair of rows, false if its separation radius ε* at g = 1 is at least `radius`.

    Suppose that x_k ≥ high and x'_k ≤ low, and that it is the other way round at l. Then entries k
    and l of α x - (1 - α) x' differ by at least high - low for every α, so ε* ≥ (high - low) / 2.
    """
    unsettled = np.ones((len(left), len(right)), bool)
    if not math.isfinite(radius):
        return unsettled
    # Sparse data has most of its values at one end, and dense data around its mean.
    least, most = min(left.min(), right.min()), max(left.max(), right.max())
    for low in (least, right.mean() - radius, most - 2 * radius):
        high = low + 2 * radius
        unsettled &= ~(_overlap(left >= high, right <= low) & _overlap(left <= low, right >= high))
        if 1000 * np.count_nonzero(unsettled) < unsettled.size:
            break
    return unsettled


def _overlap(left: NDArray[np.bool_], right: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Whether each row of `left` has a true entry in common with each row of `right`."""
    return left.astype(np.float32) @ right.astype(np.float32).T > 0


def _improved(
    best: Separation, x: Floats, sign: int, rows: NDArray[np.intp], columns: NDArray[np.intp]
) -> Separation:
    for part in blocks(len(rows), max(1, _SOLVE_VALUES // x.shape[1])):
        radii = pair_radii(sign * x[rows[part]], x[columns[part]], give_up_at=best.radius)
        index = radii.argmin()
        if radii[index] < best.radius:
            pair = int(rows[part][index]), int(columns[part][index])
            best = Separation(float(radii[index]), pair)
    return best


def pair_radii(first: Floats, second: Floats, give_up_at: float = math.inf) -> Floats:
    """(pairs,): min over α in [0, 1] of f(α) = |α first - (1 - α) second|_∞, row by row.

    f is the largest of 2d lines. Where a falling and a rising one cross is a lower bound on its
    minimum, and the line that is on top there replaces one of them, until the bound is met. A pair
    that is shown to reach `give_up_at` gets an upper bound in place of its minimum.
    """
    at_0, falling = _top_line(first, second, np.zeros(len(first)))
    at_1, rising = _top_line(first, second, np.ones(len(first)))
    radii, slack = np.minimum(at_0, at_1), _ROUNDING * np.maximum(at_0, at_1)
    open_ = np.flatnonzero((falling[1] < 0) & (rising[1] > 0))  # the rest are least at an end
    while len(open_):
        down, up = falling[:, open_], rising[:, open_]
        alpha = ((down[0] - up[0]) / (up[1] - down[1])).clip(0, 1)
        bound = np.maximum(down[0] + alpha * down[1], up[0] + alpha * up[1])
        value, line = _top_line(first[open_], second[open_], alpha)
        radii[open_] = np.minimum(radii[open_], value)
        falls = line[1] < 0
        falling[:, open_[falls]], rising[:, open_[~falls]] = line[:, falls], line[:, ~falls]
        open_ = open_[(radii[open_] > bound + slack[open_]) & (bound < give_up_at)]
    return np.where(radii > slack, radii, 0)


def _top_line(first: Floats, second: Floats, alpha: Floats) -> tuple[Floats, Floats]:
    """f(α) for each pair, and the (intercept, slope) of a line that touches f there: (2, pairs)."""
    slopes = first + second
    residuals = alpha[:, None] * slopes - second
    top = np.arange(len(alpha)), np.abs(residuals).argmax(axis=1)
    return np.abs(residuals[top]), np.sign(residuals[top]) * np.stack([-second[top], slopes[top]])
