"""torch's closed forms for clipped boxes, against the reference."""

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.compute.optimizers import Optimizer
from ibpbench.backends.execution.steps import Steps
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.backends.trainer import Trainer
from ibpbench.backends.two_layer.model import TwoLayerModel
from tests.backends.cases import assert_close, retiled, two_layer_case


@pytest.mark.parametrize("clip", [(0, 1), (-0.02, 1.5), (0.5, 1.5), (-1.5, -0.5)])
@pytest.mark.parametrize(
    ("optimizer", "kappa"), [(Optimizer(), 0), (Optimizer(), 0.3), (Optimizer("adam"), 0)]
)
def test_training_and_margins_whether_or_not_the_range_holds_zero(
    monkeypatch, clip, optimizer, kappa
):
    net, x, y = two_layer_case(width=300, dim=12, count=48, zeros=0.7)
    x = x + (clip[0] if abs(clip[0]) >= 0.5 else 0)
    torch = retiled(ib.get_backend("torch", dtype="float64"), monkeypatch, neurons=128)
    ours, reference = (
        Trainer(backend, net, x, y, optimizer, perturbation=Perturbation(clip=clip))
        for backend in (torch, ib.get_backend("numpy"))
    )
    assert isinstance(ours._model, TwoLayerModel)
    for trainer in ours, reference:
        trainer.advance(
            Steps(np.linspace(0, 0.05, 4), np.full(4, 0.1), np.full(4, kappa), np.arange(48), 12)
        )
    assert_close(ours.network().w - net.w, reference.network().w - net.w, 1e-8)
    assert_close(ours.margins([0, 0.05, 0.7]), reference.margins([0, 0.05, 0.7]), 1e-10)


def test_the_gram_matrix_is_left_to_the_general_code():
    found, expected = (
        ib.get_backend(name, dtype="float64").gram(*two_layer_case(zeros=0.5), eps=0.1, clip=(0, 1))
        for name in ("torch", "numpy")
    )
    assert_close(found, expected, 1e-12)
