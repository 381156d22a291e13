"""Load a data set by name or path: read it, choose its classes and scale its values."""

import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ibpbench.checks import finite_array
from ibpbench.datasets.cifar import holds_cifar10, read_cifar10, read_cifar10_folder
from ibpbench.datasets.csv_reader import read_csv
from ibpbench.datasets.dataset import Dataset, Origin, checked_examples, has_channels_last
from ibpbench.datasets.idx import holds_idx, read_idx_folder
from ibpbench.datasets.labels import choose_classes, class_indices, label_names, listed
from ibpbench.datasets.mnist import read_fashion_mnist, read_mnist, read_mnist_2v5
from ibpbench.datasets.npz import read_npy_folder, read_npy_pair, read_npz
from ibpbench.datasets.options import checked_options
from ibpbench.datasets.sampling import first_part
from ibpbench.datasets.scale import choose_scale
from ibpbench.datasets.split import Split, Splits
from ibpbench.datasets.synthetic import read_synthetic
from ibpbench.errors import InputError, require_known

Source = str | os.PathLike[str]

NAMED: dict[str, Callable[[], Splits]] = {
    "mnist-2v5": read_mnist_2v5,
    "synthetic": read_synthetic,
    "mnist": read_mnist,
    "fashion-mnist": read_fashion_mnist,
    "cifar10": read_cifar10,
}
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", ".data", "")


def load_dataset(
    source: Source,
    split: str | None = "train",
    *,
    classes: Iterable[object] | None = None,
    label_column: str | int | None = None,
    limit: int | None = None,
    scale: float | None = None,
    header_row: int | str | None = None,
    drop_columns: Iterable[str | int] | None = None,
    keep_columns: Iterable[str | int] | None = None,
) -> Dataset:
    """Load one split of a data set. The result's `description` says what was done.

    Args:
        source: "mnist-2v5", "synthetic", "mnist", "fashion-mnist", "cifar10", or the path of a
            folder of IDX, CIFAR-10 or .npy files, an .npz file, X_name.npy beside y_name.npy, or a
            CSV file.
        split: "train", "test", or None for the test split if there is one. A file with no splits
            is a training split.
        classes: the labels to keep, in order; of two, the first is +1. By default all, sorted.
        label_column: for a CSV file, the column's name, its number from 1, "first" or "last".
        limit: keep the first so many examples, after choosing the classes. Data that is sorted by
            class keeps the first of each class, in proportion.
        scale: divide the values by this. By default bytes, and whole numbers from 0 up to exactly
            255, are divided by 255, values in [0, 1] are kept, and any others are refused.
        header_row: for a CSV file, the header's line, counted from 1, or "none" if it has none.
        drop_columns: columns of a CSV file to leave out, each given like `label_column`.
        keep_columns: columns of a CSV file to read as values, though they look like an index.
    """
    if split is not None:
        require_known("split", split, ("train", "test"))
    opened = _open(
        source,
        classes=classes,
        label_column=label_column,
        limit=limit,
        scale=scale,
        header_row=header_row,
        drop_columns=drop_columns,
        keep_columns=keep_columns,
    )
    return opened.dataset(split or ("test" if "test" in opened.splits else "train"))


def load_splits(source: Source, **options: Any) -> tuple[Dataset, Dataset | None]:
    """The training split, and the test split if there is one, with the same classes and scale.

    The `options` are the keywords of `load_dataset`.
    """
    opened = _open(source, **options)
    return opened.dataset("train"), opened.dataset("test") if "test" in opened.splits else None


@dataclass(frozen=True)
class _Opened:
    """A source's splits, and the choices that they share."""

    name: str
    splits: Splits
    classes: tuple[str, ...]
    divisor: float
    limit: int | None
    table_options: dict[str, Any]

    def dataset(self, split: str) -> Dataset:
        """One split, with its classes chosen and its values scaled. Ask for each split once."""
        if split not in self.splits:
            raise InputError(f"{self.name} has no {split} split, only a {min(self.splits)} split")
        x, names, notes = self.splits[split]
        labels = class_indices(names, self.classes)
        rows = np.flatnonzero(labels >= 0)
        if not rows.size:
            raise InputError(f"the {split} split of {self.name} has none of {listed(self.classes)}")
        if self.limit:
            first = first_part(labels[rows], self.limit)
            rows = rows[first]
            if not first[: self.limit].all():
                notes = (*notes, "limited to the first of each class")
        if rows.size < len(x) or not x.flags.writeable:  # else the reader's array is taken over
            x = x[rows]
        # Bytes are divided only when they are used, unless that could overflow.
        if x.dtype != np.uint8 or math.isinf(255 / self.divisor):
            x = np.ascontiguousarray(x, dtype=np.float64)
            with np.errstate(over="ignore"):
                x /= self.divisor
            finite_array(f"x divided by the scale {self.divisor}", x)
        if "test" in self.splits:
            notes = (f"{split} split", *notes)
        origin = Origin(self.name, notes, self.divisor, split, tuple(self.table_options.items()))
        return Dataset._of(x, labels[rows], self.classes, origin)


def _open(source: Source, **given: Any) -> _Opened:
    options = checked_options(given)
    classes, limit, scale = (options.pop(name, None) for name in ("classes", "limit", "scale"))
    name, read = _reader(source, options)
    with _naming(source):
        splits = {key: _tidy(split) for key, split in read().items()}
        if len(shapes := {split.x.shape[1:] for split in splits.values()}) > 1:
            raise InputError(f"the splits' examples differ in shape: {sorted(shapes)}")
        # Both choices look at the whole source, so neither changes with the split or the limit.
        chosen = choose_classes(np.concatenate([s.labels for s in splits.values()]), classes)
        return _Opened(name, splits, chosen, choose_scale(splits, scale), limit, options)


def _reader(source: Source, table_options: dict[str, Any]) -> tuple[str, Callable[[], Splits]]:
    """The source's short name, and the function that reads it."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InputError(f"the data must be a name or a path, not {source!r}")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises on "~draft.csv")
    if isinstance(source, str) and source in NAMED:
        name, read = source, NAMED[source]
        if path.exists():
            notice = f"{source} is the built-in data set: write ./{source} for the one that is here"
            warnings.warn(notice, stacklevel=4)
    elif path.is_dir():
        folder = path.resolve()  # torchvision's MNIST/raw is better known by its parent
        name = (folder.parent if folder.name == "raw" else folder).name
        read = partial(_folder_reader(path), path)
    elif not path.is_file():
        if isinstance(source, str) and source == path.stem:
            require_known("data set or folder", source, NAMED)
        # An experiment file turns a misspelt name into a path beside itself.
        names = "" if path.suffix else f", or name one of {', '.join(NAMED)}"
        raise InputError(f"{source} is not a file or folder: check the path{names}")
    elif path.suffix.lower() == ".npz":
        name, read = path.name, partial(read_npz, path)
    elif path.suffix.lower() == ".npy":
        name, read = path.name, partial(read_npy_pair, path)
    elif _is_table(path.name):
        return path.name, partial(read_csv, path, **table_options)
    else:
        raise InputError(
            f"cannot read {source}: give a .csv, .csv.gz or .npz file, or the folder that holds "
            "IDX files, .npy files or CIFAR-10's unpacked binary files"
        )
    if table_options:
        flag = f"--{min(table_options).replace('_', '-')}"
        raise InputError(f"{flag} is for CSV files, and {source} is not one: leave it out")
    return name, read


def _is_table(name: str) -> bool:
    is_idx = re.search(r"-ubyte|idx\d-", name)
    return Path(name.lower().removesuffix(".gz")).suffix in _TABLE_SUFFIXES and not is_idx


def _folder_reader(folder: Path) -> Callable[[Path], Splits]:
    if holds_idx(folder):
        return read_idx_folder
    if holds_cifar10(folder):
        return read_cifar10_folder
    return read_npy_folder if any(folder.glob("*.npy")) else read_idx_folder


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    """Begin each error's message with the source."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{source}: {error}") from error


def _tidy(split: Split) -> Split:
    """Check a split, move its images' channels first, and turn its labels into class names."""
    x, labels, notes = split
    names = label_names(labels)
    x = checked_examples(x, len(names))
    if has_channels_last(x.shape[1:]):
        return Split(np.moveaxis(x, 3, 1), names, (*notes, "channels moved from last to first"))
    return Split(x, names, notes)
