"""Steps with bfloat16 products go where those in float32 do, fused or not."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch._inductor

import ibpbench as ib
from ibpbench.backends.bounds.interval import interval
from ibpbench.backends.compute.bfloat16 import with_bfloat16_products
from ibpbench.backends.compute.noise import uniform
from ibpbench.backends.compute.optimizers import Optimizer
from ibpbench.backends.execution.steps import Steps
from ibpbench.backends.layered import step
from ibpbench.backends.machine import hardware
from ibpbench.backends.objectives.loss import Loss
from ibpbench.backends.objectives.methods import IBP, METHODS
from ibpbench.backends.torch import ops
from ibpbench.backends.trainer import Trainer
from ibpbench.errors import UnavailableError
from tests.rehearsal import rehearsal

X, Y = np.random.default_rng(0).random((16, 2, 4, 4)), np.arange(16) % 3
DATA = ib.Dataset.from_labels(X, Y)
NET = ib.build_network("cnn", DATA, width=8, batch_norm=True)

LINEAR = ib.Network((2,), [ib.Dense(np.array([[1.0, -2], [-1, 1]]))])
POINTS = ib.Dataset.from_labels(X[:, 0, 0, :2], Y % 2)
RECIPE = ib.Recipe(eps=0.01, lr=0.1, epochs=2, batch_size=6, bf16=True)


@pytest.fixture(autouse=True)
def _bfloat16_instructions(monkeypatch):
    """Where they are missing, the frameworks emulate them."""
    monkeypatch.setattr(hardware, "_processor", lambda: {"arch": "x86", "flags": ["amx_bf16"]})


@pytest.fixture
def traced(monkeypatch):
    """Every step in bfloat16 is fused, but its trace runs uncompiled. The list of the traces."""
    traces = []
    monkeypatch.setattr(step, "_WORTH_FUSING", 0)
    monkeypatch.setattr(
        torch._inductor, "standalone_compile", lambda graph, *_, **__: traces.append(graph) or graph
    )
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


def test_jax_rounds_as_torch_does():
    found = [change(ib.get_backend(name), METHODS["mtl-ibp"]()) for name in ("jax", "torch")]
    assert distance(*found) < 0.05


def test_a_radius_far_below_its_centres_rounding_error_survives():
    layer, centre = ib.Dense(torch.tensor([[1.0, -2]])), torch.tensor([[0.9, 0.3]])
    lower, upper = interval(with_bfloat16_products(ops), layer, (centre - 1e-5, centre + 1e-5))
    assert float(upper - lower) == pytest.approx(6e-5, rel=0.02)


def trained(backend, recipe=RECIPE):
    return ib.train(LINEAR, POINTS, recipe, backend=backend)


def test_only_whole_batches_are_traced_and_they_take_the_steps_that_python_does(traced):
    backend = ib.get_backend("torch")
    found = [trained(backend, replace(RECIPE, plain=plain)).net for plain in (False, True)]
    assert len(traced) == 1
    np.testing.assert_allclose(*(net.parameters[0] for net in found), rtol=1e-6)


def test_an_attack_and_batch_norm_can_be_traced(traced, monkeypatch):
    backend, objective = ib.get_backend("torch"), METHODS["mtl-ibp"]()
    fused = change(backend, objective, count=2)
    monkeypatch.setattr(step, "_WORTH_FUSING", np.inf)
    assert len(traced) == 1
    assert distance(fused, change(backend, objective, count=2)) < 1e-5


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_card_takes_the_cpus_steps_on_its_fast_path(name, traced, monkeypatch):
    expected = trained(ib.get_backend(name))
    with rehearsal(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda gpu: (9, 0))
        run = trained(ib.get_backend(name, "cuda"))
    assert run.fallback is None
    np.testing.assert_allclose(run.net.parameters[0], expected.net.parameters[0], rtol=1e-5)


def test_evaluation_keeps_float32():
    run, exact = trained(ib.get_backend("torch")), ib.get_backend("torch", dtype="float64")
    total, _ = exact.loss_and_grad(run.net, POINTS.x, Y % 2, eps=RECIPE.eps)
    assert run.history["loss"][-1] == pytest.approx(total / len(Y), rel=1e-6)


def test_without_a_compiler_training_goes_on_unfused(monkeypatch):
    backend = ib.get_backend("torch")
    expected = trained(backend).net.parameters[0]
    monkeypatch.setattr(step, "_WORTH_FUSING", 0)
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}),
        pytest.warns(RuntimeWarning, match="without fusion"),
    ):
        np.testing.assert_allclose(trained(backend).net.parameters[0], expected, rtol=1e-6)


def test_it_is_refused_where_it_cannot_gain(monkeypatch):
    with pytest.raises(ib.InputError, match="use torch or jax"):
        trained(ib.get_backend("numpy"))
    with pytest.raises(ib.InputError, match="needs float32"):
        trained(ib.get_backend("torch", dtype="float64"))
    with rehearsal(), pytest.raises(UnavailableError, match="no bfloat16 instructions"):
        trained(ib.get_backend("torch", "cuda"))
    monkeypatch.setattr(hardware, "_processor", lambda: {"arch": "x86", "flags": ["avx2"]})
    with pytest.raises(UnavailableError, match="no bfloat16 instructions"):
        trained(ib.get_backend("jax"))


@pytest.mark.skipif(shutil.which("g++") is None, reason="it needs a C++ compiler")
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_compiled_kernels_draw_the_same_noise():
    """Its hash relies on integers that wrap round, which C++ does not promise."""

    def noise(key):
        return uniform(ops, key, 1, (100,))

    key = torch.tensor(12345.0)
    assert torch.equal(ops.fuse(noise, 0, False)(key), noise(key))
