"""Read a CSV file as people save it, or name the cell that is in the way."""

import math
import re
from array import array
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ibpbench.datasets.csv_labels import label_by_values, read_label, refuse_stray_labels
from ibpbench.datasets.csv_layout import Layout, find_layout
from ibpbench.datasets.csv_rows import Row, TextTable
from ibpbench.datasets.split import Split, Splits, require_within_limits
from ibpbench.errors import InputError

_GROUPED = re.compile(r"\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*")


def read_csv(path: Path, label_column: str | int | None = None) -> Splits:
    """The table's one split: a column of labels, and every other column as values."""
    table = TextTable(path)
    layout = find_layout(list(islice(table, 100)), label_column)
    require_within_limits("the table", (table.count_rows(), layout.width), 8)
    rows = (row for row in table if row.number >= layout.first_row)
    x, labels = _read_cells(rows, layout, table.separator)
    if layout.label is None:
        position = label_by_values(x, layout)
        label, names = layout.numeric[position], x[:, position].copy()
        x = np.delete(x, position, axis=1)
    else:
        refuse_stray_labels(labels, layout, layout.label)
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
            labels[row.number] = read_label(row, layout, layout.label)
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
        cells = {mark: self._layout.quote(row, at) for mark, (row, at) in self._first.items()}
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
                f"{layout.quote(row, column)} is outside the table's {layout.width} columns: "
                "look for a stray separator, or a name missing from the header"
            )


def _refuse_bad_number(row: Row, layout: Layout) -> None:
    for column in layout.numeric:
        text = row.cell(column)
        if not text:
            raise InputError(f"{layout.quote(row, column)} is empty: fill it or remove the row")
        try:
            # Python alone reads 1_2 as twelve.
            value = float(text.replace(",", ".").replace("_", "?"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(
                f"{layout.quote(row, column)} is not a number: write a plain, finite number "
                "or remove its row or column"
            )
