"""How much memory an operation takes at its peak, worked out before anything is allocated."""

from typing import NamedTuple

import numpy as np

from ibpbench.backends.optimizers import Optimizer

_TEMPORARIES = 400_000_000  # the blocks in flight, and what compiling them takes


class Footprint(NamedTuple):
    """Bytes in main memory and on the device. On the CPU they add up."""

    host: int
    device: int


def training_footprint(
    parameters: int, data_values: int, dtype: str, optimizer: Optimizer, *, fused: bool = True
) -> Footprint:
    """The footprint of training `parameters` numbers on data of `data_values` numbers.

    The host holds one copy of the weights and moments: the start, a checkpoint or the result.
    A step that is not `fused` also holds the gradient, the direction and the new state.
    """
    itemsize = np.dtype(dtype).itemsize
    state = parameters * itemsize * (1 + optimizer.moment_count)
    in_place = fused and optimizer.is_local
    device = state if in_place else 2 * state + 2 * parameters * itemsize
    return Footprint(state, device + data_values * itemsize + _TEMPORARIES)


def gram_bytes(count: int, dtype: str) -> int:
    """The size of the Gram matrix of `count` examples. Its partial sums take as much again."""
    return count * count * np.dtype(dtype).itemsize
