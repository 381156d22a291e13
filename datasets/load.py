"""Load a data set by name or path: read it, choose its classes and scale its values."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ibpbench.checks import finite_array, positive, whole_number
from ibpbench.datasets.cifar import holds_cifar10, read_cifar10, read_cifar10_folder
from ibpbench.datasets.csv_reader import read_csv
from ibpbench.datasets.dataset import Dataset, Origin, checked_examples
from ibpbench.datasets.idx import holds_idx, read_idx_folder
from ibpbench.datasets.labels import choose_classes, class_indices, label_names, listed
from ibpbench.datasets.mnist import read_mnist, read_mnist_2v5
from ibpbench.datasets.npz import read_npz
from ibpbench.datasets.split import Split, Splits
from ibpbench.datasets.synthetic import read_synthetic
from ibpbench.errors import InputError, require_known

Source = str | os.PathLike[str]

NAMED: dict[str, Callable[[], Splits]] = {
    "mnist-2v5": read_mnist_2v5,
    "synthetic": read_synthetic,
    "mnist": read_mnist,
    "cifar10": read_cifar10,
}
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", ".data", "")
_CHANNELS = (1, 3, 4)


def load_dataset(
    source: Source,
    split: str = "train",
    *,
    classes: Iterable[object] | None = None,
    label_column: str | int | None = None,
    limit: int | None = None,
    scale: float | None = None,
) -> Dataset:
    """Load one split of a data set. The result's `description` says what was done.

    Args:
        source: "mnist-2v5", "synthetic", "mnist", "cifar10", or the path of a folder of IDX or
            CIFAR-10 files, an .npz file or a CSV file.
        split: "train" or "test". A file with no splits is a training split.
        classes: the labels to keep, in order; of two, the first is +1. By default all, sorted.
        label_column: for a CSV file, the column's name, its number from 1, "first" or "last".
        limit: keep the first so many examples, after choosing the classes.
        scale: divide the values by this. By default bytes, and whole numbers from 0 up to exactly
            255, are divided by 255, values in [0, 1] are kept, and any others are refused.
    """
    require_known("split", split, ("train", "test"))
    return _open(source, classes, label_column, limit, scale).dataset(split)


def load_splits(
    source: Source,
    *,
    classes: Iterable[object] | None = None,
    label_column: str | int | None = None,
    limit: int | None = None,
    scale: float | None = None,
) -> tuple[Dataset, Dataset | None]:
    """The training split, and the test split if there is one, with the same classes and scale."""
    opened = _open(source, classes, label_column, limit, scale)
    return opened.dataset("train"), opened.dataset("test") if "test" in opened.splits else None


@dataclass(frozen=True)
class _Opened:
    """A source's splits, and the choices that they share."""

    name: str
    splits: Splits
    classes: tuple[str, ...]
    divisor: float
    limit: int | None

    def dataset(self, split: str) -> Dataset:
        if split not in self.splits:
            raise InputError(f"{self.name} has no {split} split, only a {min(self.splits)} split")
        x, names, notes = self.splits[split]
        labels = class_indices(names, self.classes)
        rows = np.flatnonzero(labels >= 0)[: self.limit]
        if not rows.size:
            raise InputError(f"the {split} split of {self.name} has none of {listed(self.classes)}")
        x = x[rows]
        # Bytes are divided only when they are used, unless that could overflow.
        if x.dtype != np.uint8 or math.isinf(255 / self.divisor):
            x = np.ascontiguousarray(x, dtype=np.float64)
            with np.errstate(over="ignore"):
                x /= self.divisor
            finite_array(f"x divided by the scale {self.divisor}", x)
        if "test" in self.splits:
            notes = (f"{split} split", *notes)
        origin = Origin(self.name, notes, self.divisor)
        return Dataset._of(x, labels[rows], self.classes, origin)


def _open(
    source: Source,
    classes: Iterable[object] | None,
    label_column: str | int | None,
    limit: int | None,
    scale: float | None,
) -> _Opened:
    limit = None if limit is None else whole_number("limit", limit)
    scale = None if scale is None else positive("scale", scale)
    name, read = _reader(source, label_column)
    with _naming(source):
        splits = {key: _tidy(split) for key, split in read().items()}
        if len(shapes := {split.x.shape[1:] for split in splits.values()}) > 1:
            raise InputError(f"the splits' examples differ in shape: {sorted(shapes)}")
        # Both choices look at the whole source, so neither changes with the split or the limit.
        chosen = choose_classes(np.concatenate([s.labels for s in splits.values()]), classes)
        return _Opened(name, splits, chosen, scale or _default_scale(splits), limit)


def _reader(source: Source, label_column: str | int | None) -> tuple[str, Callable[[], Splits]]:
    """The source's short name, and the function that reads it."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InputError(f"the data must be a name or a path, not {source!r}")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises on "~draft.csv")
    if isinstance(source, str) and source in NAMED:
        name, read = source, NAMED[source]
    elif path.is_dir():
        folder = path.resolve()  # torchvision's MNIST/raw is better known by its parent
        name = (folder.parent if folder.name == "raw" else folder).name
        is_cifar = holds_cifar10(path) and not holds_idx(path)
        read = partial(read_cifar10_folder if is_cifar else read_idx_folder, path)
    elif not path.is_file():
        if isinstance(source, str) and source == path.stem:
            require_known("data set or folder", source, NAMED)
        # An experiment file turns a misspelt name into a path beside itself.
        names = "" if path.suffix else f", or name one of {', '.join(NAMED)}"
        raise InputError(f"{source} is not a file or folder: check the path{names}")
    elif path.suffix.lower() == ".npz":
        name, read = path.name, partial(read_npz, path)
    elif path.suffix.lower() in _TABLE_SUFFIXES and "-ubyte" not in path.name:
        return path.name, partial(read_csv, path, label_column)
    else:
        raise InputError(
            f"cannot read {source}: give an uncompressed .csv file, an .npz file, "
            "or the folder that holds IDX files or CIFAR-10's unpacked binary files"
        )
    if label_column is not None:
        raise InputError(f"--label-column is for CSV files, and {source} is not one: leave it out")
    return name, read


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    """Begin each error's message with the source."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{source}: {error}") from error


def _tidy(split: Split) -> Split:
    """The split checked, with its channels first and its labels as class names."""
    x, labels, notes = split
    names = label_names(labels[:, 0] if labels.shape[1:] == (1,) else labels)
    x = checked_examples(x, len(names))
    if x.ndim == 4 and x.shape[3] in _CHANNELS and x.shape[3] < x.shape[1]:
        return Split(np.moveaxis(x, 3, 1), names, (*notes, "channels moved from last to first"))
    return Split(x, names, notes)


def _default_scale(splits: Splits) -> float:
    arrays = [split.x for split in splits.values()]
    if all(x.dtype == np.uint8 for x in arrays):
        return 255.0
    low, high = min(x.min() for x in arrays), max(x.max() for x in arrays)
    if low >= 0 and high <= 1:
        return 1.0
    if low >= 0 and high == 255 and all(np.array_equal(x, x.astype(np.uint8)) for x in arrays):
        return 255.0
    ranges = " and ".join(f"[{x.min():.9g}, {x.max():.9g}]" for x in arrays)
    raise InputError(
        f"the values span {ranges}, outside [0, 1], and eps means nothing without their scale: "
        "give --scale S to divide them by S, or --scale 1 to keep them as they are"
    )
