"""Read a CSV file as people save it, or name the cell that is in the way."""

from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ibpbench.datasets.csv_labels import label_by_values, read_label, refuse_stray_labels
from ibpbench.datasets.csv_layout import Layout, find_layout
from ibpbench.datasets.csv_numbers import NumberReader
from ibpbench.datasets.csv_rows import Row, TextTable
from ibpbench.datasets.split import Split, Splits, require_within_limits
from ibpbench.errors import InputError

_BATCH_CELLS = 2**17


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
    rows: Iterator[Row], layout: Layout, separator: str
) -> tuple[NDArray[np.float64], dict[int, str]]:
    """The numeric columns, and the class name in each row if the labels' column is known."""
    if not layout.numeric:
        raise InputError("the table has no column of values beside its index and labels")
    numbers, values = NumberReader(layout, separator), array("d")
    labels: dict[int, str] = {}
    while batch := list(islice(rows, 1 + _BATCH_CELLS // layout.width)):
        for row in batch:
            _refuse_extra_cells(row, layout)
            row.cells.extend([""] * (layout.width - len(row.cells)))
        values.frombytes(numbers.read(batch).tobytes())
        if layout.label is not None:
            labels.update((row.number, read_label(row, layout, layout.label)) for row in batch)
    numbers.refuse_if_ambiguous()
    return np.frombuffer(values).reshape(-1, len(layout.numeric)), labels


def _refuse_extra_cells(row: Row, layout: Layout) -> None:
    for column in (*layout.blank, *range(layout.width, len(row.cells))):
        if row.cell(column):
            raise InputError(
                f"{layout.quote(row, column)} is outside the table's {layout.width} columns: "
                "look for a stray separator, or a name missing from the header"
            )
