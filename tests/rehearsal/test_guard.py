"""A fast path that is wrong, or does not compile, costs a warning and no digit."""

import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import ibpbench as ib
from ibpbench.backends.compute.optimizers import Optimizer
from ibpbench.backends.execution.guard import FallbackWarning, Trial
from ibpbench.backends.execution.steps import Steps
from ibpbench.backends.jax import two_layer as jax_two_layer
from ibpbench.backends.torch import loops, two_layer
from ibpbench.backends.trainer import Trainer
from ibpbench.suite.check.compare import compare
from ibpbench.suite.check.operations import operations
from ibpbench.suite.models.architectures import Architecture
from ibpbench.suite.training.loop import RunInProgress
from tests.backends.cases import two_layer_case
from tests.rehearsal import graphs, rehearsal

NET, X, Y = two_layer_case()
DATA = ib.Dataset(X, Y)
RECIPE = ib.Recipe(eps=0.01, epochs=2, batch_size=8, lr=0.5)
ADAM, MOMENTUM = {"optimizer": "adam", "lr": 0.02}, {"momentum": 0.9, "lr": 0.01}


@pytest.fixture
def card():
    with rehearsal():
        yield ib.get_backend("torch", "cuda")


def with_kernel(monkeypatch, change):
    """Give torch a custom kernel that moves a tile by `change(pull)`."""
    descend = two_layer.Kernels.descend

    def custom(self, tile, a, gates, pull, proximal):
        pull = change(pull) if self.fused else pull
        return descend(replace(self, fused=False), tile, a, gates, pull, proximal)

    monkeypatch.setattr(two_layer, "_has_triton", lambda device: True)
    monkeypatch.setattr(two_layer.Kernels, "descend", custom)


def no_compiler(pull):
    raise RuntimeError("Failed to find C compiler.\nPlease specify one.")


def fallback_of(backend, recipe=RECIPE):
    """Why a run falls back. It must warn once, and end exactly as a plain run does."""
    with pytest.warns(FallbackWarning) as caught:
        run = ib.train(NET, DATA, recipe, backend=backend)
    (warning,) = caught
    assert run.fallback in str(warning.message)
    plain = ib.train(NET, DATA, replace(recipe, plain=True), backend=backend)
    assert plain.fallback is None
    np.testing.assert_equal(run.net.w, plain.net.w)
    return run.fallback


def test_a_kernel_that_does_not_compile(card, monkeypatch):
    with_kernel(monkeypatch, no_compiler)
    assert fallback_of(card) == "it raised RuntimeError: Failed to find C compiler."


def test_a_failed_capture_ends_the_allocators_recording(card, monkeypatch):
    with_kernel(monkeypatch, lambda pull: pull._replace(shrink=pull.shrink[pull.shrink >= 0]))
    ended = []
    monkeypatch.setattr(torch.cuda.memory, "_cuda_endAllocateToPool", lambda *at: ended.append(at))
    assert "GraphError" in fallback_of(card)
    assert ended == [(0, torch.cuda.graph_pool_handle())]


@pytest.mark.parametrize("factor", [0, 0.5, np.nan])
def test_a_kernel_with_a_wrong_shrinkage(card, monkeypatch, factor):
    with_kernel(monkeypatch, lambda pull: pull._replace(shrink=factor * pull.shrink))
    assert fallback_of(card, replace(RECIPE, ramp=1)) == "its params differ from the plain path's"


def test_a_kernel_that_is_wrong_only_for_the_short_batch(card, monkeypatch):
    with_kernel(monkeypatch, lambda p: p._replace(shrink=None) if len(p.shrink) < 8 else p)
    assert "params" in fallback_of(card)


def test_a_kernel_that_only_rounds_differently_is_kept(card, monkeypatch):
    with_kernel(monkeypatch, lambda pull: pull._replace(shrink=1.00001 * pull.shrink))
    assert ib.train(NET, DATA, RECIPE, backend=card).fallback is None


class OtherRounding(TorchDispatchMode):
    """Products and convolutions as another algorithm would give them, to a unit or two."""

    def __init__(self):
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        results = operation(*arguments, **options or {})
        if re.search("mm|convolution", operation.name()):
            return tree_map_only(torch.Tensor, self._rounded, results)
        return results

    def _rounded(self, tensor):
        return tensor * (1 + 2e-7 * torch.randn(tensor.shape, generator=self._generator))


def small_cnn_run(card, objective, rule, batch_norm):
    data = ib.load_dataset("mnist-2v5").take(slice(96))
    after = [{"type": "batchnorm"}] * batch_norm + [{"type": "relu"}]
    conv = {"type": "conv", "channels": 8, "kernel": 3, "stride": 2}
    dense = [{"type": "flatten"}, {"type": "dense", "units": 32}]
    layers = [conv, *after, conv, *after, *dense, *after, {"type": "dense"}]
    net = Architecture(layers, init="he").build(data.shape, 2, seed=1)
    recipe = ib.Recipe(eps=0.1, clip=(0, 1), objective=objective, epochs=1, batch_size=32, **rule)
    return ib.train(net, data, recipe, backend=card)


@pytest.fixture
def other_rounding(monkeypatch):
    replay, rounding = graphs.Graph.replay, OtherRounding()

    def rounded_replay(graph):
        with rounding:
            replay(graph)

    monkeypatch.setattr(graphs.Graph, "replay", rounded_replay)


@pytest.mark.parametrize(
    ("objective", "rule", "batch_norm"),
    [("ibp", ADAM, False), ("sabr", ADAM, True), ("pgd", MOMENTUM, True)],
    ids=str,
)
def test_a_deep_network_that_only_rounds_differently_is_kept(
    card, other_rounding, objective, rule, batch_norm
):
    assert small_cnn_run(card, objective, rule, batch_norm).fallback is None


@pytest.mark.parametrize("rule", [ADAM, MOMENTUM], ids=str)
def test_an_attack_does_not_excuse_lost_moments(card, other_rounding, lost_moments, rule):
    with pytest.warns(FallbackWarning, match="moments"):
        small_cnn_run(card, "sabr", rule, batch_norm=True)


def test_no_sensitivity_excuses_a_graph_that_does_nothing(card, monkeypatch):
    monkeypatch.setattr(graphs.Graph, "replay", lambda self: None)
    monkeypatch.setattr(Trial, "_nudged_gaps", lambda *_: np.inf)
    assert "params" in fallback_of(card)


def test_wrong_products_on_jaxs_tensor_cores(card, monkeypatch):
    monkeypatch.setattr(jax_two_layer, "gated_sums_on_tensor_cores", lambda g, r: 1.01 * (g @ r))
    net, x, y = two_layer_case(width=5, dim=3)  # shapes that no other test has compiled
    trainer = Trainer(ib.get_backend("jax", "cuda"), net, x, y, Optimizer())
    with pytest.warns(FallbackWarning, match="params differ"):
        trainer.compile(Steps.constant(1, eps=0.01, lr=1))


@pytest.fixture
def lost_moments(monkeypatch):
    call, kept = loops.GraphLoop.__call__, []

    def losing_the_moments(self, state, rows, settings):
        state = call(self, state, rows, settings)
        kept.append(state.moments)
        self._state = state._replace(moments=[[t.clone() for t in m] for m in state.moments])
        return self._state

    monkeypatch.setattr(loops.GraphLoop, "__call__", losing_the_moments)


@pytest.mark.parametrize("rule", [ADAM, MOMENTUM], ids=str)
def test_a_graph_that_works_on_other_moments_than_the_trainers(card, lost_moments, rule):
    assert "moments differ" in fallback_of(card, replace(RECIPE, **rule))


def test_a_fallback_fails_the_rehearsal_and_check(card, monkeypatch):
    monkeypatch.setattr(graphs.Graph, "replay", lambda self: None)
    with pytest.raises(FallbackWarning):
        ib.train(NET, DATA, RECIPE, backend=card)
    step = next(operation for operation in operations() if operation.name == "IBP step")
    with warnings.catch_warnings(action="ignore"):
        assert [finding.passed for finding in compare(step, [card])] == [False]


def test_a_fallback_outlives_a_checkpoint(card, monkeypatch):
    with_kernel(monkeypatch, no_compiler)
    training = RunInProgress(NET, DATA, RECIPE, backend=card)
    with pytest.warns(FallbackWarning):
        next(training.epochs())
    resumed = RunInProgress(training.checkpoint(), DATA, RECIPE, backend=ib.get_backend("torch"))
    assert list(resumed.epochs()) == [2]
    assert "C compiler" in resumed.result().fallback


def test_the_plain_path_captures_nothing(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    assert ib.train(NET, DATA, replace(RECIPE, plain=True), backend=card).fallback is None


def test_a_run_that_overflows_is_not_blamed_on_the_fast_path(card):
    run = ib.train(NET, DATA, replace(RECIPE, lr=1e38, eps=100), backend=card)
    assert (run.status, run.fallback) == ("diverged", None)


def test_a_trial_leaves_the_state_as_it_was(rehearsed):
    trainer = Trainer(rehearsed, NET, X, Y, Optimizer("adam"))
    trainer.advance(Steps.constant(3, eps=0.01, lr=0.05))
    before = trainer.network().w, trainer.optimizer_state()
    trainer.compile(Steps.constant(1, eps=0.0, lr=0.05))
    np.testing.assert_equal((trainer.network().w, trainer.optimizer_state()), before)
