"""The checksum by which a stored file shows that it is damaged."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def checksum(value: object, arrays: Mapping[str, NDArray[Any]]) -> int:
    """The CRC-32 of a JSON `value`, and of the names, types, shapes and contents of `arrays`.

    The order of keys does not matter. Stored files hold the result, so it must never change.
    """
    layout = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    total = zlib.crc32(json.dumps([value, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        total = zlib.crc32(np.ascontiguousarray(arrays[name]).data, total)
    return total
