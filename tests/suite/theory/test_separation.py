import math

import numpy as np
import pytest
from scipy.optimize import linprog

from ibpbench.datasets.load import load_dataset
from ibpbench.suite.theory import separation, separation_radius
from ibpbench.suite.theory.separation import closest_pair, pair_radii

KINDS = {
    "positive": lambda rng, shape: rng.random(shape),
    "negative": lambda rng, shape: -rng.random(shape),
    "signed": lambda rng, shape: rng.standard_normal(shape),
    "sparse": lambda rng, shape: rng.random(shape) * (rng.random(shape) < 0.5),
    "ties": lambda rng, shape: rng.integers(-2, 3, shape).astype(float),
    "uneven": lambda rng, shape: rng.standard_normal(shape) * np.logspace(-1, 1, shape[1]),
}


def linear_program(first, second):
    """The least t with -t ≤ α g first - (1 - α) second ≤ t, over α in [0, 1] and g = ±1."""
    values = []
    for sign in (1, -1):
        slopes = sign * first + second
        rows = np.column_stack([np.concatenate([slopes, -slopes]), -np.ones(2 * len(first))])
        limits = np.concatenate([second, -second])
        values.append(linprog([0, 1], rows, limits, bounds=[(0, 1), (0, None)]).fun)
    return min(values)


@pytest.mark.parametrize("kind", KINDS)
def test_random_pairs_match_a_linear_program(kind):
    rng = np.random.default_rng(0)
    for dim in [1, 2, 3, 8, 40] * 6:
        x = KINDS[kind](rng, (2, dim))
        assert separation_radius(x) == pytest.approx(linear_program(*x), abs=1e-10)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dim", [3, 30])
def test_the_screen_and_the_blocks_lose_no_pair(kind, dim, monkeypatch):
    monkeypatch.setattr(separation, "_SCREEN_SIDE", 17)
    monkeypatch.setattr(separation, "_SOLVE_VALUES", 1000)
    x = KINDS[kind](np.random.default_rng(1), (60, dim))
    rows, columns = np.triu_indices(len(x), 1)
    least = min(pair_radii(sign * x[rows], x[columns]).min() for sign in (1, -1))
    radius, pair = closest_pair(x)
    assert radius == pytest.approx(least, abs=1e-14)
    assert radius == pytest.approx(linear_program(*x[list(pair)]), abs=1e-10)


@pytest.mark.parametrize("count", [128, 512])
def test_mnist(count):
    radius = separation_radius(load_dataset("mnist-2v5", limit=count).x)
    assert type(radius) is float
    assert radius == pytest.approx(0.342594204701, abs=1e-12)


@pytest.mark.parametrize("factor", [0, 1, 0.3, -7])
def test_a_multiple_of_another_example_leaves_no_radius(factor):
    x = np.random.default_rng(0).random((5, 9))
    radius, pair = closest_pair(np.vstack([x, factor * x[0]]))
    assert radius == 0
    assert pair == (0, 5) or (factor == 0 and 5 in pair)


def test_one_example_has_no_limit():
    assert closest_pair([[1, 2]]) == (math.inf, None)
