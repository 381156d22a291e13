"""Training on a GPU. Without one, the tests not marked `gpu` take the emulated card."""

from contextlib import nullcontext
from dataclasses import replace

import jax
import pytest
import torch

import ibpbench as ib
from ibpbench.backends.execution.guard import FallbackWarning
from ibpbench.backends.machine import cards
from ibpbench.backends.precision import probe_precision
from ibpbench.suite.cli.main import main
from ibpbench.suite.speed.workload import our_steps, two_layer_workload
from tests.backends.cases import assert_close, retiled, two_layer_case
from tests.rehearsal import rehearsal

# The plain path would give the right numbers too.
pytestmark = pytest.mark.filterwarnings("error::ibpbench.backends.execution.guard.FallbackWarning")
each_framework = pytest.mark.parametrize("name", ["torch", "jax"])

NET, X, Y = two_layer_case(width=300, dim=130, count=150)
DATA = ib.Dataset(X, Y)
RECIPE = ib.Recipe(eps=0.002, epochs=3, batch_size=64, lr=0.05, ramp=3)


@pytest.fixture(autouse=True)
def card():
    with nullcontext() if cards.count() else rehearsal():
        yield


def reference_weights(recipe):
    return ib.train(NET, DATA, recipe, backend=ib.get_backend("numpy")).net.w


@each_framework
def test_auto_picks_the_gpu(name):
    assert ib.get_backend(name, "auto").device == "cuda:0"


@each_framework
@pytest.mark.parametrize(
    "settings",
    [{}, {"momentum": 0.9}, {"optimizer": "adam", "grad_clip": 0.1, "kappa": 0.5}, {"plain": True}],
    ids=str,
)
def test_training_over_several_tiles_matches_the_reference(name, settings, monkeypatch):
    recipe = replace(RECIPE, **settings)
    backend = retiled(ib.get_backend(name, "cuda", "float64"), monkeypatch, neurons=128)
    change = ib.train(NET, DATA, recipe, backend=backend).net.w - NET.w
    assert_close(change, reference_weights(recipe) - NET.w, 1e-10)


@each_framework
def test_fused_float32_steps_over_several_tiles_match_the_reference(name, monkeypatch):
    backend = retiled(ib.get_backend(name, "cuda"), monkeypatch, neurons=128)
    recipe = replace(RECIPE, epochs=1, lr=10, ramp=0.5)
    change = ib.train(NET, DATA, recipe, backend=backend).net.w - NET.w
    assert_close(change, reference_weights(recipe) - NET.w, 2e-5)


@pytest.mark.gpu
@each_framework
@pytest.mark.parametrize("objective", ["ibp", "sabr"])
def test_a_float32_network_with_batch_norm_passes_its_trials(name, objective):
    """Only a card shows how differently its two paths round."""
    data = ib.load_dataset("mnist-2v5", limit=40)
    recipe = ib.Recipe(
        eps=0.1,
        clip=(0, 1),
        objective=objective,
        optimizer="adam",
        lr=5e-4,
        epochs=1,
        batch_size=16,
    )
    net = ib.build_network("cnn7", data, width=16)
    assert ib.train(net, data, recipe, backend=ib.get_backend(name, "cuda")).fallback is None


@pytest.mark.gpu
def test_the_driver_shows_the_cards_that_torch_does():
    ib.get_backend("jax", "cuda")
    assert cards.count() == torch.cuda.device_count()
    free, total = cards.memory(0)
    assert 0 < free <= total == torch.cuda.mem_get_info(0)[1]


@pytest.mark.gpu
@each_framework
def test_a_sweeps_workers_find_their_cards(name, tmp_path):
    flags = "--device cuda --workers 2 --data synthetic --limit 16 --width 8 --epochs 1 --seeds 2"
    assert main(["sweep", *flags.split(), "--backend", name, "--out", str(tmp_path)]) == 0
    runs = ib.load_runs(tmp_path)
    assert set(runs["device"]) == {"cuda:0", f"cuda:{1 % cards.count()}"}
    assert runs["fallback"].isna().all()


@pytest.mark.gpu
def test_the_triton_kernel_makes_each_term_exactly():
    from ibpbench.backends.torch.fused import descend

    weighted = torch.randn(64, 70, device="cuda") * torch.logspace(-20, 20, 70, device="cuda")
    w, gates = torch.zeros(70, 64, device="cuda"), torch.eye(64, device="cuda").bool()
    descend(w, torch.ones(64, device="cuda"), gates, weighted, None, False)
    assert torch.equal(w, weighted.T)


@pytest.mark.gpu
@each_framework
def test_tf32_is_for_training_only(name):
    backend = ib.get_backend(name, "cuda")
    assert (probe_precision(backend, tf32=True), probe_precision(backend)) == ("tf32", "float32")
    run = ib.train(NET, DATA, replace(RECIPE, tf32=True), backend=backend)
    exact, _ = ib.get_backend("numpy").loss_and_grad(run.net, X, Y, eps=RECIPE.eps)
    assert run.history["loss"][-1] == pytest.approx(exact / len(Y), rel=2e-6)


def test_a_failed_capture_leaves_the_card_usable():
    def waiting(batch):
        loss = batch.loss(batch.margin_bounds())
        return loss if loss.item() > 0 else -loss

    backend = ib.get_backend("torch", "cuda")
    with pytest.warns(FallbackWarning):
        ib.train(NET, DATA, replace(RECIPE, objective=waiting), backend=backend)
    backend.runtime.release_memory()
    assert ib.train(NET, DATA, RECIPE, backend=backend).fallback is None


def test_the_callers_tf32_is_neither_used_nor_changed():
    torch.set_float32_matmul_precision("high")
    try:
        assert probe_precision(ib.get_backend("torch", "cuda")) == "float32"
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.gpu
def test_torch_waits_for_the_gpu_only_at_the_end_of_an_epoch(monkeypatch):
    backend = ib.get_backend("torch", "cuda")
    steps = our_steps(two_layer_workload(300, 3), backend)
    steps.run()
    waits = []
    monkeypatch.setattr(backend.runtime, "wait", waits.append)
    torch.cuda.set_sync_debug_mode("error")
    try:
        steps.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1


@pytest.mark.gpu
def test_jax_reads_nothing_back_during_an_epoch_and_leaves_the_card_to_others():
    backend = ib.get_backend("jax", "cuda")
    steps = our_steps(two_layer_workload(300, 3), backend)
    steps.run()
    with jax.transfer_guard_device_to_host("disallow"):
        steps.run()
    free, total = torch.cuda.mem_get_info()
    assert free > total / 2
    assert backend.runtime.peak_bytes() > NET.w.nbytes
