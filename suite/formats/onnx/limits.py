"""Limits on the memory and the work that a small file can ask for."""

import math

from ibpbench.backends.layers import Shape
from ibpbench.errors import InputError

MAX_TENSOR = 100_000_000  # values in the input or in any layer, padding included
MAX_NESTING = 50  # residual blocks within one another
_SPARE_VALUES, _COPIES = 20_000_000, 8


class Budget:
    """How many values may be computed or held in layers in all, for a file that stores `stored`."""

    def __init__(self, stored: int) -> None:
        self._limit, self._spent = _SPARE_VALUES + _COPIES * stored, 0

    def spend(self, values: int) -> None:
        """Count `values` more, and refuse them if they are too many."""
        self._spent += values
        if self._spent > self._limit:
            raise InputError(f"the constants grow past this file's limit of {self._limit:,} values")


def require_small(shape: Shape) -> None:
    """Refuse a tensor of the network's values that is past the limit."""
    if math.prod(shape) > MAX_TENSOR:
        raise InputError(f"a tensor of {list(shape)} is past the limit of {MAX_TENSOR:,} values")
