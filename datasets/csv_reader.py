"""Read a CSV file as people save it, or name the cell that is in the way."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.datasets.csv_layout import ASK_FOR_LABELS, MISSING, Layout, find_layout, is_number
from ibpbench.datasets.csv_rows import Row, TextTable
from ibpbench.datasets.labels import class_name
from ibpbench.datasets.split import Split, Splits, require_within_limits
from ibpbench.errors import InputError

_GROUPED = re.compile(r"\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*")
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}


def read_csv(path: Path, label_column: str | int | None = None) -> Splits:
    """The table's one split: a column of labels, and every other column as values."""
    table = TextTable(path)
    layout = find_layout(list(islice(table, 100)), label_column)
    require_within_limits("the table", (table.count_rows(), layout.width), 8)
    rows = (row for row in table if row.number >= layout.first_row)
    x, labels = _read_cells(rows, layout, table.separator)
    if layout.label is None:
        position = _label_by_values(x, layout)
        label, names = layout.numeric[position], x[:, position].copy()
        x = np.delete(x, position, axis=1)
    else:
        _refuse_stray_label(labels, layout, layout.label)
        label, names = layout.label, np.array(list(labels.values()))
    notes = [f"labels from {layout.describe(label)}"]
    notes += [f"{layout.describe(column)} dropped as an index" for column in layout.index]
    if not table.encoding.startswith("utf"):
        notes.append(f"text read as {table.encoding}")
    return {"train": Split(x, names, tuple(notes))}


def _read_cells(
    rows: Iterable[Row], layout: Layout, separator: str
) -> tuple[NDArray[np.float64], dict[int, str]]:
    """The numeric columns, and the class name in each row if the labels' column is known."""
    numeric, marks = layout.numeric, _DecimalMarks(layout, separator)
    if not numeric:
        raise InputError("the table has no column of values beside its index and labels")
    values, labels = array("d"), {}
    for row in rows:
        _refuse_extra_cells(row, layout)
        row.cells.extend([""] * (layout.width - len(row.cells)))
        cells = [row.cells[column] for column in numeric]
        text = "\0".join(cells)
        marks.observe(row, text)
        try:
            parsed = list(map(float, text.replace(",", ".").split("\0") if "," in text else cells))
        except ValueError:
            parsed = [math.nan]
        if "_" in text or not math.isfinite(sum(parsed)):
            _refuse_bad_number(row, layout)
        values.fromlist(parsed)
        if layout.label is not None:
            labels[row.number] = _label(row, layout, layout.label)
    marks.refuse_if_ambiguous()
    return np.frombuffer(values).reshape(-1, len(numeric)), labels


class _DecimalMarks:
    """Checks that reading every point and comma as a decimal mark is the only way to read them."""

    def __init__(self, layout: Layout, separator: str) -> None:
        self._layout = layout
        self._first: dict[str, tuple[Row, int]] = {}
        # The mark that groups thousands where this separator is used, until a cell rules that out.
        self._doubtful: str | None = "." if separator == ";" else ","

    def observe(self, row: Row, numbers: str) -> None:
        """Take note of a row, whose numeric cells are joined in `numbers`."""
        for mark in ".,":
            if mark in numbers and (mark == self._doubtful or mark not in self._first):
                columns = [column for column in self._layout.numeric if mark in row.cells[column]]
                self._first.setdefault(mark, (row, columns[0]))
                if mark == self._doubtful and not all(
                    _GROUPED.fullmatch(row.cells[column]) for column in columns
                ):
                    self._doubtful = None

    def refuse_if_ambiguous(self) -> None:
        """Call once every row has been observed."""
        cells = {mark: _quote(row, self._layout, at) for mark, (row, at) in self._first.items()}
        if len(cells) == 2:
            raise InputError(
                f"{cells[',']} has a comma, but {cells['.']} has a point: "
                "use one decimal mark, and no thousands separators"
            )
        if self._doubtful in cells:
            raise InputError(
                f"{cells[self._doubtful]} may have a decimal mark or a thousands separator: "
                "save the file with commas between cells, decimal points and no separators"
            )


def _refuse_extra_cells(row: Row, layout: Layout) -> None:
    for column in (*layout.blank, *range(layout.width, len(row.cells))):
        if row.cell(column):
            raise InputError(
                f"{_quote(row, layout, column)} is outside the table's {layout.width} columns: "
                "look for a stray separator, or a name missing from the header"
            )


def _refuse_bad_number(row: Row, layout: Layout) -> None:
    for column in layout.numeric:
        text = row.cell(column)
        if not text:
            raise InputError(f"{_quote(row, layout, column)} is empty: fill it or remove the row")
        try:
            # Python alone reads 1_2 as twelve.
            value = float(text.replace(",", ".").replace("_", "?"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(
                f"{_quote(row, layout, column)} is not a number: write a plain, finite number "
                "or remove the row"
            )


def _label(row: Row, layout: Layout, column: int) -> str:
    text = row.cell(column)
    if text.casefold() in MISSING - {"-"}:
        raise InputError(f"{_quote(row, layout, column)} has no label: fill it or remove the row")
    try:
        return class_name(text.replace(",", ".") if is_number(text) else text)
    except InputError as error:
        raise InputError(
            f"{_quote(row, layout, column)}: {error}; if they are elsewhere, {ASK_FOR_LABELS}"
        ) from error


def _refuse_stray_label(labels: dict[int, str], layout: Layout, column: int) -> None:
    """Refuse a word that would make a class of a slip, a row of totals or a numeric header."""
    counts = Counter(labels.values())
    words = [name for name in counts if not is_number(name)]
    lone = [name for name in words if counts[name] == 1]
    for number, name in labels.items():
        if counts[name] > 1 or is_number(name):
            continue
        among_numbers = len(words) == 1 and len(counts) > 2
        header = number == layout.first_row and not layout.names and len(lone) == 1
        if among_numbers or name.casefold() in _SUMMARIES or (header and len(labels) >= 20):
            raise InputError(
                f"row {number}, {layout.describe(column)} ({name!r}) is unlike the other labels: "
                "correct it or remove the row, and name the labels' column 'label' in a header"
            )


def _label_by_values(x: NDArray[np.float64], layout: Layout) -> int:
    """The one position in `x` whose values could be labels. With no header, it is at an end."""
    positions = range(x.shape[1]) if layout.names else sorted({0, x.shape[1] - 1})
    whole = [position for position in positions if _could_be_labels(x[:, position])]
    found = [position for position in whole if not _is_measurement(x[:, position])] or whole
    if len(found) == 1:
        return found[0]
    if not found:
        raise InputError(f"no column is plainly the labels: {ASK_FOR_LABELS}")
    first, last = (layout.describe(layout.numeric[found[end]]) for end in (0, -1))
    raise InputError(
        f"from row {layout.first_row} on, {first} or {last} could hold the labels: {ASK_FOR_LABELS}"
    )


def _could_be_labels(values: NDArray[Any]) -> bool:
    return bool((values == np.rint(values)).all() and values.min() < values.max())


def _is_measurement(values: NDArray[Any]) -> bool:
    """Whether whole numbers are too widely spread, and too seldom repeated, to be classes."""
    return bool(np.ptp(values) >= 100 and len(np.unique(values)) > len(values) / 2)


def _quote(row: Row, layout: Layout, column: int) -> str:
    text = row.cell(column)
    return f"row {row.number}, {layout.describe(column)}" + (f" ({text[:40]!r})" if text else "")
