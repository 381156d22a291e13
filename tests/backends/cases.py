"""Networks and examples that several test files use."""

from dataclasses import replace
from pathlib import Path

import numpy as np

import ibpbench as ib

REFERENCE = Path(__file__).parents[1] / "reference"


def two_layer_case(seed=0, width=23, dim=7, count=19, zeros=0.0):
    """A network, examples in [0, 1] of which a share is zero, and labels."""
    rng = np.random.default_rng(seed)
    x = rng.random((count, dim)) * (rng.random((count, dim)) >= zeros)
    return ib.TwoLayerNet.random(width, dim, seed), x, rng.choice([-1.0, 1.0], count)


def random_network(seed):
    """A seeded stack of random layers, with examples and labels."""
    rng = np.random.default_rng(seed)

    def pick(low, high, size=None):
        return rng.integers(low, high + 1, size).tolist()

    def bias(outputs):
        return rng.normal(size=outputs) if rng.random() < 0.7 else None

    input_shape = shape = (pick(1, 3), pick(6, 9), pick(6, 9))
    layers = [ib.Normalize(rng.random(shape[0]), 0.5 + rng.random(shape[0]))]
    for _ in range(pick(1, 3)):
        window, stride = [min(side, pick(1, 3)) for side in shape[1:]], pick(1, 2, 2)
        channels = int(rng.choice([2, 3, 17]))
        weight = rng.normal(size=(channels, shape[0], *window)) / 3
        conv = ib.Conv(weight, bias(channels), stride, pick(0, 1, 2))
        pools = [ib.MaxPool(window, stride), ib.AvgPool(window, stride)]
        layers += [rng.choice([conv, conv, *pools]), *[ib.ReLU()] * pick(0, 1)]
        shape = ib.Network(input_shape, [*layers, ib.Flatten()]).shapes[-2]
    outputs = pick(1, 4)
    layers += [ib.Flatten(), ib.Dense(rng.normal(size=(5, np.prod(shape))) / 3, bias(5)), ib.ReLU()]
    layers += [
        ib.Dense(rng.normal(size=(outputs, 5)), bias(outputs)),
        *[ib.ReLU()] * (seed % 5 == 4),
    ]
    y = rng.choice([-1, 1], 6) if outputs == 1 else rng.integers(0, outputs, 6)
    return ib.Network(input_shape, layers), rng.random((6, *input_shape)), y


def retiled(backend, monkeypatch, **sizes):
    """`backend`, cutting its work into blocks of other sizes."""
    usual = type(backend.runtime).tiling
    monkeypatch.setattr(
        backend.runtime, "tiling", lambda dim: replace(usual(backend.runtime, dim), **sizes)
    )
    return backend


def assert_close(found, expected, tolerance):
    """To within `tolerance` of the largest expected magnitude."""
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
