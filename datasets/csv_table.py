"""Parse a text table with pandas, once its first rows have shown its separator and header."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.datasets.split import open_text, require_within_limits, text_lines
from ibpbench.errors import InputError

MAX_COLUMNS = 2**19
MISSING = {"", "-", "--", "–", "—", "?", ".", "NA", "na", "N/A", "n/a", "<NA>", "NULL", "null"}
MISSING |= {"NaN", "nan", "#N/A", "#VALUE!", "#DIV/0!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
_TRUTH = {"true": 1.0, "false": 0.0}
_SEPARATORS = "\t;|, "  # in a tie the earlier wins, since a cell may hold a decimal comma
_is_number = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE).fullmatch

Rows = dict[int, list[str]]  # the cells of each row that has any, by its number from 1


class Table:
    """A file's cells, in the DataFrame `frame`, whose rows and columns count from 1 as it does.

    `names` has each column with a name or any cell. A row with one of `label_names` is a header.
    """

    def __init__(self, path: Path, header_row: int | str | None, label_names: set[str]) -> None:
        # The last of the first lines are the least likely to be titles.
        lines = [line[:10_000] for line in islice(filter(str.strip, text_lines(path)), 100)][-9:]
        separator = max(_SEPARATORS, key=lambda separator: _fit(separator, lines))
        if not (head := dict(islice(text_rows(text_lines(path), separator), 100))):
            raise InputError("the file is empty")
        header = 0 if header_row == "none" else int(header_row or _find_header(head, label_names))
        if header and header not in head:
            raise InputError(f"row {header} is not among the first rows: check --header-row")
        start = next((row for row in head if row > header and _has_values(head[row])), 0)
        if not start:
            raise InputError("the table has no rows of numbers")
        body = {row: head[row] for row in head if row > (header or start - 1)}
        names = head[header] if header else [""] * mode(map(len, body.values()))
        self._mark = _decimal_mark(body, separator)
        self.frame = _parse(path, separator, self._mark, body, len(names))
        self.names = {c: n for c, n in enumerate(names, 1) if n or self.frame[c].count()}
        for column in self.frame.columns[len(names) :]:
            advice = "look for a stray separator, or a name missing from the header"
            self.refuse(column, self.frame[column].notna(), f"is outside the table: {advice}")
        self.text_columns = {c for c, type_ in self.frame.dtypes.items() if type_.kind not in "iuf"}

    def numbers(self, column: int) -> NDArray[np.float64]:
        """(n,): a column's numbers, with NaN for other cells. One of True and False is 1 and 0."""
        if column not in self.text_columns:
            return np.asarray(self.frame[column].to_numpy(), np.float64)
        text = self.frame[column].astype("string").fillna("").str.strip().str.lower()
        other_mark = ".,".replace(self._mark, "")
        numbers = [cell for cell in set(text) if _is_number(cell) and other_mark not in cell]
        values = {cell: float(cell.replace(",", ".")) for cell in numbers}
        return np.asarray(text.map(values or _TRUTH), np.float64)

    def title(self, column: int) -> str:
        """Such as "column 3 'grade'"."""
        return f"column {column}" + (f" {name[:40]!r}" if (name := self.names.get(column)) else "")

    def refuse(self, column: int, faulty: Any, fault: str) -> None:
        """Name the first of the column's cells that the mask `faulty` picks, if it picks any."""
        if faulty.any():
            row, cell = next(self.frame[column][faulty].astype("string").fillna("").items())
            text = f" ({cell[:40]!r})" if cell else ""
            raise InputError(f"row {row}, {self.title(column)}{text} {fault}")


def text_rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """The number and stripped cells of each row that has any, without the empty ones at its end."""
    row, lines = 0, (line.removeprefix("# ") for line in lines)  # as numpy.savetxt marks a header
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row, cells in enumerate(reader, 1):
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield row, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"row {row + 1}: {error}: check its quotation marks") from error


def _fit(separator: str, lines: list[str]) -> tuple[int, int]:
    """How many numbers `separator` finds in `lines`, and how many of the lines it splits."""
    rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]
    split = [row for row in rows if len(row) > 1]
    return sum(bool(_is_number(cell.strip())) for row in split for cell in row), len(split)


def _has_values(cells: list[str]) -> bool:
    return any(_is_number(c) or c in MISSING or c.lower() in _TRUTH for c in cells if c)


def _find_header(head: Rows, label_names: set[str]) -> int:
    """The last row of names before the first whole row of values, or 0 if there is none."""
    width, header = mode(map(len, list(head.values())[:-10:-1])), 0
    for row, cells in head.items():
        if not _has_values(cells):
            header = row if len(cells) >= max(2, width - 1) else header
        elif len(cells) >= width:
            return row if _names_columns(cells, head, label_names) else header
    return header


def _names_columns(cells: list[str], head: Rows, label_names: set[str]) -> bool:
    """Whether a row with numbers names the labels, or counts 0, 1, 2, ... as pandas does."""
    numbers = list(filter(_is_number, cells))
    words = set(cells) - {"", *numbers}
    if sum(not words.isdisjoint(others) for others in head.values()) > 1:
        return False  # a word that comes again is a label
    counts = len(numbers) > 2 and len(cells) > 3 and numbers == list(map(str, range(len(numbers))))
    return counts or any(word.casefold() in label_names for word in words)


def _decimal_mark(body: Rows, separator: str) -> str:
    """The mark in the first number where it cannot be a thousands separator."""
    usual, grouping = (",", "[.]") if separator == ";" else (".", ",")
    doubt = ""
    for row, cells in body.items():
        for cell in filter(_is_number, (cell for cell in cells if "." in cell or "," in cell)):
            if not re.fullmatch(rf"[+-]?[1-9]\d?\d?{grouping}\d\d\d", cell):
                return "." if "." in cell else ","
            doubt = doubt or f"row {row}: {cell!r} may have a decimal mark or a thousands separator"
    if doubt:
        raise InputError(f"{doubt}: save it with commas between cells, and only decimal points")
    return usual


def _parse(path: Path, separator: str, mark: str, body: Rows, width: int) -> Any:
    """The rows that have any cell, from the first of `body` on, in at least `width` columns."""
    import pandas as pd

    # pandas would cut a row that is too long, unnoticed, if it began one of its chunks.
    start = min(body)
    lines = islice(text_lines(path), start - 1, None)
    widths = [1 + (len(s.split()) if separator == " " else s.count(separator)) for s in lines]
    if (width := max(width, *widths)) > MAX_COLUMNS:
        raise InputError(f"the table has {width:,} columns, past the limit of {MAX_COLUMNS:,}")
    require_within_limits("the table", (len(widths), width), 8)
    spelt = {c: object for c, cell in enumerate(body[start], 1) if cell.lower() in _TRUTH}
    has_signs = any("+" in cells for cells in body.values())
    # Before 3.1, pandas' default parser could be out in the last digit.
    older = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
    try:
        with open_text(path) as text, warnings.catch_warnings(action="ignore"):
            frame = pd.read_csv(
                text,
                sep=separator,
                decimal=mark,
                skiprows=start - 1,
                names=range(1, width + 1),
                dtype=spelt or None,  # any dict slows a wide table down
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=MISSING - {"-"} if has_signs else MISSING,
                low_memory=width < 2**13,  # in a wider table its chunks would have only a few rows
                **({"float_precision": "round_trip"} if older else {}),
            )
    except pd.errors.ParserError as error:
        raise InputError(f"check the quotation marks: {str(error).strip()}") from error
    if len(frame) != len(widths):  # a stray quotation mark may have swallowed rows
        all(text_rows(text_lines(path), separator))
    frame.index += start
    return frame.dropna(how="all") if frame[1].isna().any() else frame
