"""The random numbers of a step, and the crops and flips that are drawn from them."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import ibpbench as ib
from ibpbench.backends.compute.noise import KEYS, uniform
from ibpbench.backends.objectives.augmentation import Augmentation
from ibpbench.backends.torch import ops
from tests.backends.objective_cases import DATA, X, small_cnn

TORCH = ib.get_backend("torch", dtype="float64")
IMAGE = np.random.default_rng(0).random((2, 5, 6))


def drawn(key, stream, count):
    return uniform(ops, torch.tensor(float(key), dtype=torch.float64), stream, (count,)).numpy()


def variants(image, crop, flip):
    """Every image that crops from edge padding, and then flips, can make."""
    padded, (_, height, width) = np.pad(image, [(0, 0), *[(crop, crop)] * 2], "edge"), image.shape
    corners = itertools.product(range(2 * crop + 1), repeat=2)
    cut = [padded[:, top : top + height, left : left + width] for top, left in corners]
    return np.stack(cut + [piece[:, :, ::-1] for piece in cut] * flip)


def which_variant(found, image, crop, flip):
    (index,) = np.flatnonzero((variants(image, crop, flip) == found).all(axis=(1, 2, 3)))
    return index


def seen_in_training(read, **settings):
    """What `read(batch)` gives at each step of a run on the whole of `DATA`."""
    seen = []

    def objective(batch):
        if batch.clean_margins.requires_grad:  # a step, and not an evaluation
            seen.append(read(batch).numpy().copy())
        return batch.loss(batch.clean_margins)

    recipe = ib.Recipe(objective=objective, epochs=3, batch_size=None, lr=0.01)
    ib.train(small_cnn(), DATA, replace(recipe, **settings), backend=TORCH)
    return np.stack(seen[1:])  # the first call is the warm-up


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["torch", "jax"])
def test_every_backend_and_dtype_draws_the_same_values_and_crops(name, dtype):
    backend, augment = ib.get_backend(name, dtype=dtype), Augmentation(IMAGE.shape, 2, True)
    own, runtime = backend.loader.framework.ops, backend.runtime
    images = np.stack([IMAGE] * 50).astype(np.float32).astype(np.float64)
    both = own.compile(
        lambda x, key: (uniform(own, key, 3, (999,)), augment(own, x, key)), 0, False
    )
    for key in 0, KEYS - 1:
        with runtime.scope():
            values, crops = map(
                runtime.get, both(*map(runtime.put, (images, np.array(float(key)))))
            )
        np.testing.assert_equal(values, drawn(key, 3, 999))
        expected = augment(ops, torch.tensor(images), torch.tensor(float(key)))
        np.testing.assert_equal(crops, expected.numpy())


def test_values_are_uniform_and_independent_of_their_neighbours():
    count = 100_000
    values = drawn(7, 1, count + 40)
    assert values.min() >= 0
    assert values.max() < 1
    assert stats.kstest(values, "uniform").pvalue > 0.001
    for other in values[1:], values[40:], drawn(8, 1, count), drawn(7, 2, count):
        cells = np.histogram2d(values[:count], other[:count], 16, [(0, 1)] * 2)[0]
        assert stats.chisquare(cells.ravel()).pvalue > 0.001
    assert stats.kstest([drawn(key, 0, 1)[0] for key in range(500)], "uniform").pvalue > 0.001


def test_noise_is_new_for_each_call_example_step_and_seed():
    def twice(batch):
        return torch.stack([batch.noise(), batch.noise()])

    found = np.stack([seen_in_training(twice, seed=seed) for seed in (0, 1)])
    assert found.shape == (2, 3, 2, *X.shape)
    by_example = found.reshape(-1, X[0].size)
    assert len(np.unique(by_example, axis=0)) == len(by_example)
    np.testing.assert_equal(seen_in_training(twice, seed=1), found[1])


@pytest.mark.parametrize(("crop", "flip"), [(2, True), (1, False), (0, True)])
@pytest.mark.parametrize("shape", [IMAGE.shape, (IMAGE.size,)])
def test_each_crop_and_flip_is_equally_likely(crop, flip, shape):
    x = torch.tensor(np.stack([IMAGE.reshape(shape)] * 1000))
    found = Augmentation(IMAGE.shape, crop, flip)(ops, x, torch.tensor(5.0)).numpy()
    assert found.shape == x.shape
    counts = np.bincount([which_variant(k.reshape(IMAGE.shape), IMAGE, crop, flip) for k in found])
    assert len(counts) == (2 * crop + 1) ** 2 * (1 + flip)
    assert stats.chisquare(counts).pvalue > 0.001


def test_a_run_trains_on_crops_of_each_example_that_are_drawn_from_its_seed():
    def choices(seed):
        steps = seen_in_training(lambda batch: batch.x, crop=1, flip=True, seed=seed)
        pairs = (zip(step, X, strict=True) for step in steps)
        return [tuple(which_variant(*pair, 1, True) for pair in step) for step in pairs]

    assert len({*choices(0), *choices(1)}) == 6
    assert choices(0) == choices(0)
