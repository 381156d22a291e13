"""What is to be proved of a network's outputs, for a classifier or a VNN-LIB property."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.memory import require_memory

Indices: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True)
class Claim:
    """In case c, y[ahead[c, k]] - y[behind[c, k]] > gaps[k] for every comparison k.

    y is the network's outputs followed by a constant 0. `ahead` and `behind` are
    (cases, comparisons). Where `ties_hold[k]`, the > is ≥.
    """

    ahead: Indices
    behind: Indices
    gaps: tuple[Decimal, ...]
    ties_hold: tuple[bool, ...]

    @classmethod
    def of_classifier(cls, outputs: int) -> Self:
        """Case c: class c beats each other class. One output stands for the logits (f, 0)."""
        classes = max(2, outputs)
        require_memory(
            32 * classes**2, f"comparing {classes:,} classes", "choose a smaller network"
        )
        own, places = np.indices((classes, classes - 1))
        rivals = places + (places >= own)
        return cls(own, rivals, (Decimal(0),) * (classes - 1), (False,) * (classes - 1))

    def differences(self, outputs: NDArray[Any], cases: Indices) -> NDArray[Any]:
        """(n, comparisons): the left sides, from `outputs` (n, outputs)."""
        y, rows = np.hstack([outputs, np.zeros_like(outputs[:, :1])]), np.arange(len(cases))
        return y[rows[:, None], self.ahead[cases]] - y[rows[:, None], self.behind[cases]]
