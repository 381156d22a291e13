"""Networks as modules. The oracle is the NumPy reference."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import ibpbench as ib
from ibpbench.backends.numpy.rules import forward
from tests.backends.random_networks import random_network


@pytest.mark.parametrize("seed", range(60))
def test_a_module_has_the_function_and_the_parameters_in_order(seed):
    net, x, _ = random_network(seed)
    module = ib.to_torch(net)
    outputs = module(torch.tensor(x)).detach()
    np.testing.assert_allclose(outputs, forward(net.graph, x), rtol=1e-11, atol=1e-13)
    for ours, theirs in zip(net.parameters, module.parameters(), strict=True):
        np.testing.assert_array_equal(ours.ravel(), theirs.detach().ravel())


def test_the_two_layer_network_becomes_plain_layers_with_a_frozen_readout():
    net = ib.TwoLayerNet.random(16, 5)
    module = pickle.loads(pickle.dumps(ib.to_torch(net)))
    assert [type(part) for part in module] == [nn.Linear, nn.ReLU, nn.Linear]
    found = [(p.dtype, p.requires_grad) for p in module.parameters()]
    assert found == [(torch.float32, True), (torch.float32, False)]
    x = np.random.default_rng(0).random((3, 5))
    expected = np.maximum(x @ net.w.T, 0) @ net.a / 4
    np.testing.assert_allclose(module.double()(torch.tensor(x)).detach()[:, 0], expected)


def test_a_frozen_first_layer_does_not_round_the_trained_ones():
    frozen = ib.Dense(np.ones((1, 1), np.float32), frozen=True)
    assert ib.to_torch(ib.Network((1,), [frozen, ib.Dense([[0.1]])]))[1].weight.item() == 0.1


def test_the_names_import_no_framework():
    code = (
        "import sys, ibpbench as ib; ib.from_torch, ib.to_torch; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
