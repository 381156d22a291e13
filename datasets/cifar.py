"""CIFAR-10's binary version, from a folder or from a download that is made once."""

import hashlib
import math
import os
import tarfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ibpbench.datasets.download import cache_folder, cached
from ibpbench.datasets.split import Split, Splits, require_within_limits
from ibpbench.errors import InputError

DEFAULT_URL = "https://www.cs.toronto.edu/~kriz/"
ARCHIVE = "cifar-10-binary.tar.gz"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"

# By label. They are in alphabetical order, so sorting leaves each class at its published index.
CLASSES = "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"

_FOLDER, _PICKLED_FOLDER = "cifar-10-batches-bin", "cifar-10-batches-py"
_FILES = {"train": [f"data_batch_{n}.bin" for n in range(1, 6)], "test": ["test_batch.bin"]}
_NAMES = [*_FILES["train"], *_FILES["test"]]
_SHAPE = 3, 32, 32
_RECORD = 1 + math.prod(_SHAPE)  # a label, then the red, green and blue planes, row by row


def holds_cifar10(folder: Path) -> bool:
    """Whether `folder` is or holds the folder of either published version."""
    signs = _FOLDER, _PICKLED_FOLDER, "batches.meta", *_NAMES
    return any((folder / name).exists() for name in signs)


def read_cifar10_folder(folder: Path) -> Splits:
    """The splits in `folder`, or in the folder that unpacking the archive there has made."""
    if (folder / _FOLDER).is_dir():
        folder /= _FOLDER
    paths = [folder / name for name in _NAMES if (folder / name).is_file()]
    if not paths:
        raise InputError(
            "the folder holds no file such as data_batch_1.bin, and CIFAR-10's Python version is "
            f"pickled, which is unsafe to load: unpack {ARCHIVE} there, or give --data cifar10"
        )
    count = sum(path.stat().st_size for path in paths) // _RECORD
    require_within_limits("the folder", (count, *_SHAPE), item_size=1)
    return _splits({path.name: path.read_bytes() for path in paths})


def read_cifar10() -> Splits:
    """All of CIFAR-10, from the archive in the cache, which is downloaded if it is not there."""
    folder = cache_folder("cifar10")
    site = os.environ.get("IBPBENCH_CIFAR10_URL") or DEFAULT_URL
    remedy = f"put {ARCHIVE} in {folder}, or give --data the folder where it is unpacked"
    return cached(folder / ARCHIVE, _read_archive, site, remedy)


def _read_archive(path: Path) -> Splits:
    """Members are read into memory, so no name in the archive ever becomes a path on disk."""
    with path.open("rb") as stored:
        if hashlib.file_digest(stored, "sha256").hexdigest() != SHA256:
            raise InputError(f"{path.name} has the wrong checksum: get a new copy")
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = member.name.removeprefix(f"{_FOLDER}/")
            if name in _NAMES and (file := archive.extractfile(member)):
                files[name] = file.read()
    return _splits(files)


def _splits(files: Mapping[str, bytes]) -> Splits:
    splits = {}
    for split, names in _FILES.items():
        missing = [name for name in names if name not in files]
        if not missing:
            batches = [_batch(name, files[name]) for name in names]
            x = np.concatenate([batch.x for batch in batches])
            splits[split] = Split(x, np.concatenate([batch.labels for batch in batches]))
        elif missing != names:
            raise InputError(f"{missing[0]} is missing: unpack {ARCHIVE} again")
    return splits


def _batch(name: str, content: bytes) -> Split:
    if not content or len(content) % _RECORD:
        raise InputError(f"{name} is truncated, or is not CIFAR-10's binary file: get a new copy")
    records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD)
    if (label := records[:, 0].max()) >= len(CLASSES):
        raise InputError(f"{name} holds the label {label}, but CIFAR-10's are 0 to 9")
    return Split(records[:, 1:].reshape(-1, *_SHAPE), np.array(CLASSES)[records[:, 0]])
