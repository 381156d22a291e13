"""The bounds on a framework's own arrays: their values, and what they refuse."""

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import ibpbench as ib

RNG, NUMPY = np.random.default_rng(0), ib.get_backend("numpy")
X = RNG.random((4, 3, 2, 2), np.float32)
ONE = ib.TwoLayerNet.random(5, 12)
THREE = ib.Network((3, 2, 2), [ib.Flatten(), ib.Dense(RNG.normal(size=(3, 12)))])
CASES = [(ONE, np.array([1, -1, -1, 1])), (THREE, np.array([2, 0, 1, 2]))]


@pytest.fixture(params=["torch", "jax"])
def name(request):
    return request.param


def native(name, *arrays):
    return map(torch.tensor if name == "torch" else jax.numpy.asarray, arrays)


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
@pytest.mark.parametrize(("net", "y"), CASES)
def test_margins_match_the_reference_for_labels_of_any_dtype(name, net, y, dtype):
    model = ib.get_backend(name).differentiable(net)
    found = model.margins(model.params, *native(name, X - 0.1, X + 0.1, y.astype(dtype)))
    assert_allclose(np.asarray(found), NUMPY.rival_margins(net, X, y, radii=[0.1])[0], atol=1e-5)


@pytest.mark.parametrize(("net", "y"), CASES)
def test_labels_may_be_traced(name, net, y):
    model = ib.get_backend(name).differentiable(net)
    vmap = torch.vmap if name == "torch" else jax.vmap
    margins = vmap(lambda x, y: model.margins(model.params, x - 0.1, x + 0.1, y))
    found = np.asarray(margins(*native(name, X[:, None], y[:, None])))[:, 0]
    assert_allclose(found, NUMPY.rival_margins(net, X, y, radii=[0.1])[0], atol=1e-5)
    with pytest.raises(ib.InputError, match=r"must have shape \(4,\)"):
        margins(*native(name, X[None], y[None, :1]))


@pytest.mark.parametrize(
    ("net", "lower", "y", "cause"),
    [
        (ONE, X, [0, 1, 1, 0], r"labels \+1 and -1, but y\[0\] is 0"),
        (THREE, X, [1, -1, 1, 1], r"labels 0 to 2, but y\[1\] is -1"),
        (THREE, X, [0, 1, 2, 3], r"y\[3\] is 3"),
        (THREE, X, [0], r"must have shape \(4,\)"),
        (THREE, X[:1], [0], "lower has 1 examples, but upper has 4"),
        (THREE, np.moveaxis(X, 1, -1), [0] * 4, r"\(4, 2, 2, 3\), but the network takes"),
    ],
)
def test_what_would_be_misread_is_refused(name, net, lower, y, cause):
    model = ib.get_backend(name).differentiable(net)
    with pytest.raises(ib.InputError, match=cause):
        model.margins(model.params, *native(name, lower, X, np.array(y)))
