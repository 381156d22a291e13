"""Steps with bfloat16 products go where those in float32 do, fused or not."""

import numpy as np
import pytest
import torch._inductor

import ibpbench as ib
from ibpbench.backends.compute.optimizers import Optimizer
from ibpbench.backends.execution.steps import Steps
from ibpbench.backends.layered import step
from ibpbench.backends.machine import hardware
from ibpbench.backends.objectives.loss import Loss
from ibpbench.backends.objectives.methods import IBP, METHODS
from ibpbench.backends.trainer import Trainer

X, Y = np.random.default_rng(0).random((16, 2, 4, 4)), np.arange(16) % 3
DATA = ib.Dataset.from_labels(X, Y)
NET = ib.build_network("cnn", DATA, width=8, batch_norm=True)


@pytest.fixture(autouse=True)
def _bfloat16_instructions(monkeypatch):
    """Where they are missing, the frameworks emulate them."""
    monkeypatch.setattr(hardware, "_processor", lambda: {"arch": "x86", "flags": ["amx_bf16"]})


@pytest.fixture
def traced(monkeypatch):
    """Every step in bfloat16 is fused, but its trace runs uncompiled. The list of the traces."""
    traces = []
    monkeypatch.setattr(step, "_WORTH_FUSING", 0)
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: traces.append(graph) or graph)
    return traces


def change(backend, objective=None, *, bf16=True, count=1):
    """What `count` steps do to the weights."""
    trainer = Trainer(backend, NET, X, Y, Optimizer(), loss=Loss(objective or IBP(), bf16=bf16))
    trainer.advance(Steps.constant(count, eps=0.01, lr=0.01, progress=0.5))
    pairs = zip(trainer.network().parameters, NET.parameters, strict=True)
    return np.concatenate([(new - old).ravel() for new, old in pairs])


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", METHODS)
def test_each_objective_takes_nearly_its_step_in_float32(name):
    backend, objective = ib.get_backend("torch"), METHODS[name]()
    assert (
        1e-4 < distance(change(backend, objective), change(backend, objective, bf16=False)) < 0.15
    )


@pytest.mark.parametrize("name", ["mtl-ibp", "crown-ibp"])
def test_the_backends_round_alike(name):
    found = [change(ib.get_backend(backend), METHODS[name]()) for backend in ("jax", "torch")]
    assert distance(*found) < 0.05


def test_a_trace_takes_the_steps_that_python_does(traced, monkeypatch):
    backend, objective = ib.get_backend("torch"), METHODS["mtl-ibp"]()
    fused = change(backend, objective, count=2)
    monkeypatch.undo()
    assert len(traced) == 1
    assert distance(fused, change(backend, objective, count=2)) < 1e-5
