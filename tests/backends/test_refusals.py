"""Bad input is refused with its cause."""

import re
import sys

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.machine import memory
from tests.backends.cases import two_layer_case

NET, X, Y = two_layer_case(dim=4, count=3)
THREE_CLASSES = ib.Network(4, [ib.Dense(np.ones((3, 4)))])
NAN = np.where(np.eye(3, 4), np.nan, X)


@pytest.mark.parametrize("operation", ["margins", "loss_and_grad", "gram"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": X[:, :3]}, r"shape \(3, 3\), but the network takes \(n, 4\)"),
        ({"x": X[0]}, r"shape \(4,\)"),
        ({"x": X[:0], "y": []}, "no examples"),
        ({"x": NAN}, r"NaN or infinity, first at \[0, 0\]"),
        ({"x": [["a"] * 4] * 3}, "real numbers"),
        ({"y": Y[:2]}, r"must have shape \(3,\)"),
        ({"y": [0, 1, 1]}, r"labels \+1 and -1, but y\[0\] is 0"),
        ({"net": THREE_CLASSES, "y": [0, -1, 1]}, r"labels 0 to 2, but y\[1\] is -1"),
        ({"net": THREE_CLASSES, "y": [0, 3, 1]}, r"y\[1\] is 3"),
        ({"net": THREE_CLASSES, "y": [0, 0.5, 1]}, r"y\[1\] is 0.5"),
        ({"net": "net"}, "TwoLayerNet or a Network, not str"),
        ({"eps": -0.1}, "eps must be a finite number that is not negative"),
        ({"eps": np.nan}, "eps must be a finite"),
        ({"clip": (1, 0)}, "low < high"),
        ({"clip": (0, 0.1)}, "outside the clip range"),
    ],
)
def test_operations(operation, change, cause):
    with pytest.raises(ib.InputError, match=cause):
        getattr(ib.get_backend(), operation)(**{"net": NET, "x": X, "y": Y, "eps": 0.1} | change)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ib.TwoLayerNet.random(0, 4), "width must be a whole number of at least 1"),
        (lambda: ib.TwoLayerNet.random(10**12, 784), r"needs [\d,.]+ GB of memory"),
        (lambda: ib.TwoLayerNet(NAN, [1, 1, 1]), "w must be finite"),
        (lambda: ib.TwoLayerNet(X, [1, 1]), r"a must have shape \(3,\)"),
        (lambda: ib.TwoLayerNet(X, [1, 0.5, 1]), r"only \+1 and -1"),
        (lambda: ib.get_backend("troch"), "did you mean 'torch'"),
        (lambda: ib.get_backend("torch", "gpu"), "unknown device 'gpu'"),
        (lambda: ib.get_backend("torch", dtype="float16"), "unknown dtype"),
        (lambda: ib.get_backend("numpy", dtype="float32"), "dtype for the numpy backend"),
        (lambda: ib.get_backend("numpy", "cuda"), "CPU only"),
        (lambda: ib.get_backend("torch", "cuda:99"), "'cuda:99' is not available"),
        (lambda: ib.get_backend("jax", "cuda:99"), "'cuda:99' is not available"),
        (lambda: ib.get_backend().bounds(NET, X, X - 1), "lower exceeds upper in example 0"),
        (lambda: ib.get_backend().bounds(NET, X, X[:2]), r"upper has shape \(2, 4\)"),
        (lambda: ib.get_backend("numpy").gram(THREE_CLASSES, X, [0] * 3, eps=0), "torch or jax"),
        (lambda: ib.get_backend("numpy").differentiable(NET), "torch or jax"),
        (lambda: ib.get_backend().differentiable("net"), "TwoLayerNet or a Network, not str"),
        (lambda: ib.Network(4, ib.Dense(X)), "layers must be a list of layers, not Dense"),
        (lambda: ib.Network(4, [ib.Dense(X, frozen="no")]), "frozen must be true or false"),
        (lambda: ib.build_network("mlp", X, width=2), "data must be a Dataset, not ndarray"),
        (
            lambda: ib.gradient_flow(NET, ib.Dataset(X, Y), eps=0, time=1, backend="torch"),
            "backend must be what get_backend returns, not str",
        ),
    ],
)
def test_networks_and_backends(make, cause):
    with pytest.raises(ib.InputError, match=cause):
        make()


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([ib.Dense(np.ones((2, 50)))], r"layer 0 \(Dense\).*put a Flatten before it"),
        (
            [ib.Flatten(), ib.Dense(np.ones((2, 49)))],
            r"layer 1 \(Dense\).*49 inputs but is given 50",
        ),
        ([ib.Flatten(), ib.Dense(np.ones((2, 50)), np.ones(3))], r"bias must have shape \(2,\)"),
        ([ib.Conv(np.ones((4, 3, 2, 2)))], r"layer 0 \(Conv\).*3 channels but is given 2"),
        ([ib.Conv(np.ones((4, 2, 6, 2)))], "window does not fit"),
        ([ib.Conv(np.ones((4, 2, 2, 2)), stride=0)], "stride must be a whole number"),
        ([ib.Flatten(), ib.MaxPool(2)], r"layer 1 \(MaxPool\).*takes an image"),
        ([ib.Normalize([0, 0, 0], 1)], "3 values for 2 channels"),
        ([ib.Normalize(0, [1, 0])], "std must be positive"),
        ([ib.ReLU], "layer 0 is .*, which is not a layer"),
        ([ib.ReLU()], "must end in a vector"),
    ],
)
def test_layers_that_do_not_fit_are_named(layers, cause):
    with pytest.raises(ib.InputError, match=cause):
        ib.Network((2, 5, 5), layers)


def test_a_missing_framework_is_not_replaced_by_another(monkeypatch):
    for module in [name for name in sys.modules if name.startswith("ibpbench.backends.jax")]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.delattr("ibpbench.backends.jax", raising=False)
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ib.InputError, match="jax backend cannot be imported"):
        ib.get_backend("jax")


def test_a_gram_matrix_that_cannot_fit_is_refused_with_its_size():
    net, x = ib.TwoLayerNet.random(2, 1), np.ones((2_000_000, 1))
    with pytest.raises(ib.InputError, match=r"needs 32,000\.\d GB.*subset"):
        ib.get_backend().gram(net, x, x[:, 0], eps=0)


def test_a_run_that_cannot_fit_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 10**6)
    with pytest.raises(ib.InputError, match=r"needs \d+ MB of memory, and 1 MB is free"):
        ib.train(NET, ib.Dataset(X, Y), ib.Recipe(), backend=ib.get_backend())


def test_a_run_needs_room_for_its_weights_and_its_result_beside_the_start(monkeypatch):
    net, data = ib.TwoLayerNet.random(2500, 1000), ib.Dataset(np.ones((2, 1000)), [1, -1])
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 0)
    with pytest.raises(ib.InputError, match="needs 420 MB"):  # 400 to work in, and 10 for a copy
        ib.train(net, data, ib.Recipe(), backend=ib.get_backend("torch", "cpu"))


@pytest.mark.parametrize(
    ("name", "settings", "copies"),
    [
        ("torch", {"batch_size": None}, 2),
        ("torch", {"kappa": 1}, 4),
        ("torch", {"clip": (0, 1)}, 1),  # in closed form
        ("jax", {"clip": (0, 1)}, 4),
    ],
)
def test_a_step_that_stores_gradients_needs_room_for_them(monkeypatch, name, settings, copies):
    net, data = ib.TwoLayerNet.random(2500, 1000), ib.Dataset(np.ones((300, 1000)), np.ones(300))
    backend = ib.get_backend(name, "cpu")
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 0)

    def megabytes(**settings):
        with pytest.raises(ib.InputError) as refusal:
            ib.train(net, data, ib.Recipe(eps=0.01, **settings), backend=backend)
        return int(re.search(r"needs (\d+) MB", str(refusal.value))[1])

    assert megabytes(**settings) - megabytes() == 10 * (copies - 1)


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("net", [NET, NET.as_network()])
def test_the_wrong_number_of_trained_arrays_is_refused(net, count):
    with pytest.raises(ib.InputError, match=f"1 trained arrays?, but {count} were given"):
        net.with_parameters([NET.w] * count)


def test_images_of_another_layout_are_not_trained_on_scrambled():
    net = ib.Network((4, 4, 3), [ib.Flatten(), ib.Dense(np.ones((1, 48)))])
    images = ib.Dataset(np.zeros((2, 3, 4, 4)), [1, -1])
    with pytest.raises(ib.InputError, match="channels first, but the network takes"):
        ib.train(net, images, ib.Recipe(), backend=ib.get_backend())


def test_a_wholly_frozen_network_can_be_bounded_but_not_trained():
    net, backend = ib.Network(4, [ib.Dense(np.ones((1, 4)), frozen=True)]), ib.get_backend()
    assert backend.margins(net, np.ones((1, 4)), [1], eps=0.5).tolist() == [2]
    with pytest.raises(ib.InputError, match="frozen"):
        backend.loss_and_grad(net, X, Y, eps=0)


def test_tf32_is_refused_on_the_cpu():
    with pytest.raises(ib.InputError, match="tf32 needs float32 on a GPU"):
        ib.train(NET, ib.Dataset(X, Y), ib.Recipe(tf32=True), backend=ib.get_backend())
