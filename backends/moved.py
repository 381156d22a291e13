"""Finding the neurons of the two-layer network that a batch moves: those with an open gate."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Moved: TypeAlias = NDArray[np.intp]  # ascending indices into the neurons of consecutive tiles

SKIPPING_WIDTH = 256  # from which the search is repaid
SEARCHED_NEURONS = 2048  # at a time: enough to share the overhead, and they stay in the cache

_MOST_MOVED = 0.4  # the share of the neurons up to which picking them out pays
_MOST_OPEN = 0.15  # the share of the gates above which they are not worth counting


def moved_neurons(gates: Sequence[NDArray[np.bool_]]) -> Moved | None:
    """From the `gates` of some tiles, with the examples on axis 1; or None if too many move."""
    if np.count_nonzero(gates[0]) > _MOST_OPEN * gates[0].size:
        return None
    is_moved = np.concatenate([tile_gates.any(axis=1) for tile_gates in gates])
    moved = np.flatnonzero(is_moved)
    return moved if len(moved) <= _MOST_MOVED * is_moved.size else None


def by_tile(moved: Moved, count: int, size: int) -> list[slice]:
    """The part of `moved` that lies in each of `count` tiles of `size` neurons."""
    ends = np.searchsorted(moved, size * np.arange(count + 1)).tolist()
    return list(map(slice, ends, ends[1:]))
