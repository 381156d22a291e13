"""How much memory an operation takes at its peak, worked out before anything is allocated."""

from typing import NamedTuple

import numpy as np

from ibpbench.backends.optimizers import Optimizer
from ibpbench.backends.seam import Tiling

_TEMPORARIES = 400_000_000  # the blocks in flight, and what compiling them takes
# An epoch has a graph for its whole batches and one for a short batch, and each keeps the memory of
# a step. What runs outside them, such as a trial of the plain path, takes as much again.
_STEPS_HELD_ON_A_GPU = 3


class Footprint(NamedTuple):
    """Bytes in main memory and on the device. On the CPU they add up."""

    host: int
    device: int


class StepShape(NamedTuple):
    """What a step's memory depends on, beside its optimiser."""

    batch_size: int
    mixed: bool = False  # whether the clean loss has a share


def training_footprint(
    parameters: int,
    data_values: int,
    dtype: str,
    optimizer: Optimizer,
    step: StepShape,
    *,
    tuned: bool,
    gpu: bool,
) -> Footprint:
    """The footprint of training `parameters` numbers on data of `data_values` numbers.

    The host holds one copy of the weights and moments: the start, a checkpoint or the result. The
    `tuned` two-layer kernels take a plain step in place, and store a gradient only to add up
    blocks of examples. Any other step holds the gradient, the direction and the new state.
    The trial of a `gpu`'s fast path keeps two more copies on the host.
    """
    itemsize = np.dtype(dtype).itemsize
    weights = parameters * itemsize
    state = weights * (1 + optimizer.moment_count)
    if tuned and optimizer.is_local and not step.mixed:
        spare = weights if step.batch_size > Tiling.examples else 0
    else:
        spare = state + 2 * weights
    resident, working = state + data_values * itemsize, spare + _TEMPORARIES
    if gpu:
        return Footprint(3 * state, resident + _STEPS_HELD_ON_A_GPU * working)
    return Footprint(state, resident + working)


def gram_bytes(count: int, dtype: str) -> int:
    """The size of the Gram matrix of `count` examples."""
    return count * count * np.dtype(dtype).itemsize
