"""The bounds on a framework's own arrays: their values, and what they refuse."""

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import ibpbench as ib
from ibpbench.backends.network.perturbation import Perturbation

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
    assert_allclose(
        np.asarray(found), NUMPY.rival_margins(net, X, y, Perturbation(0.1))[0], atol=1e-5
    )


@pytest.mark.parametrize(("net", "y"), CASES)
def test_labels_may_be_traced(name, net, y):
    model = ib.get_backend(name).differentiable(net)
    vmap = torch.vmap if name == "torch" else jax.vmap
    margins = vmap(lambda x, y: model.margins(model.params, x - 0.1, x + 0.1, y))
    found = np.asarray(margins(*native(name, X[:, None], y[:, None])))[:, 0]
    assert_allclose(found, NUMPY.rival_margins(net, X, y, Perturbation(0.1))[0], atol=1e-5)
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


@pytest.mark.parametrize(
    ("net", "wrong"), [(ONE, 0), (ONE, 3), (THREE, -1), (THREE, 3), (THREE, 0.5)]
)
def test_a_traced_label_that_the_network_cannot_have_spoils_the_loss_and_its_gradient(net, wrong):
    model, y = ib.get_backend("jax").differentiable(net), np.array([1, wrong, 1, 1])
    margins = jax.jit(lambda params, y: model.margins(params, X, X, y))
    assert np.isnan(margins(model.params, y)).all(axis=1).tolist() == [False, True, False, False]
    (gradient, *_) = jax.grad(lambda params: margins(params, y).sum())(model.params)
    assert np.isnan(gradient).any()


def test_batch_norm_trains_as_in_torch_and_its_statistics_are_kept(name):
    hidden, head = ib.Dense(RNG.normal(size=(5, 12))), ib.Dense(RNG.normal(size=(3, 5)))
    net = ib.Network((3, 2, 2), [ib.Flatten(), hidden, ib.BatchNorm(), ib.ReLU(), head])
    module, model = ib.to_torch(net).float().train(), ib.get_backend(name).differentiable(net)
    module[2].momentum = 1.0
    expected = module(torch.tensor(X)).detach()
    x, other = native(name, X, X[:2] * 2)
    assert_allclose(model.outputs(model.params, x, training=True), expected, atol=1e-4)
    lower, _ = model.bounds(model.params, x[:1], x[:1], training=x)
    assert_allclose(lower, expected[:1], atol=1e-4)
    assert not np.allclose(model.outputs(model.params, x, training=other), expected, atol=0.1)
    norm = model.network(model.params, x).layers[2]
    assert_allclose(
        [norm.mean, norm.variance], [module[2].running_mean, module[2].running_var], 1e-4
    )


def test_crown_ibp_has_the_reference_s_values_and_its_slope(framework):
    weights = RNG.normal(size=(6, 12)), RNG.normal(size=(3, 6))
    net = ib.Network((12,), [ib.Dense(weights[0]), ib.ReLU(), ib.Dense(weights[1])])
    box, y = Perturbation(0.2).box(X.astype(float)), np.array([2, 0, 1, 2])

    def expected(step):
        moved = net.with_parameters([weights[0] + step, weights[1]])
        return NUMPY.rival_margins(moved, X.astype(float), y, Perturbation(0.2), bound="crown-ibp")

    with jax.enable_x64(True):
        model, (lower, upper, labels) = (
            framework.differentiable(net),
            native(framework.name, *box, y),
        )
        found = model.bounds(model.params, lower, upper, bound="crown-ibp")
        assert_allclose(found, NUMPY.bounds(net, *box, bound="crown-ibp"), atol=1e-12)
        grad = torch.func.grad if framework.name == "torch" else jax.grad
        slopes = grad(lambda p: model.margins(p, lower, upper, labels, bound="crown-ibp").sum())
        slope = float(slopes(model.params)[0].sum())
    assert slope == pytest.approx((expected(1e-6) - expected(-1e-6)).sum() / 2e-6, rel=1e-6)
    with pytest.raises(ib.InputError, match="crown-ibp"):
        model.bounds(model.params, lower, upper, bound="crown")


def test_jax_compiles_a_few_kernels_and_not_each_operation(caplog):
    layers = [{"type": "conv", "channels": 5, "kernel": 2}, {"type": "batchnorm"}, {"type": "relu"}]
    data, backend = ib.Dataset.from_labels(X, [0, 1, 2, 0]), ib.get_backend("jax")
    net = ib.build_network([*layers, {"type": "flatten"}, {"type": "dense"}], data)
    model, (x, y) = backend.differentiable(net), native("jax", X, data.labels)
    with jax.log_compiles():
        for compute in backend.margins, backend.loss_and_grad, backend.gram:
            compute(net, X, data.labels, eps=0.1, clip=(0, 1))
        model.margins(model.params, x, x, y, training=x)
    assert 0 < caplog.text.count("Finished XLA compilation") <= 8
