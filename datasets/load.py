"""Load a data set by name or path: read it, choose its classes and scale its values."""

import os
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files

import numpy as np

from ibpbench.checks import positive, whole_number
from ibpbench.datasets.dataset import Dataset, Origin, checked_examples
from ibpbench.datasets.labels import choose_classes, class_indices, label_names, listed
from ibpbench.datasets.split import Split, Splits
from ibpbench.datasets.synthetic import read_synthetic
from ibpbench.errors import InputError, require_known

Source = str | os.PathLike[str]
SPLITS = ("train", "test")


def _shipped() -> Splits:
    with (files("ibpbench.datasets") / "mnist-2v5.npz").open("rb") as f, np.load(f) as z:
        return {s: Split(z[f"x_{s}"], z[f"y_{s}"]) for s in SPLITS}


NAMED: dict[str, Callable[[], Splits]] = {"mnist-2v5": _shipped, "synthetic": read_synthetic}


def load_dataset(
    source: Source,
    split: str = "train",
    *,
    classes: Iterable[object] | None = None,
    label_column: str | int | None = None,
    limit: int | None = None,
    scale: float | None = None,
) -> Dataset:
    """Load one split of a data set. Its `description` says what was done."""
    require_known("split", split, SPLITS)
    return _load(source, [split], classes, limit, scale)[0]


def load_splits(
    source: Source,
    *,
    classes: Iterable[object] | None = None,
    label_column: str | int | None = None,
    limit: int | None = None,
    scale: float | None = None,
) -> tuple[Dataset, Dataset | None]:
    """The training split, and the test split if there is one, with the same classes and scale."""
    train, test = _load(source, SPLITS, classes, limit, scale)
    return train, test


def _load(
    source: Source,
    wanted: Sequence[str],
    classes: Iterable[object] | None,
    limit: int | None,
    scale: float | None,
) -> list[Dataset]:
    require_known("data set", source, NAMED)
    limit = None if limit is None else whole_number("limit", limit)
    splits = NAMED[str(source)]()
    names = {key: label_names(split.labels) for key, split in splits.items()}
    chosen = choose_classes(np.concatenate(list(names.values())), classes)
    divisor = positive("scale", scale) if scale is not None else 255.0 if source != "synthetic" else 1.0
    loaded = []
    for key in wanted:
        labels = class_indices(names[key], chosen)
        rows = np.flatnonzero(labels >= 0)[:limit]
        origin = Origin(str(source), (f"{key} split",), divisor)
        loaded.append(Dataset._of(splits[key].x[rows] / divisor, labels[rows], chosen, origin))
    return loaded
