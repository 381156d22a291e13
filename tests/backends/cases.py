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
