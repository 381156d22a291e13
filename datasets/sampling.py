"""Cut data in two, so that data sorted by class leaves each part its share of every class."""

import math

import numpy as np
from numpy.typing import NDArray

_CHANCE = 1e-4  # about how often shuffled data is taken for ordered
_NOTICEABLE = 0.2  # of a class's share; large data may drift by less, yet beyond chance


def first_part(labels: NDArray[np.int64], count: int) -> NDArray[np.bool_]:
    """(n,): which `count` examples come before the cut.

    They are the first `count`, unless `labels` (n,) are sorted by class, or that cut is more
    lopsided than chance allows. Then they are the first of each class, in proportion to its size,
    and include every class if `count` allows it.
    """
    first = np.arange(len(labels)) < count
    if first.all() or not (_is_sorted(labels) or _is_lopsided(labels, count)):
        return first
    sizes, by_class = np.bincount(labels), np.argsort(labels, kind="stable")
    place = np.empty(len(labels))  # how far through its class each example is, from 0 to 1
    place[by_class] = np.concatenate([np.arange(size) / max(size, 1) for size in sizes])
    first[:] = False
    first[np.argsort(place, kind="stable")[:count]] = True
    return first


def _is_sorted(labels: NDArray[np.int64]) -> bool:
    return int(np.count_nonzero(np.diff(labels))) < len(np.unique(labels))


def _is_lopsided(labels: NDArray[np.int64], count: int) -> bool:
    """Whether the first `count` hold a number of some class that a shuffle would hardly give."""
    n, sizes = len(labels), np.bincount(labels)
    drawn = np.bincount(labels[:count], minlength=len(sizes))
    is_off = np.abs(drawn - sizes * count / n) > _NOTICEABLE * sizes * min(count, n - count) / n
    return any(
        _log_choose(size, k) + _log_choose(n - size, count - k) - _log_choose(n, count)
        < math.log(_CHANCE / len(sizes))  # the hypergeometric probability of exactly k
        for size, k in zip(sizes[is_off], drawn[is_off], strict=True)
    )


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
