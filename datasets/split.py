"""What the readers share: the splits that they return, their limits, and gzipped files and text."""

import gzip
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ibpbench.errors import InputError

MAX_EXAMPLES = 5_000_000
MAX_VALUES = 2**28
MAX_BYTES = 8 * MAX_VALUES
MAX_LINE = 2**22


class Split(NamedTuple):
    """One split of a source as it is stored: unscaled, and with all its classes."""

    x: NDArray[Any]  # (n, d), (n, H, W), (n, C, H, W) or (n, H, W, C)
    labels: NDArray[Any]  # (n,), or one-hot (n, classes)
    notes: tuple[str, ...] = ()  # what the reader decided, for the description


Splits = dict[str, Split]  # under "train", "test" or both


@contextmanager
def open_unpacked(path: Path) -> Iterator[BufferedReader | gzip.GzipFile]:
    """The bytes of a file, which are unpacked as they are read if the file is gzipped."""
    with path.open("rb") as stored:
        try:
            # Browsers unpack a download and keep its name, so the suffix says nothing.
            yield gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == b"\x1f\x8b" else stored
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path.name} is truncated or damaged: get a new copy") from error


@contextmanager
def open_text(path: Path) -> Iterator[TextIOWrapper]:
    """A file in UTF-8, plain or gzipped."""
    try:
        with open_unpacked(path) as file, TextIOWrapper(file, "utf-8-sig") as text:
            yield text
    except UnicodeError as error:
        raise InputError("the file is not text in UTF-8: save it as 'CSV UTF-8'") from error


def text_lines(path: Path) -> Iterator[str]:
    """The lines of a text file, which is refused as soon as it passes a limit."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"the file has {size:,} bytes, past the limit of {MAX_BYTES:,}")
    size = 0
    with open_text(path) as text:
        for count, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), "")):
            if len(line) > MAX_LINE:
                raise InputError(f"a row is past the limit of {MAX_LINE:,} characters")
            if (size := size + len(line)) > MAX_BYTES or count > MAX_EXAMPLES:
                limits = f"{MAX_BYTES:,} characters or {MAX_EXAMPLES:,} rows"
                raise InputError(f"the text is past the limit of {limits}")
            if "\0" in line:  # valid UTF-8, but pandas would end the cell there
                raise UnicodeError
            yield line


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
