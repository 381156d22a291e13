"""Turn labels as users write them (0/1, ±1, digits or words) into named classes and indices."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ibpbench.checks import finite_array
from ibpbench.errors import InputError

SIGNS = ("1", "-1")
MAX_LABEL = 200
# What str() or repr() leaves in a table of a tensor, a list or a NumPy value that holds one number.
_PRINTED_NUMBER = re.compile(
    r"(?:tensor|tf\.Tensor|[aA]rray|np\.\w+)\(\[?([-+.\de]+)\]?(?:, \w+=.*)?\)|\[([-+.\de]+)\]"
)


def label_names(labels: ArrayLike) -> NDArray[np.str_]:
    """The name of each example's class, (n,), from `labels` (n,), (n, 1) or one-hot (n, k).

    The labels 1, 1.0, "+1" and "tensor(1)" all name the class "1", as does the row (0, 1, 0).
    """
    if type(labels) is np.ndarray and labels.ndim == 1 and labels.dtype.kind in "iuU":
        distinct, which = np.unique(labels, return_inverse=True)  # naming each would be slow
        return label_names(distinct.tolist())[which]
    if isinstance(labels, np.ndarray) and labels.ndim > 1:
        array = labels
    else:  # an object array keeps a NaN among words from becoming the word "nan"
        array = np.asarray(_plain(labels), dtype=object)
    if array.ndim == 2 and array.shape[1]:
        array = array[:, 0] if array.shape[1] == 1 else _hot_columns(array)
    if array.ndim != 1:
        raise InputError(f"labels must have shape (n,), or (n, k) if one-hot, not {array.shape}")
    return np.array([class_name(label) for label in array], dtype=np.str_)


def class_name(label: object) -> str:
    """The name of the class that `label` stands for."""
    label = _plain(label)
    if isinstance(label, list):
        raise InputError("each example needs one label, or a one-hot row as long as the others")
    if isinstance(label, bytes):
        label = label.decode(errors="backslashreplace")
    text = "" if _is_missing(label) else unicodedata.normalize("NFC", str(label).strip())
    if not text:
        raise InputError("a label is missing: every example needs one")
    if len(text) > MAX_LABEL:
        raise InputError(f"a label is past the limit of {MAX_LABEL} characters")
    printed = _PRINTED_NUMBER.fullmatch(text)
    digits = printed[1] or printed[2] if printed else text
    try:
        # Python alone reads 1_2 as twelve.
        number = float(digits.replace("_", " "))
    except ValueError:
        return text
    if not math.isfinite(number) or not number.is_integer():
        raise InputError(f"labels must be whole numbers or words, not {text}")
    return str(int(digits) if digits.lstrip("+-").isdecimal() else int(number))


def choose_classes(names: NDArray[np.str_], classes: Iterable[object] | None) -> tuple[str, ...]:
    """The classes in order: `classes` if it is given, and otherwise all of `names`, sorted.

    The labels ±1 keep their signs, so 1 comes before -1.
    """
    present = sorted(np.unique(names).tolist(), key=_numbers_first)
    if classes is None:
        if len(present) < 2:
            raise InputError(
                f"every label is {listed(present)}: check the labels, or name all the classes"
            )
        return SIGNS if set(present) == set(SIGNS) else tuple(present)
    chosen = named_classes("classes", classes)
    # A small sample may lack a class. But a list that also leaves labels out is a misspelling.
    absent = [name for name in chosen if name not in present]
    if absent and not set(present) <= set(chosen):
        raise InputError(f"no example has the label {absent[0]!r}: choose from {listed(present)}")
    return chosen


def named_classes(name: str, labels: Iterable[object]) -> tuple[str, ...]:
    """The classes that a user lists as the argument `name`."""
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise InputError(f"{name} must be a list of labels, not {labels!r}")
    classes = tuple(class_name(label) for label in labels)
    if len(classes) < 2 or len(set(classes)) < len(classes):
        raise InputError(f"{name} must be two or more different labels, not [{listed(classes)}]")
    return classes


def class_indices(names: NDArray[np.str_], classes: Sequence[str]) -> NDArray[np.int64]:
    """Each name's position in `classes`, or -1 where it has none."""
    position = {name: index for index, name in enumerate(classes)}
    return np.array([position.get(name, -1) for name in names.tolist()], dtype=np.int64)


def listed(names: Sequence[str], most: int = 12) -> str:
    """The first few names, quoted so that any text stays on one line."""
    return ", ".join(map(repr, names[:most])) + (", ..." if len(names) > most else "")


def _plain(value: Any) -> Any:
    """An array, a tensor or one of their numbers as Python's own lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_missing(label: object) -> bool:
    try:
        return label is None or bool(label != label)  # NaN and NaT differ from themselves
    except TypeError:  # pandas' NA is neither equal nor unequal
        return True


def _hot_columns(rows: NDArray[Any]) -> NDArray[np.intp]:
    """(n,): where the 1 is in each of the one-hot `rows` (n, k)."""
    rows = finite_array("one-hot labels", rows.tolist() if rows.dtype == object else rows)
    wrong = ((rows != 0) & (rows != 1)).any(axis=1) | (rows.sum(axis=1) != 1)
    if wrong.any():
        raise InputError(
            f"labels of shape {rows.shape} must be one-hot, but those of example {wrong.argmax()} "
            "are not a single 1 among zeros: give each example one class"
        )
    return rows.argmax(axis=1)


def _numbers_first(name: str) -> tuple[float, str]:
    return (int(name) if name.removeprefix("-").isdecimal() else math.inf, name)
