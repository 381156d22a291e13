"""Assembling a Gram matrix from the blocks of its lower triangle."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def symmetric_from_blocks(
    count: int, dtype: DTypeLike, lower_triangle: Iterable[tuple[slice, slice, NDArray[Any]]]
) -> NDArray[Any]:
    """The exactly symmetric (count, count) matrix with these (rows, columns, block) entries."""
    matrix = np.empty((count, count), dtype)
    for rows, columns, block in lower_triangle:
        if rows == columns:
            matrix[rows, rows] = (block + block.T) / 2
        else:
            matrix[rows, columns], matrix[columns, rows] = block, block.T
    return matrix
