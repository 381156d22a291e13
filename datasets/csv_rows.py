"""The rows of a text table, as cells of text."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from ibpbench.datasets.split import MAX_BYTES
from ibpbench.errors import InputError

MAX_LINE = 2**22
# A separator comes before those that its cells may hold, such as a decimal comma.
_SEPARATORS = ["\t", ";", "|", ",", " "]
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # nearly any bytes are valid cp1252, so it comes last
_NOT_TEXT = "the file is not text in a known encoding: save it as CSV in UTF-8"


class Row(NamedTuple):
    """A row that is not empty, without its trailing empty cells."""

    number: int  # the line on which it starts, from 1
    cells: list[str]

    def cell(self, column: int) -> str:
        """The text in a column, counted from 0."""
        return self.cells[column].strip() if column < len(self.cells) else ""


class TextTable:
    """A file's rows, read afresh on each iteration so that the text is never all in memory."""

    def __init__(self, path: Path) -> None:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise InputError(f"the file has {size:,} bytes, past the limit of {MAX_BYTES:,}")
        self._path = path
        self.encoding = _encoding(path)
        self.separator = _separator(list(islice(filter(str.strip, self._lines()), 100)))

    def count_rows(self) -> int:
        """How many lines hold anything, found without parsing them."""
        return sum(1 for line in self._lines() if line.strip(f'{self.separator}" \r\n'))

    def __iter__(self) -> Iterator[Row]:
        reader = csv.reader(
            self._lines(), delimiter=self.separator, skipinitialspace=True, strict=True
        )
        number = 1
        try:
            for cells in reader:
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    yield Row(number, cells)
                number = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"row {number}: {error}: check its quotation marks") from error

    def _lines(self) -> Iterator[str]:
        with self._path.open(encoding=self.encoding) as file:
            try:
                while line := file.readline(MAX_LINE + 1):
                    if len(line) > MAX_LINE:
                        raise InputError(f"a row is past the limit of {MAX_LINE:,} characters")
                    if "\0" in line:
                        raise InputError(_NOT_TEXT)
                    yield line
            except UnicodeError as error:
                raise InputError(_NOT_TEXT) from error


def _encoding(path: Path) -> str:
    from charset_normalizer import from_bytes

    with path.open("rb") as file:
        start = file.read(2**20).rstrip(bytes(range(128, 256)))  # end on a whole character
    # A table looks little like prose, so nothing is ruled out for looking odd.
    matches = from_bytes(start, cp_isolation=_ENCODINGS, threshold=10)
    if not matches:
        raise InputError(_NOT_TEXT)
    encoding = min((match.encoding for match in matches), key=_ENCODINGS.index)
    return "utf_8_sig" if encoding == "utf_8" else encoding


def _separator(lines: list[str]) -> str:
    """What separates most of the last few lines, which are the least likely to be titles."""
    sniffer = csv.Sniffer()
    sniffer.preferred = _SEPARATORS
    votes = []
    for line in reversed(lines[-9:]):
        unquoted = re.sub(r'"[^"]*"', "x", line.strip()[:10_000]).replace("'", "")
        with suppress(csv.Error):
            votes.append(sniffer.sniff(unquoted, "".join(_SEPARATORS)).delimiter)
    if not votes or votes[0] == " ":
        return mode(votes or [","])
    # Titles have spaces too, and in a short file they could outvote the table.
    return mode(vote for vote in votes if vote != " ")
