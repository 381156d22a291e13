import numpy as np
import pytest

from ibpbench.datasets.load import load_splits
from ibpbench.datasets.synthetic import MAX_EPS, synthetic
from ibpbench.errors import InputError


def test_both_splits_satisfy_the_theorems_assumptions():
    train, test = load_splits("synthetic")
    assert (train.x.shape, test.x.shape) == ((256, 16), (128, 16))
    x = np.vstack([train.x, test.x])
    assert MAX_EPS <= x.min() < x.max() <= 1
    for i, a in enumerate(x[:-1]):
        b = x[i + 1 :]
        cross, total = a[:, None] * b[:, None, :], a + b
        radii = (cross - cross.transpose(0, 2, 1)) / (total[:, :, None] + total[:, None, :])
        assert radii.max(axis=(1, 2)).min() > MAX_EPS


@pytest.mark.parametrize("dim", [2, 5])
def test_a_linear_function_with_no_bias_certifies_every_example(dim):
    data = synthetic(500, dim, seed=3)
    assert (data.y * (data.x[:, 0] - data.x[:, 1]) > 2 * MAX_EPS).all()
    assert data.y.sum() == 0


def test_the_seed_decides_the_examples():
    assert synthetic(9, 3, 1).digest == synthetic(9, 3, 1).digest != synthetic(9, 3, 2).digest


def test_one_dimension_is_refused_since_all_its_points_are_parallel():
    with pytest.raises(InputError, match="dim"):
        synthetic(9, 1)
