"""Write and load small data files."""

import struct
import tracemalloc

import numpy as np
import pytest

from ibpbench.datasets.load import load_splits
from ibpbench.errors import InputError

IMAGES = (np.arange(6 * 4 * 5) * 2).astype(np.uint8).reshape(6, 4, 5)
LABELS = np.uint8([7, 3, 3, 1, 7, 1])


def idx_header(shape, code=0x08):
    return struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape)


def idx_files():
    """MNIST's four files in miniature, unpacked."""
    arrays = {
        "train-images-idx3-ubyte": IMAGES,
        "train-labels-idx1-ubyte": LABELS,
        "t10k-images-idx3-ubyte": IMAGES[:2],
        "t10k-labels-idx1-ubyte": LABELS[:2],
    }
    return {name: idx_header(array.shape) + array.tobytes() for name, array in arrays.items()}


def assert_miniature_loads(source):
    train, test = load_splits(source)
    np.testing.assert_array_equal(train.x, IMAGES.reshape(6, 20) / 255)
    np.testing.assert_array_equal(test.x, train.x[:2])
    assert train.shape == test.shape == (1, 4, 5)
    assert train.classes == test.classes == ("1", "3", "7")
    assert (train.labels.tolist(), test.labels.tolist()) == ([2, 1, 1, 0, 2, 0], [2, 1])


def assert_refused_cheaply(source, cause):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            load_splits(source)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
