"""Which cards are opened, and what is taken to be free on them."""

from types import SimpleNamespace

import jax
import pytest

import ibpbench as ib
from ibpbench.backends.compute.optimizers import Optimizer
from ibpbench.backends.machine import cards
from ibpbench.backends.trainer import Trainer
from ibpbench.errors import InputError, UnavailableError
from tests.backends.cases import two_layer_case


def only_card(monkeypatch, gpu, stats=None):
    """A machine with four cards, of which JAX has opened one."""
    card = SimpleNamespace(local_hardware_id=gpu, device_kind="card", memory_stats=lambda: stats)
    monkeypatch.setattr(cards, "count", lambda: 4)
    monkeypatch.setattr(jax, "devices", lambda kind=None: [card])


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
