"""What every reader returns."""

from typing import Any, NamedTuple

from numpy.typing import NDArray


class Split(NamedTuple):
    """One split of a source as it is stored: unscaled, and with all its classes."""

    x: NDArray[Any]  # (n, d), (n, H, W) or (n, C, H, W)
    labels: NDArray[Any]  # (n,)
    notes: tuple[str, ...] = ()  # what the reader decided, for the description


Splits = dict[str, Split]  # under "train", "test" or both
