"""Limits on the memory and the work that a small model file, or list of layers, can ask for."""

import math

from ibpbench.backends.execution.footprint import padded_shape
from ibpbench.backends.network.layers import AvgPool, Conv, Layer, MaxPool, Shape
from ibpbench.checks import whole_number
from ibpbench.errors import InputError
from ibpbench.text import brief

MAX_TENSOR = 100_000_000  # values in the input or in any layer, padding included
_SPARE_VALUES, _COPIES = 20_000_000, 8


class Budget:
    """Counts the constants that loading a file computes or copies, and refuses too many.

    The limit grows with the number of values that are `stored` in the file itself.
    """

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
        raise InputError(
            f"a tensor of {brief(list(shape))} is past the limit of {MAX_TENSOR:,} values"
        )


def fitted_within_limits(layer: Layer, given: Shape) -> tuple[Layer, Shape]:
    """`layer.fitted(given)`, unless its padded input, its output or a step of it is too large."""
    layer, produced = layer.fitted(given)
    require_small(padded_shape(layer, given))
    require_small(produced)
    if isinstance(layer, Conv | AvgPool | MaxPool):
        window = layer.window(given[1:])
        whole_number("stride", max(window.stride), maximum=MAX_TENSOR)
        whole_number("dilation", max(window.dilation), maximum=MAX_TENSOR)
    return layer, produced
