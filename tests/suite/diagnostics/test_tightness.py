import math

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.suite.diagnostics import tightness as module
from ibpbench.suite.diagnostics.probe import probe_for

REFERENCE = ib.get_backend("numpy")


def measured(net, data, **settings):
    probe = probe_for(ib.Diagnostics("tightness"), net, data, ib.Recipe(**settings), REFERENCE)
    return probe(net)["tightness"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"eps": 0.1}, (2 + 1) / (4 + 3)),
        ({"eps": 0}, (2 + 1) / (4 + 3)),
        ({"eps": 0.1, "clip": (0, 1)}, (2 / 2 + 1) / (4 / 2 + 3)),  # the first radius is halved
    ],
)
def test_by_hand(settings, expected):
    net = ib.TwoLayerNet([[3, 1], [1, 2], [-5, -5]], [1, -1, 1])  # the third gate is shut
    data = ib.Dataset([[1, 0.5], [1, 0.5]], [1, -1])
    assert measured(net, data, **settings) == pytest.approx(expected)


def test_a_dead_network_has_none():
    assert math.isnan(measured(ib.TwoLayerNet([[-1.0]], [1]), ib.Dataset([[1], [2]], [1, -1])))


def test_the_papers_start_has_the_root_of_two_over_the_width():
    net, data = ib.TwoLayerNet.random(800, 784), ib.load_dataset("mnist-2v5", limit=32)
    assert measured(net, data, eps=0.01) == pytest.approx(math.sqrt(2 / 800), rel=0.05)


def test_it_is_the_ratio_of_the_true_range_to_ibps_on_a_box_that_flips_no_gate(monkeypatch):
    monkeypatch.setattr(module, "_BLOCK_VALUES", 500)
    rng, eps = np.random.default_rng(0), 1e-7
    data = ib.Dataset.from_labels(rng.random((7, 2, 4, 4)), [0, 1, 2, 0, 1, 2, 2])
    conv = {"type": "conv", "channels": 3, "kernel": 3, "padding": 1}
    block = {"type": "residual", "body": [{"type": "tanh"}, conv, {"type": "batchnorm"}]}
    layers = [conv, block, {"type": "relu"}, {"type": "avgpool", "kernel": 2}, {"type": "flatten"}]
    net = ib.build_network([*layers, {"type": "dense"}], data)
    net = net.with_parameters([rng.normal(size=array.shape) / 3 for array in net.parameters])

    def margins(x, radius=0):
        return REFERENCE.rival_margins(net, x, data.labels, Perturbation(radius))[0]

    clean = margins(data.x)
    true_range = sum(np.abs(margins(data.x + step) - clean) for step in eps * np.eye(32))
    expected = np.mean(true_range / (clean - margins(data.x, eps)))
    assert 0.01 < expected < 0.5
    assert measured(net, data, eps=0.1) == pytest.approx(expected, rel=1e-5)
