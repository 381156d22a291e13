"""Read a table's labels, and refuse those that would make a class by accident."""

import unicodedata
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.datasets.csv_layout import ASK_FOR_LABELS, MISSING, Layout, is_number
from ibpbench.datasets.csv_rows import Row
from ibpbench.datasets.labels import class_name
from ibpbench.errors import InputError

_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}


def read_label(row: Row, layout: Layout, column: int) -> str:
    """The name of the class in a cell."""
    text = row.cell(column)
    if text.casefold() in MISSING - {"-"}:
        raise InputError(f"{layout.quote(row, column)} has no label: fill it or remove the row")
    try:
        return class_name(text.replace(",", ".") if is_number(text) else text)
    except InputError as error:
        raise InputError(
            f"{layout.quote(row, column)}: {error}; if they are elsewhere, {ASK_FOR_LABELS}"
        ) from error


def refuse_stray_labels(labels: dict[int, str], layout: Layout, column: int) -> None:
    """Refuse a word that would make a class of a slip, a row of totals or a numeric header."""
    counts = Counter(labels.values())
    words = [name for name in counts if not is_number(name)]
    _refuse_respellings(words, labels, layout.describe(column))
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


def _refuse_respellings(words: list[str], labels: dict[int, str], column: str) -> None:
    spellings: dict[str, str] = {}
    for word in words:
        plain = " ".join(unicodedata.normalize("NFKC", word).casefold().strip(".").split())
        # Single letters are exempt: a and A are different classes of handwriting.
        if len(plain) > 1 and (other := spellings.setdefault(plain, word)) != word:
            number = next(number for number, name in labels.items() if name == word)
            raise InputError(
                f"row {number}, {column} ({word!r}) may or may not be the class {other!r}: "
                "spell them alike, or clearly apart"
            )


def label_by_values(x: NDArray[np.float64], layout: Layout) -> int:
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
