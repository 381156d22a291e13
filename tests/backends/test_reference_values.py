"""Every backend against values from an independent tool, and against cases worked by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ibpbench as ib
from tests.backends.cases import REFERENCE

TWO_LAYER = dict(np.load(REFERENCE / "two_layer.npz"))
EXACT = {"rtol": 0, "atol": 1e-10}


@pytest.mark.parametrize("radius", range(3))
def test_two_layer_network(backend, radius):
    net, x, y = ib.TwoLayerNet(TWO_LAYER["w"], TWO_LAYER["a"]), TWO_LAYER["x"], TWO_LAYER["y"]
    eps = TWO_LAYER["eps"][radius]
    loss, (grad,) = backend.loss_and_grad(net, x, y, eps=eps)
    recipe = ib.Recipe(eps=eps, epochs=20, batch_size=None, lr=0.5, eval_every=20)
    lower, upper = backend.bounds(net, x - eps, x + eps)
    assert_allclose(np.where(y > 0, lower, -upper), TWO_LAYER["margins"][radius], **EXACT)
    found = {
        "margins": backend.margins(net, x, y, eps=eps),
        "margins_clipped": backend.margins(net, x, y, eps=eps, clip=(0, 1)),
        "loss": loss,
        "grad": grad,
        "gram": backend.gram(net, x, y, eps=eps),
        "w_after": ib.train(net, ib.Dataset(x, y), recipe, backend=backend).net.w,
    }
    for name, value in found.items():
        assert_allclose(value, TWO_LAYER[name][radius], **EXACT, err_msg=name)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_deep_network(backend, name):
    saved = np.load(REFERENCE / f"{name}.npz")
    layers = []
    for index in range(3 if name == "mlp" else 4):
        weight, bias = saved[f"weight{index}"], saved[f"bias{index}"]
        if weight.ndim == 4:
            layers += [ib.Conv(weight, bias, stride=2, padding=1), ib.ReLU()]
        else:
            layers += [ib.Flatten(), ib.Dense(weight, bias), ib.ReLU()]
    net, x, eps = ib.Network((1, 28, 28), layers[:-1]), saved["x"], saved["eps"]

    lower, upper = backend.bounds(net, (x - eps).clip(0, 1), (x + eps).clip(0, 1))
    assert_allclose(lower, saved["lower"], **EXACT)
    assert_allclose(upper, saved["upper"], **EXACT)
    assert_allclose(backend.bounds(net, x, x), [saved["logits"]] * 2, **EXACT)
    margins = backend.margins(net, x, saved["y"], eps=eps, clip=(0, 1))
    assert_allclose(margins, saved["margins"], **EXACT)


@pytest.mark.parametrize("name", ["linear_plain", "linear_residual"])
def test_imported_network(backend, name):
    net, saved = ib.load_model(REFERENCE / f"{name}.onnx"), np.load(REFERENCE / f"{name}.npz")
    x, y, box = saved["x"], saved["y"], {"eps": saved["eps"], "clip": (0, 1)}
    assert_allclose(backend.bounds(net, x, x), [saved["logits"]] * 2, **EXACT)
    assert_allclose(backend.margins(net, x, y, **box), saved["ibp"], **EXACT)
    linear = backend.margins(net, x, y, **box, bound="crown-ibp")
    assert_allclose(linear, saved["crown_ibp"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["linear_plain", "linear_residual"])
def test_crown(framework, name):
    net, saved = ib.load_model(REFERENCE / f"{name}.onnx"), np.load(REFERENCE / f"{name}.npz")
    box = {"eps": saved["eps"], "clip": (0, 1)}
    margins = framework.margins(net, saved["x"], saved["y"], **box, bound="crown")
    assert_allclose(margins, saved["crown"], rtol=0, atol=1e-9)


def test_a_neuron_that_opposes_the_label_is_subtracted(backend):
    # At x = (1, 1) and ε = 0.5 the first neuron is at least 3 - 1.5, the second at most 1 + 0.5.
    net = ib.TwoLayerNet([[2.0, 1.0], [1.0, 0.0]], [1, -1])
    margins = backend.margins(net, [[1, 1], [1, 1]], [1, -1], eps=0.5)
    assert_allclose(margins * np.sqrt(2), [1.5 - 1.5, 0.5 - 4.5], atol=1e-15)


@pytest.mark.parametrize("general", [False, True])
def test_derivatives_at_kinks_are_zero(framework, general):
    # The first neuron has a zero weight on a zero input. The second is exactly at its ReLU's kink.
    net = ib.TwoLayerNet([[2.0, 0.0], [1.0, 3.0]], [1, 1])
    net = net.as_network() if general else net
    _, (grad,) = framework.loss_and_grad(net, [[1.0, 0.0]], [1], eps=0.25)
    pull = 1 / (1 + np.exp(1.5 / np.sqrt(2))) / np.sqrt(2)
    assert_allclose(grad, [[-0.75 * pull, 0], [0, 0]], rtol=1e-14, atol=0)


def test_a_zero_weight_on_an_unused_feature_stays_exactly_zero(backend):
    rng = np.random.default_rng(0)
    x, w = rng.random((40, 5)) * [1, 1, 1, 1, 0], rng.normal(size=(9, 5)) * [1, 1, 1, 1, 0]
    net, data = ib.TwoLayerNet(w, np.ones(9)), ib.Dataset(x, rng.choice([-1, 1], 40))
    run = ib.train(net, data, ib.Recipe(eps=0.01, epochs=2, batch_size=10, lr=1), backend=backend)
    assert not run.net.w[:, -1].any()


def test_the_class_difference_is_folded_into_the_last_layer(backend):
    # Both logits follow the same uncertain unit, so their difference is certain.
    net = ib.Network(1, [ib.Dense([[1.0], [1.0]], [1.0, 0.0])])
    assert backend.margins(net, [[0.0]], [0], eps=5).tolist() == [1]


def test_huge_losses_do_not_overflow(backend):
    net = ib.TwoLayerNet([[1e4]], [1])
    loss, (grad,) = backend.loss_and_grad(net, [[1.0], [1.0]], [-1, 1], eps=0.5)
    assert (loss, grad.item()) == (15000, 1.5)
