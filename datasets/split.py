"""What every reader returns, and the limits that every reader keeps."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ibpbench.errors import InputError

MAX_EXAMPLES = 5_000_000
MAX_VALUES = 2**28
MAX_BYTES = 8 * MAX_VALUES


class Split(NamedTuple):
    """One split of a source as it is stored: unscaled, and with all its classes."""

    x: NDArray[Any]  # (n, d), (n, H, W), (n, C, H, W) or (n, H, W, C)
    labels: NDArray[Any]  # (n,)
    notes: tuple[str, ...] = ()  # what the reader decided, for the description


Splits = dict[str, Split]  # under "train", "test" or both


def require_within_limits(what: str, shape: Sequence[int], item_size: int) -> None:
    """Refuse an array that is too large, given only its shape and the bytes in one value."""
    values = math.prod(max(length, 1) for length in shape)  # an empty axis excuses no other
    for size, limit, unit in (
        (values, MAX_VALUES, "values"),
        (values * item_size, MAX_BYTES, "bytes"),
        (shape[0] if shape else 1, MAX_EXAMPLES, "examples"),
    ):
        if size > limit:
            raise InputError(
                f"{what} has {size:,} {unit}, past the limit of {limit:,}: save a part of it"
            )
