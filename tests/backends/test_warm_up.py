"""The step at rate 0 that readies the two-layer network's loop."""

import numpy as np

import ibpbench as ib
from ibpbench.backends.compute.optimizers import Optimizer
from ibpbench.backends.execution.steps import Steps
from ibpbench.backends.torch import two_layer
from ibpbench.backends.trainer import Trainer
from tests.backends.cases import two_layer_case


def test_torch_makes_one_forward_pass_and_moves_no_weight(monkeypatch):
    net, x, y = two_layer_case(width=256, dim=40, count=16, zeros=0.7)
    net = ib.TwoLayerNet(net.w - np.linspace(0, 8, 256)[:, None], net.a)  # most gates are shut
    trainer = Trainer(ib.get_backend("torch"), net, x, y, Optimizer())
    forward, calls = two_layer.Kernels.forward, []
    monkeypatch.setattr(two_layer.Kernels, "forward", lambda *a: calls.append(1) or forward(*a))
    trainer.compile(Steps.constant(2, eps=0.01, lr=1))
    assert len(calls) == 1
    np.testing.assert_array_equal(trainer.network().w, net.w.astype(np.float32))
