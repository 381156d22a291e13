"""The Triton kernel in Triton's interpreter. This needs Triton, so only `.ci/run` names it."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

import ibpbench as ib
from ibpbench.backends.torch import fused
from ibpbench.suite.check.compare import compare
from ibpbench.suite.check.operations import operations
from tests.backends.cases import assert_close, retiled, two_layer_case
from tests.rehearsal import rehearsal

DENSE = {operation.name: operation for operation in operations() if operation.problem == "dense"}
FULL_BATCH = "step on 16,000 examples"


def truncating_product(left, right, total):
    """A model of the tensor cores: exact terms, and a sum that is cut to float32 after each 16."""
    for start in range(0, len(right), 16):
        exact = total + left[:, start : start + 16].astype(float) @ right[start : start + 16]
        total = (exact.view(np.uint64) >> 29 << 29).view(float).astype(np.float32)
    return total


@pytest.fixture(autouse=True)
def tensor_cores(monkeypatch):
    """The interpreter's own product would take the bits of a bfloat16 for an integer."""

    def dot(builder, left, right, total, *options):
        assert left.dtype == right.dtype == tl.bfloat16
        factors = [(side.data.astype(np.uint32) << 16).view(np.float32) for side in (left, right)]
        return interpreter.TensorHandle(truncating_product(*factors, total.data), tl.float32)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


@contextmanager
def card_with(descend):
    """A rehearsed card that is new enough for the kernel, which the test must then reach."""
    launches = []

    @torch.library.custom_op("rehearsal::descend", mutates_args=["w"])
    def launch(
        w: torch.Tensor,
        a: torch.Tensor,
        gates: torch.Tensor,
        weighted: torch.Tensor,
        shrink: torch.Tensor | None,
        proximal: bool,
    ) -> None:
        """One operation of a graph, as a launch is. The interpreter works on the host."""
        assert all(array.is_contiguous() for array in (w, a, gates, weighted))
        if "numpy" not in vars(torch.Tensor):  # which a capture forbids: it runs nothing
            launches.append(descend(w, a, gates, weighted, shrink, proximal))

    with rehearsal(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
        patch.setattr(fused, "descend", launch)
        yield ib.get_backend("torch", "cuda")
    assert launches


@pytest.fixture
def card():
    with card_with(fused.descend) as backend:
        yield backend


@pytest.mark.parametrize("rule", ["standard", "sign", "proximal"])
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (64, 64, 128), (65, 3, 129), (150, 130, 300)], ids=str
)
def test_the_kernel_matches_its_formula(sizes, rule):
    (count, dim, width), rng = sizes, np.random.default_rng(0)
    w = rng.normal(size=(dim, width)) * (rng.random((dim, width)) > 0.1)
    a, gates = rng.choice([-1.0, 1.0], width), rng.random((count, width)) < 0.7
    weighted, shrink = rng.normal(size=(count, dim)), rng.random(count) / count
    moved, mu = w + a * (weighted.T @ gates), shrink @ gates
    loss = {"standard": 0, "sign": mu * np.sign(w), "proximal": moved.clip(-mu, mu)}[rule]

    w, a, weighted, shrink = (torch.tensor(array).float() for array in (w, a, weighted, shrink))
    shrink = None if rule == "standard" else shrink
    fused.descend(w, a, torch.tensor(gates), weighted, shrink, rule == "proximal")
    assert_close(w.numpy(), moved - loss, 1e-6)


def test_each_term_is_exact():
    rng = np.random.default_rng(0)
    weighted = torch.tensor(rng.normal(size=(64, 70)) * np.logspace(-20, 20, 70)).float()
    w = torch.zeros(70, 64)
    fused.descend(w, torch.ones(64), torch.eye(64).bool(), weighted, None, False)
    assert torch.equal(w, weighted.T)


@pytest.mark.parametrize("name", ["standard step", "IBP step", "flow step", FULL_BATCH])
def test_checks_steps_agree_through_the_kernel(card, name):
    (finding,) = compare(DENSE[name], [card])
    assert finding.passed


def test_check_would_see_a_full_batch_summed_in_the_accumulator():
    """A model of what the compiler makes of `b += tl.dot(piece, ones)` for each piece."""

    def descend(w, a, gates, weighted, shrink, proximal):
        b = np.zeros(w.shape, np.float32)
        for rest, ones in zip(weighted.split(64), gates.float().split(64), strict=True):
            for _ in range(3):
                piece = rest.bfloat16().float()
                b, rest = truncating_product(piece.numpy().T, ones.numpy(), b), rest - piece
        w += a * torch.tensor(b) - (shrink @ gates.float()) * w.sign()

    with card_with(descend) as card:
        (finding,) = compare(DENSE[FULL_BATCH], [card])
    assert finding.tolerance < finding.error < 1e-3


def test_a_run_over_several_tiles_matches_the_reference(card, monkeypatch):
    net, x, y = two_layer_case(width=300, dim=130, count=150)
    recipe = ib.Recipe(eps=0.002, epochs=1, batch_size=64, ramp=0.5)
    found, expected = (
        ib.train(net, ib.Dataset(x, y), recipe, backend=backend).net.w - net.w
        for backend in (retiled(card, monkeypatch, neurons=128), ib.get_backend("numpy"))
    )
    assert_close(found, expected, 2e-5)
