"""Tell a table's labels from its values and its index. Doubt is refused, naming the flag."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ibpbench.datasets.csv_table import MISSING, Table
from ibpbench.datasets.labels import label_names, listed
from ibpbench.datasets.split import Split, Splits
from ibpbench.errors import InputError
from ibpbench.text import some

_LABEL_NAMES = {"label", "labels", "target"}
_HOW = "its name, its number from 1, 'first' or 'last'"


def read_csv(
    path: Path,
    label_column: str | int | None = None,
    header_row: int | str | None = None,
    drop_columns: Sequence[str | int] = (),
    keep_columns: Sequence[str | int] = (),
) -> Splits:
    """The table's one split. `load_dataset` describes the arguments."""
    table = Table(path, header_row, {*_LABEL_NAMES, str(label_column or "label").casefold()})
    dropped = [_chosen(choice, table.names, "--drop-columns") for choice in drop_columns]
    names = {column: name for column, name in table.names.items() if column not in dropped}
    kept = [_chosen(choice, names, "--keep-columns") for choice in keep_columns]
    label = None if label_column is None else _chosen(label_column, names, "--label-column")
    first = min(table.names, default=0)
    index = [c for c in names if c not in (*kept, label) and _is_index(table, c, c == first)]
    if len(columns := [column for column in names if column not in index]) < 2:
        raise InputError("the table needs a column of labels and one of values, beside any index")
    columns.remove(label := label or _find_labels(table, [c for c in columns if c not in kept]))
    if not (header_row or any(table.names.values())):
        _refuse_header_of_numbers(table, label)
    x, labels = _values(table, columns), _labels(table, label)
    with np.errstate(over="ignore"):
        if len(x) > 3 and labels[-1] not in labels[:-1] and np.allclose(x[-1], x[:-1].sum(0), 1e-3):
            raise InputError(f"row {table.frame.index[-1]} holds the others' totals: remove it")
    notes = [f"{table.title(column)} dropped as an index" for column in index]
    notes += [f"{table.title(column)} dropped" for column in dropped]
    return {"train": Split(x, labels, (f"labels from {table.title(label)}", *notes))}


def _chosen(choice: str | int, names: dict[int, str], flag: str) -> int:
    """The column that a flag's value stands for."""
    text = str(choice).strip()
    named = [c for c in names if isinstance(choice, str) and names[c].casefold() == text.casefold()]
    named = [column for column in named if names[column] == text] or named
    found = [column for column in names if column in named or str(column) == text]
    if not found and text in ("first", "last", "-1"):
        found = list(names)[:1] if text == "first" else list(names)[-1:]
    if len(found) > 1:
        raise InputError(f"{text!r} could mean column {found[0]} or column {found[1]}: see {flag}")
    if not found:
        known = listed(list(filter(None, names.values()))) or "these, with no --header-row"
        raise InputError(f"there is no column {text!r} among {known}: give {flag} {_HOW}")
    return found[0]


def _is_index(table: Table, column: int, is_first: bool) -> bool:
    """Whether the column numbers or names the rows, and so would give away sorted labels."""
    name = table.names[column]
    is_named_so = re.fullmatch(r"(?i:id|index)|Unnamed: [\d.]+", name)
    is_id = re.search(r"([a-z]I[Dd]|[_ ](?i:id))$", name)  # PatientID, but also class_id
    if not (is_first or is_named_so or is_id) or name.casefold() in _LABEL_NAMES:
        return False
    values = table.numbers(column)
    if (values < 0).any() or (values > np.floor(values)).any():
        return False
    if is_named_so or (not name and any(table.names.values())):
        return True
    if len(values) >= 20 and (is_id or np.isnan(values).all()):
        return bool(table.frame[column].is_unique)
    return bool(len(values) >= 5 and (is_id or values[0] <= 1) and (np.diff(values) == 1).all())


def _find_labels(table: Table, columns: list[int]) -> int:
    """The column named label or target, or else the only one that could hold classes."""
    # Among numbers with no name or a numbered one, such as pixels, labels are at an end.
    inner = {c for c in columns[1:-1] if re.fullmatch(r"|.*\d", table.names[c])}
    inner -= table.text_columns
    found = [column for column in columns if table.names[column].casefold() in _LABEL_NAMES]
    found = found or [c for c in columns if c not in inner and _are_like_classes(table.numbers(c))]
    if len(found) != 1:
        candidates = some(list(map(table.title, found)), " or ") or "no column"
        raise InputError(f"{candidates} could hold the labels: give --label-column {_HOW}")
    return found[0]


def _are_like_classes(values: NDArray[np.float64]) -> bool:
    """Whether they are mostly words (NaN), or whole numbers more like codes than measurements."""
    if np.isnan(values).mean() > 0.5:
        return True
    codes = np.unique(values[np.isfinite(values)])
    if len(codes) < 2 or (codes % 1).any():
        return False
    recur = len(codes) <= len(values) / 2
    are_numbering = -1 <= codes[0] < 10 and (codes[-1] < 100 or recur)
    return bool(are_numbering or (recur and len(codes) <= 20))


def _values(table: Table, columns: list[int]) -> NDArray[np.float64]:
    """(n, d): the finite numbers in `columns`."""
    x = np.empty((len(table.frame), len(columns)))
    for position, column in enumerate(columns):
        x[:, position] = values = table.numbers(column)
        if not np.isfinite(values).all():
            table.refuse(column, table.frame[column].isna(), "is missing: fill or remove the row")
            advice = "use one decimal mark throughout, or see --drop-columns and --header-row"
            table.refuse(column, ~np.isfinite(values), f"is not a number: {advice}")
    return x


def _labels(table: Table, column: int) -> NDArray[np.str_]:
    """(n,): the name of each row's class."""
    text, values = table.frame[column].astype(str).str.strip(), table.numbers(column)
    is_missing = table.frame[column].isna() | text.isin(MISSING - {"-"})  # also before a space
    table.refuse(column, is_missing, "has no label: fill it or remove the row")
    table.refuse(
        column, values > np.floor(values), "is no whole number or word: see --label-column"
    )
    labels = label_names(text.replace(r"^([+-]?\d+),0*$", r"\1", regex=True))
    is_word = np.isnan(values)
    if is_word.sum() == 1 and len(set(labels)) > 2:
        table.refuse(column, is_word, "is unlike the other labels: correct or remove the row")
    words = text[is_word].drop_duplicates()
    plain = words.str.normalize("NFKC").str.casefold().str.strip(".").str.split().str.join(" ")
    # Single letters are exempt: a and A are different classes of handwriting.
    respelt = words[plain.duplicated() & (plain.str.len() > 1)]
    table.refuse(column, text.isin(respelt), "is another label spelt differently: spell them alike")
    return labels


def _refuse_header_of_numbers(table: Table, label: int) -> None:
    """Refuse a first row such as 1,2,3, or 410,470,species if every other label recurs."""
    row, recurs = table.frame.index[0], table.frame[label].duplicated(keep=False).to_numpy()
    first = [table.numbers(column)[0] for column in list(table.names)[:4]]
    is_lone = len(recurs) >= 5 and not recurs[0] and recurs[1:].all()
    if is_lone or (len(first) > 2 and first[0] in (0, 1) and (np.diff(first) == 1).all()):
        flags = f"--header-row {row} or --header-row none"
        raise InputError(f"row {row} may be a header or an example: give {flags}")
