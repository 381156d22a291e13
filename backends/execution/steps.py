"""A run of consecutive training steps: their batches, and the schedule of each scalar."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.execution.interface import Settings

# The rows (steps, batch), or None for all the examples, and the `Settings` (steps, columns).
Group: TypeAlias = tuple[NDArray[np.int64] | None, NDArray[np.float64]]


@dataclass(frozen=True)
class Steps:
    """Consecutive steps, each on a batch's mean loss.

    The fields named in `Settings` have an entry for each step, or one number for all. `order` lists
    the examples' indices, and is cut into batches of `batch_size`, of which the last may be short.
    Without an `order`, every step takes all the examples.
    """

    eps: NDArray[np.float64]
    lr: NDArray[np.float64]
    kappa: NDArray[np.float64]
    order: NDArray[np.int64] | None = None
    batch_size: int = 0
    progress: NDArray[np.float64] | float = 1.0
    noise_key: NDArray[np.int64] | int = 0

    @classmethod
    def constant(
        cls,
        count: int,
        *,
        eps: float,
        lr: float,
        kappa: float = 0.0,
        order: NDArray[np.int64] | None = None,
        progress: float = 1.0,
    ) -> "Steps":
        """`count` steps with the same settings, which share `order` equally."""
        ones, batch_size = np.ones(count), 0 if order is None else len(order) // count
        return cls(eps * ones, lr * ones, kappa * ones, order, batch_size, progress)

    def groups(self, *, split_ramp: bool = False) -> Iterator[tuple[bool, Group]]:
        """Yield (ramping, group) for each run of consecutive steps with one batch size.

        With `split_ramp`, a group also ends where the ε ramp does, and `ramping` says whether it
        lies within the ramp. Otherwise `ramping` is always false.
        """
        columns = np.broadcast_arrays(*(getattr(self, name) for name in Settings._fields))
        settings = np.stack(columns, axis=1)
        whole = len(settings) if self.order is None else len(self.order) // self.batch_size
        in_ramp = int((Settings(*columns).progress < 1).sum()) if split_ramp else 0
        cuts = sorted({0, in_ramp, whole, len(settings)})
        for start, stop in pairwise(cuts):
            rows = self.order
            if rows is not None:
                rows = rows[start * self.batch_size : stop * self.batch_size].reshape(
                    stop - start, -1
                )
            yield start < in_ramp, (rows, settings[start:stop])
