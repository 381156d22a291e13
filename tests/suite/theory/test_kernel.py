import math

import numpy as np
import pytest

from ibpbench.backends.network.networks import TwoLayerNet
from ibpbench.backends.registry import BACKENDS, get_backend
from ibpbench.datasets.load import load_dataset
from ibpbench.datasets.synthetic import synthetic
from ibpbench.errors import InputError, UnavailableError
from ibpbench.suite.theory import infinite_gram, kernel, lambda0


@pytest.mark.parametrize(("count", "expected"), [(128, 5.211114646179), (512, 3.697278559588)])
def test_lambda0_of_mnist(count, expected):
    value = lambda0(load_dataset("mnist-2v5", limit=count).x)
    assert type(value) is float
    assert value == pytest.approx(expected, abs=1e-11)


def test_the_limit_by_hand():
    x = [[2, 0], [1, 1], [-1, 0], [0, 0]]
    expected = [[2, -3 / 4, 0, 0], [-3 / 4, 1, 1 / 8, 0], [0, 1 / 8, 1 / 2, 0], [0, 0, 0, 0]]
    np.testing.assert_allclose(infinite_gram(x, [1, -1, 1, 1]), expected, atol=1e-15)


def test_a_tiny_angle_keeps_its_digits():
    angle = 1e-9  # whose cosine rounds to 1
    x = [[1, 0], [math.cos(angle), math.sin(angle)]]
    assert lambda0(x) == pytest.approx(angle / math.tau, rel=1e-5)


def test_blocks_do_not_change_the_limit(monkeypatch):
    data = synthetic(23, dim=3)
    whole = infinite_gram(data.x, data.y)
    monkeypatch.setattr(kernel, "_BLOCK_VALUES", 5 * 23)
    blocked = infinite_gram(data.x, data.y)
    np.testing.assert_array_equal(blocked, blocked.T)
    np.testing.assert_allclose(blocked, whole, rtol=1e-13)


@pytest.mark.parametrize("count", [20, 300])  # one for each eigenvalue solver
@pytest.mark.parametrize("factor", [0, 1, 0.3])
def test_a_multiple_of_another_example_makes_lambda0_zero(count, factor):
    x = synthetic(count).x
    assert lambda0(x) == pytest.approx(np.linalg.eigvalsh(infinite_gram(x))[0], rel=1e-9)
    assert lambda0(np.vstack([x, factor * x[3]])) == 0


@pytest.mark.parametrize("name", BACKENDS)
def test_the_initial_gram_matrix_nears_the_limit_as_one_over_root_width(name):
    x = np.random.default_rng(0).standard_normal((24, 10))
    y, backend, widths = np.resize([1, -1], 24), get_backend(name), [32, 256, 2048]

    def distance(width, seed):
        gram = backend.gram(TwoLayerNet.random(width, 10, seed), x, y, eps=0)
        return np.linalg.norm(gram - infinite_gram(x, y))

    distances = [np.mean([distance(width, seed) for seed in range(4)]) for width in widths]
    assert np.polyfit(np.log(widths), np.log(distances), 1)[0] == pytest.approx(-0.5, abs=0.05)


def test_a_matrix_that_cannot_fit_is_refused_with_its_size_and_the_remedy():
    with pytest.raises(UnavailableError, match=r"needs 8,000.1 GB.*--limit N"):
        lambda0(np.ones((1_000_000, 1)))


@pytest.mark.parametrize(
    "x", [[1, 2], np.empty((0, 3)), [[math.nan]], [["a"]], [[1e200]], [[1e-200]]]
)
def test_wrong_examples_are_refused(x):
    with pytest.raises(InputError, match="x must"):
        lambda0(x)


@pytest.mark.parametrize("y", [[1], [0, 1]])
def test_wrong_labels_are_refused(y):
    with pytest.raises(InputError, match="y must"):
        infinite_gram(np.eye(2), y)
