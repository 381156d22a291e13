"""Batch norm in training: against PyTorch's, and whatever the blocks, the backend or the path."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import ibpbench as ib
from ibpbench.backends.compute.optimizers import Optimizer
from ibpbench.backends.execution.steps import Steps
from ibpbench.backends.network.layers import held, tracked
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.backends.trainer import Trainer
from ibpbench.suite.check import problems
from ibpbench.suite.training.loop import RunInProgress
from ibpbench.suite.training.schedule import epoch_steps
from tests.backends.cases import assert_close, retiled
from tests.backends.objective_cases import DATA, EPS, X, Y, flat, small_cnn, state_of
from tests.rehearsal import graphs, rehearsal

TORCH = ib.get_backend("torch", dtype="float64")
RESIDUAL = problems.residual()
STEPS = Steps.constant(3, eps=RESIDUAL.eps, lr=0.01, order=np.arange(24))


class Block(nn.Module):
    """It has a batch norm in each branch, so that their statistics could be swapped."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU())
        self.shortcut = nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), nn.BatchNorm2d(3))

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


MODULES = {
    "after a convolution": lambda: [
        nn.Conv2d(2, 4, 2, groups=2),
        nn.BatchNorm2d(4, eps=0.01, momentum=0.3),
        nn.ReLU(),
    ],
    "first, and after a ReLU": lambda: [
        nn.BatchNorm2d(2),
        nn.Conv2d(2, 3, 2),
        nn.ReLU(),
        nn.BatchNorm2d(3, affine=False),
    ],
    "on sequences": lambda: [nn.Flatten(2), nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.Tanh()],
    "twice": lambda: [nn.Flatten(), nn.Linear(40, 5), nn.BatchNorm1d(5), nn.BatchNorm1d(5)],
    "in a residual block": lambda: [Block()],
}


def statistics_of(net):
    return flat(net.graph.arrays(tracked))


def residual_trainer(backend, optimizer):
    return Trainer(
        backend,
        RESIDUAL.net,
        RESIDUAL.x,
        RESIDUAL.y,
        optimizer,
        perturbation=Perturbation(clip=RESIDUAL.clip),
    )


@pytest.mark.parametrize("name", MODULES)
def test_standard_training_gives_pytorchs_weights_statistics_and_outputs(name):
    x, recipe = torch.tensor(X), ib.Recipe(epochs=2, batch_size=7, lr=0.1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        body = nn.Sequential(*MODULES[name](), nn.Flatten()).double().eval()
        model = nn.Sequential(*body, nn.Linear(body(x).shape[1], 3), nn.BatchNorm1d(3)).double()
    run = ib.train(ib.from_torch(model, DATA.shape), DATA, recipe, backend=TORCH)
    optimizer = torch.optim.SGD(model.train().parameters(), recipe.lr)
    for epoch in range(recipe.epochs):
        for rows in np.split(epoch_steps(recipe, epoch, len(Y)).order, [7]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), torch.tensor(Y[rows])).backward()
            optimizer.step()
    stored = [buffer for key, buffer in model.named_buffers() if "running" in key]
    assert_close(statistics_of(run.net), flat(stored), 1e-11)
    assert_close(flat(run.net.parameters), flat(p.detach() for p in model.parameters()), 1e-11)
    assert_close(TORCH.bounds(run.net, X, X)[0], model.eval()(x).detach().numpy(), 1e-11)


@pytest.mark.parametrize(("frozen", "batch_size"), [(False, 1), (True, None)])
def test_a_frozen_layer_or_a_lone_example_uses_the_stored_statistics(frozen, batch_size):
    net, count = small_cnn(), batch_size or len(Y)
    stored = {"mean": 0.2, "variance": 0.5, "frozen": frozen}
    layers = [replace(k, **stored) if isinstance(k, ib.BatchNorm) else k for k in net.layers]
    net = ib.Network(net.input_shape, layers)
    trainer = Trainer(TORCH, net, X[:count], Y[:count], Optimizer())
    trainer.advance(Steps.constant(1, eps=EPS, lr=count))
    grads = TORCH.loss_and_grad(net, X[:count], Y[:count], eps=EPS)[1]
    expected = net.with_parameters([p - g for p, g in zip(net.parameters, grads, strict=True)])
    assert_close(state_of(trainer.network()), state_of(expected), 1e-12)


def test_the_size_of_a_block_changes_nothing(monkeypatch):
    recipe, net = ib.Recipe(eps=EPS, epochs=2, lr=0.01), small_cnn()
    whole = ib.train(net, DATA, recipe, backend=TORCH)
    backend = retiled(ib.get_backend("torch", dtype="float64"), monkeypatch, workspace=1)
    assert backend.loader.layered(net)._block_size == 1
    cut = ib.train(net, DATA, recipe, backend=backend)
    np.testing.assert_equal(state_of(cut.net), state_of(whole.net))
    assert_close(cut.history["loss"], whole.history["loss"], 1e-12)


def test_a_residual_network_takes_the_same_adam_steps_by_the_gpus_path(rehearsed):
    found = []
    for backend in rehearsed, TORCH:
        trainer = residual_trainer(backend, Optimizer("adam"))
        trainer.compile(STEPS)  # which warms up, and on a GPU holds the trial
        np.testing.assert_equal(state_of(trainer.network()), state_of(RESIDUAL.net))
        assert not any(map(np.any, trainer.optimizer_state().values()))
        trainer.advance(STEPS)
        found.append(trainer.network())
    assert_close(*map(state_of, found), 1e-10)
    assert (statistics_of(found[0]) != statistics_of(RESIDUAL.net)).all()


def test_a_trial_that_fails_leaves_no_trace(monkeypatch):
    expected = residual_trainer(TORCH, Optimizer())
    expected.advance(STEPS)
    monkeypatch.setattr(graphs.Graph, "replay", lambda graph: None)
    with rehearsal():
        trainer = residual_trainer(ib.get_backend("torch", "cuda", "float64"), Optimizer())
        with pytest.warns(RuntimeWarning, match="statistics differ"):
            trainer.advance(STEPS)
        assert_close(state_of(trainer.network()), state_of(expected.network()), 1e-12)


def test_adam_resumes_bit_for_bit_in_float32_and_no_network_shares_memory_with_another():
    net, backend = small_cnn(), ib.get_backend("torch")
    recipe = ib.Recipe(eps=EPS, epochs=3, batch_size=11, lr=0.01, ramp=2, optimizer="adam")
    recipe = replace(recipe, objective="sabr", crop=1, flip=True, shi=0.5)
    unbroken = RunInProgress(net, DATA, recipe, backend=backend)
    saved = [(c := unbroken.checkpoint(), state_of(c.net)) for _ in unbroken.epochs()]
    resumed = RunInProgress(saved[0][0], DATA, recipe, backend=backend)
    assert list(resumed.epochs()) == [2, 3]
    ends = unbroken.result().net, resumed.result().net
    np.testing.assert_equal(*map(state_of, ends))
    for checkpoint, state in saved:
        np.testing.assert_equal(state_of(checkpoint.net), state)
    np.testing.assert_equal(state_of(net), state_of(small_cnn()))
    for other in net, saved[0][0].net, ends[0]:
        assert not any(map(np.shares_memory, *(n.graph.arrays(held) for n in (other, ends[1]))))
