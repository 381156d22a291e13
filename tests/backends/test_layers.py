"""The layers' definitions against PyTorch's own modules, and what the layers refuse."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import ibpbench as ib
from ibpbench.backends.network.stacks import KINDS, lowered
from ibpbench.backends.numpy.rules import forward, pull_back
from tests.backends.cases import assert_close
from tests.backends.random_networks import NOT_DRAWN, kinds_in, random_network

RNG = np.random.default_rng(0)


def assert_same(layer, function, x):
    graph = lowered([layer], x.shape[1:])
    expected = function(torch.tensor(x)).numpy()
    assert graph.shapes[-1] == expected.shape[1:]
    assert_close(forward(graph, x), expected, 1e-14)


@pytest.mark.parametrize("sides", [(7,), (6, 7)])
def test_pooling_is_that_of_torch(sides):
    x = RNG.normal(size=(2, 2, *sides)) - 1
    average, largest = (getattr(torch.nn, f"{kind}Pool{len(sides)}d") for kind in ("Avg", "Max"))
    for kernel, stride, padding, ceil in itertools.product(
        [2, 3], [1, 2, 3], [0, 1], [False, True]
    ):
        settings = kernel, stride, padding
        assert_same(ib.MaxPool(*settings, ceil), largest(*settings, ceil_mode=ceil), x)
        for counted in False, True:
            assert_same(ib.AvgPool(*settings, ceil, counted), average(*settings, ceil, counted), x)


@pytest.mark.parametrize("axes", [1, 2])
def test_convolution_is_that_of_torch(axes):
    x, convolve = RNG.normal(size=(2, 4, 7, 8)[: 2 + axes]), getattr(functional, f"conv{axes}d")
    weight, bias = RNG.normal(size=(6, 2, 3, 2)[: 2 + axes]), RNG.normal(size=6)
    layer = ib.Conv(weight, bias, 2, [(0, 1)] * axes, dilation=2, groups=2)
    arrays = torch.tensor(weight), torch.tensor(bias)
    assert_same(layer, lambda z: convolve(functional.pad(z, (0, 1) * axes), *arrays, 2, 0, 2, 2), x)


def test_the_other_layers_are_those_of_torch():
    x, variance = RNG.normal(size=(2, 3, 4, 5)), RNG.random(3)
    weight, bias, mean = RNG.normal(size=(3, 3))
    arrays = [torch.tensor(array) for array in (mean, variance, weight, bias)]
    for layer, function in [
        (ib.BatchNorm(weight, bias, mean, variance), lambda z: functional.batch_norm(z, *arrays)),
        (ib.LeakyReLU(0.2), torch.nn.LeakyReLU(0.2)),
        (ib.Sigmoid(), torch.sigmoid),
        (ib.Tanh(), torch.tanh),
        (ib.Clamp(-0.5, 1), torch.nn.Hardtanh(-0.5, 1)),
        (ib.Permute((2, 0, 1)), lambda z: z.permute(0, 3, 1, 2)),
        (ib.Pad([(1, 0), (-1, 2), (0, -2)]), lambda z: functional.pad(z, (0, -2, -1, 2, 1, 0))),
        (ib.Residual([ib.Tanh()], [ib.ReLU()]), lambda z: z.tanh() + z.relu()),
    ]:
        assert_same(layer, function, x)


def test_the_first_random_networks_use_every_layer():
    assert (
        kinds_in(*(random_network(seed)[0] for seed in range(10)))
        == set(KINDS.values()) - NOT_DRAWN
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_derivatives_of_the_reference_match_its_differences(seed):
    net, x, _ = random_network(seed)
    rng = np.random.default_rng(seed)
    weights, step = rng.normal(size=(len(x), net.outputs)), 1e-6 * rng.normal(size=x.shape)
    change = forward(net.graph, x + step) - forward(net.graph, x - step)
    slope = np.vdot(pull_back(net.graph, x, weights), 2 * step)
    assert slope == pytest.approx(np.vdot(weights, change), rel=1e-5, abs=1e-14)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (ib.Conv(np.ones((3, 2, 1, 1)), groups=2), "3 outputs do not divide into 2 groups"),
        (ib.Conv(np.ones((1, 4, 3, 3)), dilation=3), r"\(7, 7\) window does not fit"),
        (ib.Conv(np.ones((1, 4, 3))), r"shape \(outputs, inputs, height, width\)"),
        (ib.MaxPool(2, padding=2), "padding must be smaller"),
        (ib.AvgPool(2, ceil_mode=1), "ceil_mode must be true or false"),
        (ib.Affine(np.ones(5)), "5 values for 4 channels"),
        (ib.BatchNorm(variance=-1), "variance must be positive"),
        (ib.BatchNorm(variance=0, epsilon=0), "variance must be positive"),
        (ib.LeakyReLU(-0.1), "slope must lie between 0 and 1"),
        (ib.Clamp(1, 0), "low must not exceed high"),
        (ib.Permute((0, 1, 1)), "each of 0 to 2 once"),
        (ib.Reshape((7, 7)), "do not fill"),
        (ib.Pad([(0, 0), (-3, -2), (0, 0)]), "crops away all"),
        (ib.Residual([ib.MaxPool(2)]), r"body gives \(4, 2, 3\) but its shortcut gives"),
        (ib.Residual([], [ib.Dense([[1]])]), r"shortcut layer 0 \(Dense\): it takes a vector"),
        (ib.Residual(ib.ReLU()), "body layers must be a list of layers"),
    ],
)
def test_a_layer_that_does_not_fit_is_named(layer, cause):
    with pytest.raises(ib.InputError, match=f"layer 0 .*{cause}"):
        ib.Network((4, 5, 6), [layer, ib.Flatten()])
