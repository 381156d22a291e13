"""What must hold for any network, on seeded random ones."""

import itertools

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.execution.interface import gpu_tiling
from ibpbench.backends.network.perturbation import Perturbation
from tests.backends.cases import assert_close, retiled, two_layer_case
from tests.backends.random_networks import random_network

REFERENCE = ib.get_backend("numpy")


def forward(net, x):
    return np.maximum(x @ net.w.T, 0) @ net.a / np.sqrt(net.width)


@pytest.mark.parametrize("seed", range(5))
def test_no_sampled_or_corner_point_leaves_the_bounds(backend, seed):
    net, x, y = two_layer_case(seed)
    rng = np.random.default_rng(seed)
    corners = np.array(list(itertools.product([0, 1], repeat=x.shape[1])))
    shares = np.vstack([corners, rng.random((200, x.shape[1]))])[:, None]

    width = rng.random(x.shape) * (rng.random(x.shape) > 0.3)  # some sides have none
    lower, upper = backend.bounds(net, x, x + width)
    outputs = forward(net, x + shares * width)
    assert (lower - 1e-12 <= outputs).all()
    assert (outputs <= upper + 1e-12).all()

    for clip in None, (0, 1):
        points = np.clip(x + 0.2 * (2 * shares - 1), *(clip or (None, None)))
        assert (backend.margins(net, x, y, eps=0.2, clip=clip) <= y * forward(net, points)).all()


@pytest.mark.parametrize("seed", range(10))
def test_no_point_leaves_the_bounds_of_a_random_architecture(backend, seed):
    net, x, y = random_network(seed)
    rng = np.random.default_rng(seed)
    shares = rng.uniform(-1, 1, (40, *x.shape))
    shares[:20] = np.sign(shares[:20])
    points = (x + 0.05 * shares).reshape(-1, *net.input_shape)

    lower, upper = backend.bounds(net, x - 0.05, x + 0.05)
    outputs = REFERENCE.bounds(net, points, points)[0].reshape(40, *lower.shape)
    assert (lower - 1e-12 <= outputs).all()
    assert (outputs <= upper + 1e-12).all()
    assert_close([lower, upper], REFERENCE.bounds(net, x - 0.05, x + 0.05), 1e-12)

    margins = backend.margins(net, x, y, eps=0.05)
    reached = REFERENCE.margins(net, points, np.tile(y, 40), eps=0).reshape(40, -1)
    assert (margins <= reached + 1e-12).all()
    assert_close(margins, REFERENCE.margins(net, x, y, eps=0.05), 1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_gradients_of_a_random_architecture_match_differences_of_the_reference(framework, seed):
    net, x, y = random_network(seed)
    rng = np.random.default_rng(seed)
    direction = [rng.normal(size=array.shape) for array in net.parameters]

    def loss(distance):
        pairs = zip(net.parameters, direction, strict=True)
        moved = net.with_parameters([array + distance * step for array, step in pairs])
        margins = REFERENCE.rival_margins(moved, x, y, Perturbation(0.01))[0]
        return np.log1p(np.exp(-margins).sum(axis=1)).sum()

    found, grads = framework.loss_and_grad(net, x, y, eps=0.01)
    assert found == pytest.approx(loss(0), rel=1e-12)
    slope = sum(map(np.vdot, grads, direction))
    assert slope == pytest.approx((loss(1e-7) - loss(-1e-7)) / 2e-7, rel=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_zero_radius_is_the_plain_forward_pass(backend, seed):
    net, x, y = two_layer_case(seed)
    assert_close(backend.margins(net, x, y, eps=0), y * forward(net, x), 1e-14)
    assert_close(backend.bounds(net, x, x), [forward(net, x)] * 2, 1e-14)


@pytest.mark.parametrize("seed", range(3))
def test_margins_fall_as_the_radius_grows(backend, seed):
    net, x, y = two_layer_case(seed)
    margins = [backend.margins(net, x, y, eps=eps) for eps in (0, 0.001, 0.01, 0.1, 1)]
    assert (np.diff(margins, axis=0) < 0).all()


def every_result(backend, net, x, y):
    data = ib.Dataset.from_labels(x, y, classes=[1, -1] if net.outputs == 1 else range(net.outputs))
    recipes = [
        ib.Recipe(eps=0.02, epochs=2, lr=0.1, batch_size=5, eval_every=2),
        ib.Recipe(eps=0.02, epochs=2, lr=0.1, batch_size=None, momentum=0.9, eval_every=2),
    ]
    return [
        backend.bounds(net, x - 0.02, x + 0.02),
        backend.margins(net, x, y, eps=0.02),
        backend.loss_and_grad(net, x, y, eps=0.02)[1][0],
        backend.gram(net, x, y, eps=0.02),
        *(ib.train(net, data, recipe, backend=backend).net.parameters[0] for recipe in recipes),
    ]


TILINGS = {
    "tiny": {"neurons": 5, "examples": 4, "gram_neurons": 11, "gram_examples": 7},
    "uneven": {"neurons": 128, "examples": 16, "gram_neurons": 64, "gram_examples": 18},
    "a GPU's": vars(gpu_tiling(7, total_bytes=80 * 10**9)),
}


@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 2e-5)])
@pytest.mark.parametrize("name", ["torch", "jax"])
def test_results_do_not_depend_on_the_tiling(name, dtype, tolerance, tiling, monkeypatch):
    case = two_layer_case(width=301, dim=20, count=20, zeros=0.7)  # this selects sparse kernels
    case[1][:, 3:9] = 0
    backend = retiled(ib.get_backend(name, dtype=dtype), monkeypatch, **TILINGS[tiling])
    results = every_result(backend, *case), every_result(REFERENCE, *case)
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, tolerance)


def test_general_networks_do_not_depend_on_the_workspace(framework, monkeypatch):
    case = two_layer_case(count=10)
    case = case[0].as_network(), *case[1:]
    whole = every_result(framework, *case)
    blocked = every_result(retiled(framework, monkeypatch, workspace=8 * 8 * 54 * 4), *case)
    for found, expected in zip(blocked, whole, strict=True):
        assert_close(found, expected, 1e-12)


def test_the_two_layer_network_as_a_general_one_gives_the_tuned_results(framework):
    net, x, y = two_layer_case(count=10)
    net = ib.TwoLayerNet(net.w * (np.abs(net.w) > 0.2), net.a)
    results = every_result(framework, net.as_network(), x, y), every_result(framework, net, x, y)
    for general, tuned in zip(*results, strict=True):
        assert_close(general, tuned, 1e-12)


def test_clipped_gradients_and_training_match_the_reference(framework):
    net, x, y = two_layer_case(zeros=0.3)
    recipe = ib.Recipe(eps=0.1, clip=(0, 1), epochs=3, batch_size=8, lr=1)
    gram, trained = zip(
        *(
            (
                b.gram(net, x, y, eps=0.1, clip=(0, 1)),
                ib.train(net, ib.Dataset(x, y), recipe, backend=b),
            )
            for b in (framework, REFERENCE)
        ),
        strict=True,
    )
    assert_close(*gram, 1e-12)
    assert_close(trained[0].net.w, trained[1].net.w, 1e-12)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_the_gram_matrix_is_symmetric_and_finite_with_an_all_zero_example(name):
    net, x, y = two_layer_case(width=300, zeros=0.7)
    x[3] = 0
    gram = ib.get_backend(name).gram(net, x, y, eps=0.01)
    assert (gram == gram.T).all()
    assert np.linalg.eigvalsh(gram.astype(float)).min() > -1e-5


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_data_of_nothing_but_zeros(name):
    net, x, y = two_layer_case(width=300, zeros=1)
    results = every_result(ib.get_backend(name), net, x, y), every_result(REFERENCE, net, x, y)
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 2e-5)
