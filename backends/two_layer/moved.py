"""Finding the neurons of the two-layer network that a batch moves: those that it activates."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Moved: TypeAlias = NDArray[np.intp]  # ascending indices into the neurons of consecutive tiles

SKIPPING_WIDTH = 256  # the least width at which the search saves more time than it takes
SEARCHED_NEURONS = 2048  # in one search: enough to share the overhead, yet they fit the cache

_MOST_MOVED = 0.4  # above this fraction of moved neurons, it is faster to update them all
_MOST_OPEN = 0.15  # above this fraction of open gates in the first tile, no search is made


def moved_neurons(gates: Sequence[NDArray[np.bool_]]) -> Moved | None:
    """The indices of the neurons that are active on some example, or None if too many are.

    `gates` has an array for each of some consecutive tiles, with the examples on axis 1.
    """
    if np.count_nonzero(gates[0]) > _MOST_OPEN * gates[0].size:
        return None
    is_moved = np.concatenate([tile_gates.any(axis=1) for tile_gates in gates])
    moved = np.flatnonzero(is_moved)
    return moved if len(moved) <= _MOST_MOVED * is_moved.size else None


def by_tile(moved: Moved, count: int, size: int) -> list[slice]:
    """The part of `moved` that lies in each of `count` tiles of `size` neurons."""
    ends = np.searchsorted(moved, size * np.arange(count + 1)).tolist()
    return list(map(slice, ends, ends[1:]))
