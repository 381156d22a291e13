"""Examples that come as bytes are kept as bytes, and mean what their floats would."""

import pickle
import tracemalloc

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.datasets.load import load_splits
from ibpbench.suite.sweep.spec.data import split_for_sweep

IMAGES = np.random.default_rng(0).integers(3, 251, (100, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(100) % 3


@pytest.fixture
def source(tmp_path):
    np.savez(tmp_path / "images.npz", x=np.moveaxis(IMAGES, 1, 3), y=LABELS)
    return tmp_path / "images.npz"


@pytest.mark.parametrize("scale", [None, 1, 0.3])
def test_bytes_stay_bytes_and_give_what_floats_give(source, scale):
    data = ib.load_dataset(source, scale=scale)
    floats = ib.Dataset.from_labels(IMAGES / (scale or 255), LABELS)
    _ = data.x  # which no copy should take along
    for found, expected in [
        (data, floats),
        (data.take([7, 2]), floats.take([7, 2])),
        (pickle.loads(pickle.dumps(data)), floats),
        (split_for_sweep(data, None, 10).splits["validation"], floats.take(slice(90, None))),
    ]:
        assert (found._stored.dtype, found.x.dtype) == (np.uint8, np.float64)
        assert (found.x.flags.writeable, found._stored.flags.writeable) == (False, False)
        np.testing.assert_array_equal(found.x, expected.x)
        np.testing.assert_array_equal(found._stored / found._divisor, expected.x)
        assert (found.digest, found.shape) == (expected.digest, expected.shape)
        assert f"in [{expected.x.min():.4g}, {expected.x.max():.4g}]" in found.description
    assert len(pickle.dumps(data)) < 1.1 * IMAGES.nbytes


def test_floats_are_stored_once_and_divided_once(tmp_path):
    np.savez(tmp_path / "floats.npz", x=IMAGES.astype(np.float32), y=LABELS)
    data = pickle.loads(pickle.dumps(ib.load_dataset(tmp_path / "floats.npz", scale=255).take([5])))
    assert data.x is data._stored
    assert data._divisor == 1
    np.testing.assert_array_equal(data.x, IMAGES[5].reshape(1, -1) / 255)


def test_a_callers_bytes_are_copied_and_not_scaled():
    images = IMAGES[:2].copy()
    made = ib.Dataset(images, [1, -1]), ib.Dataset.from_labels(images, ["a", "b"])
    images[:] = 0
    for data in made:
        np.testing.assert_array_equal(data.x, IMAGES[:2].reshape(2, -1))


def test_a_scale_that_overflows_bytes_is_refused(source):
    with pytest.raises(ib.InputError, match="divided by the scale"):
        ib.load_dataset(source, scale=1e-307)


def test_preparing_a_sweep_makes_no_floats_of_the_whole():
    tracemalloc.start()
    try:
        data = split_for_sweep(*load_splits("mnist-2v5"), validation=1000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < data.train.x.nbytes / 2
