"""Which cards are opened, and what is taken to be free on them."""

import os
from contextlib import closing
from types import SimpleNamespace

import jax
import pytest

import ibpbench as ib
from ibpbench.backends import cards
from ibpbench.backends.optimizers import Optimizer
from ibpbench.backends.trainer import Trainer
from ibpbench.errors import InputError, UnavailableError
from ibpbench.suite.sweep.processes import ProcessPool
from ibpbench.suite.sweep.spec import RunSpec
from ibpbench.suite.sweep.station import jax_variables
from tests.backends.cases import two_layer_case
from tests.backends.questions import cards_that_jax_would_open


def specs_on(*devices, backend="jax"):
    return [RunSpec.from_settings({"backend": backend, "device": device}) for device in devices]


def only_card(monkeypatch, gpu, stats=None):
    """A machine with four cards, of which JAX has opened one."""
    card = SimpleNamespace(local_hardware_id=gpu, device_kind="card", memory_stats=lambda: stats)
    monkeypatch.setattr(cards, "count", lambda: 4)
    monkeypatch.setattr(jax, "devices", lambda kind: [card])


@pytest.mark.parametrize(
    ("devices", "opened"),
    [(["cuda"], "0120"), (["auto", "cpu"], "0120"), (["cuda:2"], "2222")],
    ids=str,
)
def test_a_worker_opens_only_its_own_card(monkeypatch, devices, opened):
    monkeypatch.setattr(cards, "count", lambda: 3)
    found = [jax_variables(specs_on(*devices), place) for place in range(4)]
    assert found == [{"JAX_CUDA_VISIBLE_DEVICES": gpu} for gpu in opened]


def test_jax_opens_no_card_for_runs_on_the_cpu_or_for_torchs(monkeypatch):
    monkeypatch.setattr(cards, "count", lambda: 3)
    specs = specs_on("cpu") + specs_on("cuda", backend="torch")
    assert jax_variables(specs, 1) == {"JAX_PLATFORMS": "cpu"}


@pytest.mark.parametrize(
    ("device", "expected"), [("cpu", ("cpu", "all")), ("cuda:2", (None, "2"))], ids=["cpu", "cuda"]
)
def test_the_choice_reaches_jax_in_a_worker_and_only_there(monkeypatch, device, expected):
    monkeypatch.setattr(cards, "count", lambda: 3)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    before = dict(os.environ)
    with closing(ProcessPool(None, None, 1)) as pool:
        assert pool.ask(cards_that_jax_would_open, specs_on(device)) == expected
    assert os.environ == before


def test_a_card_keeps_its_number_when_it_is_the_only_one_open(monkeypatch):
    only_card(monkeypatch, 2)
    assert ib.get_backend("jax", "cuda:2").runtime.hardware() == "card"
    with pytest.raises(UnavailableError, match="not to open cuda:0"):
        ib.get_backend("jax", "cuda")


@pytest.mark.parametrize(
    ("stats", "left_by_others", "free"),
    [
        (None, 30, 30),
        ({"bytes_limit": 75, "bytes_in_use": 5, "pool_bytes": 8}, 30, 33),
        ({"bytes_limit": 75, "bytes_in_use": 5, "pool_bytes": 8}, 92, 70),
    ],
    ids=["no statistics", "a shared card", "JAX's own limit"],
)
def test_jaxs_free_memory(monkeypatch, stats, left_by_others, free):
    only_card(monkeypatch, 0, stats)
    monkeypatch.setattr(cards, "memory", lambda gpu: (left_by_others, 100))
    runtime = ib.get_backend("jax", "cuda").runtime
    assert (runtime.free_bytes(), runtime.peak_bytes()) == (free, None)


def test_a_card_needs_room_for_two_graphs_and_a_plain_step(rehearsed, monkeypatch):
    """A step of so small a network is all temporaries, which are taken to need 0.4 GB."""
    monkeypatch.setattr(rehearsed.runtime, "free_bytes", lambda: 1_250_000_000)
    Trainer(rehearsed, *two_layer_case(), Optimizer("adam"))
    monkeypatch.setattr(rehearsed.runtime, "free_bytes", lambda: 1_150_000_000)
    with pytest.raises(InputError, match="on cuda:0"):
        Trainer(rehearsed, *two_layer_case(), Optimizer("adam"))
