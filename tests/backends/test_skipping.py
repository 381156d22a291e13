"""Steps of the two-layer network that leave out the neurons which a batch does not move."""

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.compute.optimizers import Optimizer
from ibpbench.backends.execution.steps import Steps
from ibpbench.backends.trainer import Trainer
from ibpbench.backends.two_layer import model as two_layer
from ibpbench.backends.two_layer.moved import moved_neurons
from ibpbench.suite.check.operations import operations
from tests.backends.cases import assert_close, retiled, two_layer_case

EPS = 0.01
pytestmark = pytest.mark.parametrize("name", ["torch", "jax"])


@pytest.fixture
def searches(monkeypatch):
    """What each search found: the number of moved neurons, or None for too many."""
    found = []

    def search(gates):
        moved = moved_neurons(gates)
        found.append(None if moved is None else len(moved))
        return moved

    monkeypatch.setattr(two_layer, "moved_neurons", search)
    return found


def leaning_case(zeros=0.7):
    """Four runs of up to 256 neurons, of which the first is fresh and the third never moves."""
    net, x, y = two_layer_case(width=1000, dim=40, count=96, zeros=zeros)
    leaning = np.random.default_rng(1).uniform(0, 8, net.width)
    leaning[:256], leaning[512:768] = 0, 50
    return ib.TwoLayerNet(net.w - leaning[:, None], net.a), x, y


def trained(backend, case, *calls, optimizer="sgd"):
    trainer = Trainer(backend, *case, Optimizer(optimizer))
    for count in calls:
        trainer.advance(Steps.constant(count, eps=EPS, lr=30, order=np.arange(16 * count) % 96))
    return trainer.network()


@pytest.mark.parametrize("optimizer", ["sgd", "proximal"])
@pytest.mark.parametrize(
    ("dtype", "zeros", "tolerance"),
    [("float64", 0.7, 1e-12), ("float32", 0.7, 2e-5), ("float32", 0.3, 2e-5)],
)
def test_tiles_of_every_kind_match_the_reference(
    monkeypatch, searches, name, dtype, zeros, tolerance, optimizer
):
    monkeypatch.setattr(two_layer, "SEARCHED_NEURONS", 256)
    backend, case = (
        retiled(ib.get_backend(name, dtype=dtype), monkeypatch, neurons=128),
        leaning_case(zeros),
    )
    found = trained(backend, case, 6, optimizer=optimizer).w
    expected = trained(ib.get_backend("numpy"), case, 6, optimizer=optimizer).w
    start = case[0].w.astype(dtype)
    assert {None, 0} < set(searches)
    assert_close(found - start, expected - case[0].w, tolerance)
    still = (expected == case[0].w).all(axis=1)
    assert 256 < still.sum() < 744
    np.testing.assert_array_equal(found[still], start[still])


def test_a_resumed_run_is_the_same_to_the_bit(monkeypatch, searches, name):
    monkeypatch.setattr(two_layer, "SEARCHED_NEURONS", 256)
    backend, case = retiled(ib.get_backend(name), monkeypatch, neurons=128), leaning_case()
    resumed = trained(backend, (trained(backend, case, 12), *case[1:]), 12)
    np.testing.assert_array_equal(resumed.w, trained(backend, case, 12, 12).w)
    assert any(searches)


def test_the_norms_of_a_skipping_step_are_found_once_a_call(monkeypatch, name):
    backend, (net, x, y) = ib.get_backend(name), leaning_case()
    trainer = Trainer(backend, ib.TwoLayerNet(net.w[256:], net.a[256:]), x, y, Optimizer())
    steps = Steps.constant(6, eps=EPS, lr=1, order=np.arange(96))
    trainer.compile(steps)
    kernels, calls = type(trainer._model._kernels), []
    right = kernels.norms
    monkeypatch.setattr(kernels, "norms", lambda *args: calls.append(1) or right(*args))
    trainer.advance(steps)
    trainer.advance(steps)
    assert len(calls) == 2 * len(trainer._model.fixed)


@pytest.mark.parametrize(("problem", "skips"), [("shut gates", True), ("MNIST", False)])
@pytest.mark.parametrize("operation", ["IBP step", "an epoch in one call"])
def test_check_takes_both_ways(searches, name, problem, skips, operation):
    (chosen,) = (o for o in operations() if (o.problem, o.name) == (problem, operation))
    list(chosen.compute(ib.get_backend(name)))
    assert {bool(found) for found in searches} == {skips}
