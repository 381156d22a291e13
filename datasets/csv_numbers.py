"""Turn a table's numeric cells into numbers, or name the cell that is not one."""

import csv
import io
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.datasets.csv_layout import Layout
from ibpbench.datasets.csv_rows import Row
from ibpbench.errors import InputError

_GROUPED = re.compile(r"\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*")


class NumberReader:
    """Reads rows in batches, taking every point and comma as a decimal mark.

    `refuse_if_ambiguous` then checks that this was the only way to read them.
    """

    def __init__(self, layout: Layout, separator: str) -> None:
        self._layout = layout
        self._is_numeric = np.isin(range(layout.width), layout.numeric).tolist()
        self._first: dict[str, tuple[Row, int]] = {}
        # The mark that groups thousands where this separator is used, until a cell rules that out.
        self._doubtful: str | None = "." if separator == ";" else ","

    def read(self, rows: Sequence[Row]) -> NDArray[np.float64]:
        """The numeric columns of rows that have the table's full width."""
        numeric = self._layout.numeric
        texts = ["\n".join(compress(row.cells, self._is_numeric)) for row in rows]
        for row, text in zip(rows, texts, strict=True):
            self._note_marks(row, text)
        with suppress(ValueError):
            values = _parse_lines("\n".join(texts).replace(",", "."))
            if values.dtype.kind in "if" and np.isfinite(values).all():
                return values.astype(np.float64).reshape(len(rows), len(numeric))
        # Far slower, but it can say which cell is wrong.
        return np.array([[self._number(row, column) for column in numeric] for row in rows])

    def refuse_if_ambiguous(self) -> None:
        """Call once every row has been read."""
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

    def _note_marks(self, row: Row, numbers: str) -> None:
        for mark in ".,":
            if mark in numbers and (mark == self._doubtful or mark not in self._first):
                columns = [column for column in self._layout.numeric if mark in row.cells[column]]
                self._first.setdefault(mark, (row, columns[0]))
                if mark == self._doubtful and not all(
                    _GROUPED.fullmatch(row.cells[column]) for column in columns
                ):
                    self._doubtful = None

    def _number(self, row: Row, column: int) -> float:
        text = row.cell(column)
        with suppress(ValueError):
            # Python alone reads 1_2 as twelve.
            if math.isfinite(value := float(text.replace(",", ".").replace("_", "?"))):
                return value
        cell = self._layout.quote(row, column)
        if not text:
            raise InputError(f"{cell} is empty: fill it or remove the row")
        raise InputError(
            f"{cell} is not a number: write a plain, finite number or remove its row or column"
        )


def _parse_lines(text: str) -> NDArray[Any]:
    """One value for each line, of a numeric type only if they all are numbers."""
    import pandas as pd

    # Before 3.1, pandas' default parser could be out in the last digit.
    older = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
    frame = pd.read_csv(
        io.StringIO(text + "\n"),
        header=None,
        quoting=csv.QUOTE_NONE,
        skip_blank_lines=False,
        na_filter=False,
        low_memory=False,
        **({"float_precision": "round_trip"} if older else {}),
    )
    return frame.to_numpy()
