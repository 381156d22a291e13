"""Training by the GPU's path gives the numbers that the CPU does."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

import ibpbench as ib
from ibpbench.backends.compute.optimizers import Optimizer
from ibpbench.backends.execution.steps import Steps
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.backends.trainer import Trainer
from ibpbench.datasets.synthetic import synthetic
from ibpbench.suite.flow.loop import FlowInProgress, FlowRecipe, integrate
from ibpbench.suite.training.loop import RunInProgress
from tests.backends.cases import assert_close, retiled, two_layer_case
from tests.backends.random_networks import random_network
from tests.rehearsal import graphs, rehearsal

NET, X, Y = two_layer_case()
DATA = ib.Dataset(X, Y)
# Standard, mixed and robust epochs, each with a short last batch.
RECIPE = ib.Recipe(eps=0.01, epochs=3, batch_size=8, lr=0.05, warmup=1, ramp=1, kappa=0.5)


@pytest.mark.parametrize(
    "rule", [Optimizer(), Optimizer(momentum=0.9), Optimizer("adam")], ids=repr
)
def test_a_deep_network_takes_the_cpus_steps(rule):
    """Only a graph can tell one layer from another. JAX's loop has `test_check`'s networks."""
    found = []
    with rehearsal():
        for device in "cuda", "cpu":
            backend = ib.get_backend("torch", device, "float64")
            trainer = Trainer(
                backend, *random_network(0), rule, perturbation=Perturbation(clip=(0, 1))
            )
            trainer.advance(Steps.constant(3, eps=0.01, lr=0.01, kappa=0.5, order=np.arange(6)))
            found.append(np.concatenate([array.ravel() for array in trainer.network().parameters]))
    assert_close(*found, 1e-10)


def test_the_optimiser_can_be_restored_between_calls_of_a_compiled_loop(rehearsed):
    found, steps = [], Steps.constant(3, eps=0.01, lr=0.05)
    for backend in rehearsed, ib.get_backend("numpy"):
        trainer = Trainer(backend, NET, X, Y, Optimizer("adam"))
        trainer.advance(steps)
        saved = trainer.optimizer_state()
        trainer.advance(steps)
        trainer.restore_optimizer(saved)
        trainer.advance(steps)
        found.append(trainer.network().w)
    assert_close(*found, 1e-10)


def test_a_resumed_run_ends_where_an_unbroken_one_does(rehearsed, monkeypatch):
    retiled(rehearsed, monkeypatch, neurons=12)
    recipe = replace(RECIPE, warmup=0, ramp=3, optimizer="adam", grad_clip=0.1)
    unbroken = RunInProgress(NET, DATA, recipe, backend=rehearsed)
    checkpoints = [unbroken.checkpoint() for _ in unbroken.epochs()]
    resumed = RunInProgress(checkpoints[0], DATA, recipe, backend=rehearsed)
    assert list(resumed.epochs()) == [2, 3]
    np.testing.assert_equal(resumed.result().net.w, unbroken.result().net.w)


def test_the_flow_matches_the_reference(rehearsed):
    found, expected = (
        ib.gradient_flow(NET, DATA, backend=backend, eps=0.01, time=0.5, evaluations=2)
        for backend in (rehearsed, ib.get_backend("numpy"))
    )
    assert_close(found.net.w, expected.net.w, 1e-10)


def test_a_flow_that_leaves_examples_out_matches_the_reference_and_resumes(rehearsed):
    alike, net = synthetic(180, dim=8), ib.TwoLayerNet.random(24, 8, seed=1)
    data = ib.Dataset(alike.x * np.linspace(0.5, 5, 180)[:, None], alike.y)
    recipe = FlowRecipe(eps=0.01, time=1, evaluations=1)
    flow = FlowInProgress(net, data, recipe, backend=rehearsed)
    checkpoints, run = [flow.checkpoint() for _ in flow.legs()], flow.result()
    assert run.history["examples"].tolist() == [180, 160]
    expected = integrate(net, data, recipe, backend=ib.get_backend("numpy"))
    assert_close(run.net.w, expected.net.w, 1e-10)
    resumed = FlowInProgress(net, data, recipe, backend=rehearsed, checkpoint=checkpoints[-2])
    assert len(list(resumed.legs())) == 1
    np.testing.assert_equal(resumed.result().net.w, run.net.w)


def test_a_run_keeps_only_the_graphs_of_its_epoch_and_they_share_one_state():
    made, alive = [], []

    def new_graph():
        graph = graphs.Graph()
        made.append(weakref.ref(graph))
        alive.append(sum(reference() is not None for reference in made))
        return graph

    with rehearsal(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "CUDAGraph", new_graph)
        recipe, backend = replace(RECIPE, optimizer="adam"), ib.get_backend("torch", "cuda")
        training = RunInProgress(NET, DATA, recipe, backend=backend)
        assert list(training.epochs()) == [1, 2, 3]
    assert alive == [1, 2] * 3
    whole, short = (loop._state for loop in training._trainer._loops.values())
    assert whole.moments[0][0] is short.moments[0][0]
