"""Read NumPy's .npz archives, with no pickle."""

import math
import zlib
from itertools import product
from pathlib import Path
from tokenize import TokenError
from typing import Any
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
    try:
        with ZipFile(path) as archive:
            return {
                split: Split(_read_array(archive, x), _read_array(archive, labels))
                for split, (x, labels) in _members(archive).items()
            }
    except (InputError, PermissionError):
        raise
    except _DAMAGE as error:
        raise InputError("the file is truncated, damaged or not .npz: save it again") from error


def _members(archive: ZipFile) -> dict[str, tuple[str, str]]:
    """For each split, the members that hold its examples and its labels."""
    members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
    if members.keys() == {"arr_0", "arr_1"}:
        return {"train": (members["arr_0"], members["arr_1"])}
    found = {}
    for split, patterns in _PATTERNS.items():
        keys = [(form.format(x), form.format(y)) for form in patterns for x, y in _PAIRS]
        if pairs := [(members[x], members[y]) for x, y in keys if x in members and y in members]:
            found[split] = pairs[0]
        elif lone := [key for pair in keys for key in pair if split in key and key in members]:
            raise InputError(f"{lone[0]} has no partner: save x_{split} and y_{split}")
    if not found:
        raise InputError(
            f"the arrays are [{listed(list(members))}]: name them x and y, "
            "or x_train, y_train, x_test and y_test"
        )
    return found


def _read_array(archive: ZipFile, member: str) -> NDArray[Any]:
    key = member.removesuffix(".npy")
    with archive.open(member) as file:
        first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise InputError(
                f"{key} holds pickled objects, which are unsafe to load: "
                "save it with .astype(float) or .astype(str)"
            )
        require_within_limits(f"the array {key}", shape, dtype.itemsize)
        if archive.getinfo(member).file_size != file.tell() + math.prod(shape) * dtype.itemsize:
            raise InputError(f"{key} is truncated or damaged: its size does not fit its header")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
