"""Read NumPy's arrays from an .npz archive or a folder of .npy files. Nothing is unpickled."""

import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from numpy.lib import format as npy
from numpy.typing import NDArray

from ibpbench.datasets.labels import listed
from ibpbench.datasets.split import Split, Splits, require_within_limits
from ibpbench.errors import InputError

_PAIRS = list(product(["x", "images", "data", "features"], ["y", "labels", "target", "targets"]))
_PATTERNS = {"train": ["{}_train", "train_{}", "{}"], "test": ["{}_test", "test_{}"]}
_DAMAGE = (BadZipFile, EOFError, OSError, RuntimeError, TokenError, ValueError, zlib.error)


def read_npz(path: Path) -> Splits:
    """The splits in an archive whose arrays are x and y, x_train and y_train, or the like."""
    with _refusing_damage("the file", ".npz"), ZipFile(path) as archive:

        def read(name: str) -> NDArray[Any]:
            with archive.open(name) as file:
                return _read_array(file, name.removesuffix(".npy"), archive.getinfo(name).file_size)

        return {key: Split(read(x), read(y)) for key, (x, y) in _pairs(archive.namelist()).items()}


def read_npy_folder(folder: Path) -> Splits:
    """The splits in a folder whose .npy files are named like the arrays of an archive."""
    pairs = _pairs(sorted(path.name for path in folder.glob("*.npy"))).items()
    return {key: Split(_read_npy(folder / x), _read_npy(folder / y)) for key, (x, y) in pairs}


def read_npy_pair(path: Path) -> Splits:
    """The examples in X_name.npy, with the labels in the y_name.npy beside it."""
    partners = _partners(file.name for file in path.parent.glob("*.npy"))
    if path.name not in partners:
        raise InputError("give X_name.npy with a y_name.npy beside it, or the folder that holds it")
    return {"train": Split(_read_npy(path), _read_npy(path.with_name(partners[path.name])))}


def _read_npy(path: Path) -> NDArray[Any]:
    with _refusing_damage(path.name, ".npy"), path.open("rb") as file:
        return _read_array(file, path.name, path.stat().st_size)


def _partners(names: Iterable[str]) -> dict[str, str]:
    """For each X_name among `names`, its y_name if that is there too. X and y have any case."""
    members = {name[:1].lower() + name[1:]: name for name in sorted(names)}
    examples = (key for key in members if key.startswith(("x_", "x.")))
    return {members[key]: members[f"y{key[1:]}"] for key in examples if f"y{key[1:]}" in members}


@contextmanager
def _refusing_damage(what: str, suffix: str) -> Iterator[None]:
    try:
        yield
    except (InputError, PermissionError):
        raise
    except _DAMAGE as error:
        raise InputError(f"{what} is truncated, damaged or not {suffix}: save it again") from error


def _pairs(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """For each split, which of `names` holds its examples and which its labels."""
    members = {name.removesuffix(".npy").lower(): name for name in names}
    if members.keys() == {"arr_0", "arr_1"}:
        return {"train": (members["arr_0"], members["arr_1"])}
    found = {}
    for split, patterns in _PATTERNS.items():
        keys = [(form.format(x), form.format(y)) for form in patterns for x, y in _PAIRS]
        if pairs := [(members[x], members[y]) for x, y in keys if x in members and y in members]:
            found[split] = pairs[0]
        elif lone := [key for pair in keys for key in pair if split in key and key in members]:
            raise InputError(f"{lone[0]} has no partner: save x_{split} and y_{split}")
    if not found and len(partners := _partners(members.values())) == 1:
        return {"train": partners.popitem()}
    if not found:
        raise InputError(
            f"the arrays are [{listed(list(members))}]: name them x and y, "
            "or x_train, y_train, x_test and y_test, or give the path of one X_name.npy"
        )
    return found


def _read_array(file: IO[bytes], name: str, size: int) -> NDArray[Any]:
    """The array in a `file` of `size` bytes, whose header is checked before memory is spent."""
    first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{name} holds pickled objects, which are unsafe to load: "
            "save it with .astype(float) or .astype(str)"
        )
    require_within_limits(f"the array {name}", shape, dtype.itemsize)
    if size != file.tell() + math.prod(shape) * dtype.itemsize:
        raise InputError(f"{name} is truncated or damaged: its size does not fit its header")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)
