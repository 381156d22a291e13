import numpy as np
import pytest

import ibpbench as ib

DIGITS = ib.Dataset.from_labels(np.zeros((10, 28, 28)), range(10))


def test_the_small_cnn():
    net = ib.build_network("cnn", DIGITS, width=256)
    weights = [array.shape for array in net.parameters[::2]]
    assert weights == [(8, 1, 4, 4), (16, 8, 4, 4), (256, 784), (10, 256)]


def test_ibp_initialisation_spares_the_last_layer():
    first, hidden, last = ib.build_network("mlp", DIGITS, width=500).parameters[::2]
    assert first.std() == pytest.approx(np.sqrt(2 * np.pi) / 784, rel=0.01)
    assert np.abs(hidden).sum(axis=1).mean() == pytest.approx(2, rel=0.01)
    assert last.std() == pytest.approx(np.sqrt(2 / 500), rel=0.05)


def test_the_seed_sets_the_weights():
    nets = [ib.build_network("mlp", DIGITS, width=4, seed=seed) for seed in (0, 0, 1)]
    same = [(net.parameters[0] == nets[0].parameters[0]).all() for net in nets]
    assert same == [True, True, False]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("cnm", "did you mean 'cnn'"),
        ("two-layer", "the data has 10"),
        ([{"type": "dense"}], r"layer 0 \(dense\).*Flatten"),
        ([{"type": "batchnorm"}], "unknown type of layer 0 'batchnorm'"),
        ([{"type": "conv", "channels": 2}], r"layer 0 \(conv\) needs kernel"),
        ([{"type": "relu"}, {"type": "dense", "unit": 2}], "layer 1 'unit': did you mean 'units'"),
        ([{"type": "maxpool", "kernel": 29}], r"layer 0 \(maxpool\).*does not fit"),
        ([{"type": "flatten"}, {"type": "dense", "units": 10**12}], "GB of memory"),
    ],
)
def test_refusals(model, cause):
    with pytest.raises(ib.InputError, match=cause):
        ib.build_network(model, DIGITS, width=8)
