"""Find a table's header and the use of each column, from its first rows.

A row or column is passed over only when it cannot be data. A doubtful one counts as data, so that
reading it fails with a message that names the cell.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import mode

from ibpbench.datasets.csv_rows import Row
from ibpbench.datasets.labels import listed
from ibpbench.errors import InputError

LABEL_NAMES = {"label", "labels", "class", "target", "digit", "category"}
MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "-"}
ASK_FOR_LABELS = "give --label-column its name, its number from 1, 'first' or 'last'"
_UNNAMED = re.compile(r"|unnamed: [\d.]+")
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """Where things are in a table. Columns count from 0."""

    first_row: int  # the number of the first row of data
    names: list[str]  # one for each column, or none where there is no header
    width: int
    blank: list[int]  # columns with no name and nothing in them
    index: list[int]  # columns that only number or name the rows
    label: int | None  # None where only the values can tell

    @cached_property
    def numeric(self) -> list[int]:
        """The columns to read as numbers."""
        others = {*self.blank, *self.index, self.label}
        return [column for column in range(self.width) if column not in others]

    def describe(self, column: int) -> str:
        """A column as messages name it."""
        name = self.names[column] if column < len(self.names) else ""
        return f"column {column + 1}" + (f" {name[:40]!r}" if name else "")

    def quote(self, row: Row, column: int) -> str:
        """A cell as messages name it."""
        text = row.cell(column)
        return f"row {row.number}, {self.describe(column)}" + (f" ({text[:40]!r})" if text else "")


def find_layout(rows: Sequence[Row], label_column: str | int | None) -> Layout:
    """The layout of a table that begins with `rows`."""
    if not rows:
        raise InputError("the file is empty")
    chosen = {label_column.casefold()} if isinstance(label_column, str) else set()
    header, body = _split_off_header(rows, LABEL_NAMES | chosen | {"y"})
    names = _names(header, body) if header else []
    width = len(names) or mode(len(row.cells) for row in body)
    unnamed = [column for column in range(width) if not (names and names[column])]
    blank = [column for column in unnamed if not any(row.cell(column) for row in body)]
    used = sorted(set(range(width)) - set(blank))
    if len(used) < 2:
        raise InputError("the table has one column, but needs one of labels and one of values")
    index = _index_columns(names, body, used)
    if label_column is None:
        label = _evident_label(names, body, [column for column in used if column not in index])
    else:
        label = _chosen_label(label_column, names, used)
    index = [column for column in index if column != label]
    return Layout(body[0].number, names, width, blank, index, label)


def is_number(text: str) -> bool:
    """Whether `text` is written like a number, with either decimal mark."""
    return _NUMBER.fullmatch(text.strip()) is not None


def _split_off_header(
    rows: Sequence[Row], label_names: set[str]
) -> tuple[Row | None, Sequence[Row]]:
    """The header, if there is one, and the rows of data. Titles above them are dropped."""
    last = rows[-9:][::-1]
    width = mode(len(row.cells) for row in last)
    usual = mode(len(_numbers(row)) for row in last)
    nearly_full = max(2, width - 1)
    start = len(rows)
    for position, row in enumerate(rows):
        numbers, below = len(_numbers(row)), rows[position + 1 :]
        if len(row.cells) >= nearly_full and below and _is_plainly_header(row, below, label_names):
            return row, below
        if numbers > usual / 2 or (numbers and len(row.cells) >= width) or _is_gap(row, below):
            start = position
            break
    if start == len(rows):
        raise InputError("the table has no rows of numbers")
    if start and not _numbers(header := rows[start - 1]) and len(header.cells) >= nearly_full:
        return header, rows[start:]
    # With no header to end the titles, a number may be what is left of a row of data.
    return None, rows[next((i for i in range(start) if _numbers(rows[i])), start) :]


def _is_plainly_header(row: Row, below: Sequence[Row], label_names: set[str]) -> bool:
    """Whether `row` names the labels or numbers the columns, as pandas does by default."""
    cells = enumerate(cell.strip() for cell in row.cells)
    words = {column: cell for column, cell in cells if cell and not is_number(cell)}
    if any(other.cell(column) == word for column, word in words.items() for other in below):
        return False  # a word that comes again is a label
    named = [column for column, word in words.items() if word.casefold() in label_names]
    numbers = _numbers(row)
    if len(numbers) < 2 or not _counts(numbers):
        # Beside numbers and above words, "target" is as likely to be a rare class.
        return any(
            not numbers or words[column].casefold() == "label" or not _holds_words(column, below)
            for column in named
        )
    above_index = not row.cell(0) and below[0].cell(0)
    if named or above_index or (numbers[0] == "0" and len(numbers) > 3):
        return True
    raise InputError(
        f"row {row.number} counts {numbers[0]}, {numbers[1]}, ... from column 1, so it may be "
        "a header or data: begin the table with a header that names the columns in words"
    )


def _is_gap(row: Row, below: Sequence[Row]) -> bool:
    """Whether `row` is an example whose values are all missing."""
    known = [column for column in range(len(row.cells)) if row.cell(column).lower() not in MISSING]
    if len(known) != 1:
        return not known and len(row.cells) > 1
    label = row.cell(known[0])
    return any(len(other.cells) > 1 and other.cell(known[0]) == label for other in below)


def _names(header: Row, body: Sequence[Row]) -> list[str]:
    width = mode(len(row.cells) for row in body)
    names = [cell.strip() for cell in header.cells]
    if names[0].startswith("#"):  # as numpy.savetxt writes it
        names[0] = names[0].lstrip("# ")
        return names[1:] if not names[0] and len(names) > width else names
    return ["", *names] if _lacks_index_name(header, body) else names


def _lacks_index_name(header: Row, body: Sequence[Row]) -> bool:
    """Whether the header is one cell short because it skips the rows' names, as R's does."""
    if len(header.cells) != mode(len(row.cells) for row in body) - 1:
        return False
    first = [row.cell(0) for row in body]
    return _counts(first) or (len(set(first)) == len(first) and not any(map(is_number, first)))


def _index_columns(names: list[str], body: Sequence[Row], used: list[int]) -> list[int]:
    """The columns that number or name the rows, which would give the labels away if sorted."""
    index: list[int] = []
    for position, column in enumerate(used):
        name = names[column].casefold() if names else None
        leading = position == len(index)
        if name in ("id", "index") or (leading and name is not None and _UNNAMED.fullmatch(name)):
            cells = (_without_point(row.cell(column)) for row in body)
            # Fractions and negative numbers are values, whatever their name.
            if all(cell.isdecimal() or not is_number(cell) for cell in cells):
                index.append(column)
        elif position == 0 and len(used) > 2 and _tells_rows_apart(column, body):
            index.append(column)
    return index


def _tells_rows_apart(column: int, body: Sequence[Row]) -> bool:
    """Whether a column counts the rows or, as file names do, has another word in each."""
    cells = [_without_point(row.cell(column)) for row in body]
    words = len(cells) >= 20 and len(set(cells)) == len(cells) and not any(map(is_number, cells))
    return words or (len(cells) >= 5 and _counts(cells))


def _evident_label(names: list[str], body: Sequence[Row], columns: list[int]) -> int | None:
    """The column named like labels, else the column of words, else the column named y."""
    folded = [name.casefold() for name in names]
    named = [column for column, name in enumerate(folded) if name in LABEL_NAMES]
    worded = [column for column in columns if _holds_words(column, body)]
    # Beside an x, a y is as likely to be a coordinate.
    y = [column for column, name in enumerate(folded) if name == "y" and "x" not in folded]
    found = named or worded or y
    # A y of whole numbers may be the true labels, which must not be taken for values.
    found = sorted({*found, *(column for column in y if _holds_whole_numbers(column, body))})
    if len(found) > 1:
        raise InputError(
            f"row {body[0].number}: column {found[0] + 1} or column {found[1] + 1} could hold "
            f"the labels, and all others must hold numbers: {ASK_FOR_LABELS}"
        )
    return found[0] if found else None


def _holds_words(column: int, body: Sequence[Row]) -> bool:
    cells = (row.cell(column) for row in body)
    words = sum(cell.casefold() not in MISSING and not is_number(cell) for cell in cells)
    return words > len(body) / 2


def _holds_whole_numbers(column: int, body: Sequence[Row]) -> bool:
    return all(_without_point(row.cell(column)).lstrip("+-").isdecimal() for row in body)


def _without_point(cell: str) -> str:
    """A whole number such as 7.0 or 7e+00 as "7", and any other cell as it is."""
    with suppress(ValueError):
        if (number := float(cell.replace(",", "."))).is_integer():
            return str(int(number))
    return cell


def _chosen_label(choice: str | int, names: list[str], used: list[int]) -> int:
    text = str(choice).strip()
    found = set()
    if isinstance(choice, str):
        found = {column for column, name in enumerate(names) if name == text} or {
            column for column, name in enumerate(names) if name.casefold() == text.casefold()
        }
    if text.isdecimal() and int(text) - 1 in used:
        found.add(int(text) - 1)
    if not found and text in ("first", "last", "-1"):
        return used[0] if text == "first" else used[-1]
    if len(found) > 1:
        first, second, *_ = sorted(column + 1 for column in found)
        raise InputError(f"{text!r} could mean column {first} or column {second}: {ASK_FOR_LABELS}")
    if not found:
        header = f"the header {listed(names)}" if names else "no header"
        raise InputError(
            f"there is no column {text!r} among {len(used)} with {header}: {ASK_FOR_LABELS}"
        )
    return found.pop()


def _numbers(row: Row) -> list[str]:
    return [cell.strip() for cell in row.cells if is_number(cell)]


def _counts(cells: list[str]) -> bool:
    """Whether the cells read 0, 1, 2, ... or 1, 2, 3, ..."""
    return any(cells == [str(start + i) for i in range(len(cells))] for start in (0, 1))
