"""AdamW, averaged weights and population statistics, against PyTorch's own."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import ibpbench as ib
from ibpbench.backends.network.layers import tracked
from ibpbench.suite.training.loop import RunInProgress
from ibpbench.suite.training.schedule import population_batches
from tests.backends.cases import assert_close

NUMPY, TORCH = ib.get_backend("numpy"), ib.get_backend("torch", dtype="float64")
IMAGES = ib.Dataset.from_labels(np.random.default_rng(0).random((14, 1, 4, 4)), [0, 1] * 7)
NORMED = [{"type": "batchnorm"}, {"type": "relu"}]
CONV, DENSE = {"type": "conv", "channels": 2, "kernel": 3}, {"type": "dense", "units": 3}
CNN = ib.build_network(
    [CONV, *NORMED, {"type": "flatten"}, DENSE, *NORMED, {"type": "dense"}], IMAGES, init="he"
)
TWO_LAYER = ib.TwoLayerNet.random(8, 16)
RECIPE = ib.Recipe(eps=0.01, epochs=3, batch_size=None, lr=0.05)


def arrays(net):
    stored = [*net.parameters, *net.as_network().graph.arrays(tracked)]
    return np.concatenate([array.ravel() for array in stored])


def test_adamw_takes_pytorchs_steps(backend):
    w = torch.tensor(TWO_LAYER.w, dtype=torch.float64)
    rule = torch.optim.AdamW([w], lr=0.05, weight_decay=0.5)
    for _ in range(3):
        net = ib.TwoLayerNet(w.numpy(), TWO_LAYER.a)
        _, (grad,) = NUMPY.loss_and_grad(net, IMAGES.x, IMAGES.y, eps=0.01)
        w.grad = torch.tensor(grad / len(IMAGES))
        rule.step()
    recipe = replace(RECIPE, optimizer="adamw", weight_decay=0.5)
    assert_close(ib.train(TWO_LAYER, IMAGES, recipe, backend=backend).net.w, w.numpy(), 1e-10)


def check_average(net, y, backend):
    seen = []
    ib.train(net, IMAGES, RECIPE, backend=TORCH, on_evaluation=lambda _, net: seen.append(net))
    run = ib.train(net, IMAGES, replace(RECIPE, average=0.9), backend=backend)
    expected = np.average(list(map(arrays, seen[1:])), axis=0, weights=[0.81, 0.9, 1])
    assert_close(arrays(run.net), expected, 1e-10)
    margins = NUMPY.margins(run.net, IMAGES.x, y, eps=0.01)
    assert run.history["loss"][-1] == pytest.approx(np.logaddexp(0, -margins).mean(), rel=1e-10)


def test_the_average_is_what_is_returned_and_measured(backend):
    check_average(TWO_LAYER, IMAGES.y, backend)


def test_running_statistics_are_averaged_with_the_weights(framework):
    check_average(CNN, IMAGES.labels, framework)


def test_population_statistics_are_pytorchs_for_the_averaged_weights(rehearsed):
    recipe = replace(RECIPE, epochs=2, batch_size=7, average=0.5, statistics="population")
    run = ib.train(CNN, IMAGES, recipe, backend=rehearsed)
    module, x = ib.to_torch(run.net).double(), torch.tensor(IMAGES.x).reshape(-1, 1, 4, 4)
    batches = [x[rows] for rows in population_batches(recipe, len(x), CNN)]
    torch.optim.swa_utils.update_bn(batches, module)
    stored = [b.numpy() for name, b in module.named_buffers() if "running" in name]
    assert_close(np.concatenate(run.net.graph.arrays(tracked)), np.concatenate(stored), 1e-10)
    margins = NUMPY.margins(run.net, IMAGES.x, IMAGES.labels, eps=0.01)
    assert run.history["loss"][-1] == pytest.approx(np.logaddexp(0, -margins).mean(), rel=1e-10)
    running = ib.train(CNN, IMAGES, replace(recipe, statistics="running"), backend=TORCH)
    for found, expected in zip(run.net.parameters, running.net.parameters, strict=True):
        assert_close(found, expected, 1e-10)
    assert run.fallback is None


def test_every_example_counts_alike_however_the_data_is_sorted_and_a_frozen_norm_stays():
    x = np.sort(np.random.default_rng(0).random((1000, 2)), axis=0)
    fixed = ib.BatchNorm(*np.ones((4, 2)), frozen=True)
    net = ib.Network(2, [ib.BatchNorm(*np.ones((4, 2))), fixed])
    recipe = ib.Recipe(epochs=1, batch_size=333, lr=0.1, statistics="population")
    first, second = ib.train(net, ib.Dataset(x, [1, -1] * 500), recipe, backend=TORCH).net.layers
    np.testing.assert_allclose(first.mean, x.mean(axis=0))
    np.testing.assert_allclose(first.variance, x.var(axis=0), rtol=0.01)
    np.testing.assert_array_equal([second.mean, second.variance], 1)


def test_population_statistics_are_those_of_augmented_images():
    x = np.tile([0.0, 1.0], (400, 1, 1, 1))
    layers = [{"type": "flatten"}, {"type": "batchnorm"}]
    data = ib.Dataset.from_labels(x, [0, 1] * 200)
    recipe = ib.Recipe(epochs=1, lr=0.1, flip=True, statistics="population")
    net = ib.train(ib.build_network(layers, data), data, recipe, backend=TORCH).net
    np.testing.assert_allclose(net.layers[1].mean, 0.5, atol=0.1)


def test_the_start_has_population_statistics_too_so_that_they_are_not_taken_for_divergence():
    net = ib.build_network("mlp", IMAGES, width=32, depth=4, batch_norm=True)
    recipe = replace(RECIPE, eps=0.3, epochs=1, lr=1e-12, statistics="population")
    run = ib.train(net, IMAGES, recipe, backend=TORCH)
    assert run.history["loss"][1] == pytest.approx(run.history["loss"][0], rel=1e-3)


def test_what_cannot_act_is_refused():
    with pytest.raises(ib.InputError, match="average must be"):
        ib.Recipe(average=1)
    with pytest.raises(ib.InputError, match="statistics needs"):
        ib.train(CNN, IMAGES, replace(RECIPE, batch_size=1, statistics="population"), backend=TORCH)


@pytest.mark.parametrize(("lr", "diverges"), [(1e-9, False), (1e6, True)])
def test_running_statistics_that_settle_are_no_divergence(lr, diverges):
    faint = ib.Dataset.from_labels(IMAGES.x.reshape(14, -1) / 100, IMAGES.labels)
    net = ib.build_network([DENSE, *NORMED, DENSE, *NORMED, {"type": "dense"}], faint, init="he")
    recipe = replace(RECIPE, eps=0.1, epochs=120, eval_every=120, optimizer="adam", lr=lr)
    unbroken = RunInProgress(net, faint, recipe, backend=TORCH)
    next(unbroken.epochs())
    resumed = RunInProgress(unbroken.checkpoint(), faint, recipe, backend=TORCH)
    list(resumed.epochs())
    first, last = resumed.result().history["loss"]
    assert 100 * max(first, 1) < last < np.inf
    assert (resumed.result().status == "diverged") == diverges
