import numpy as np
import onnx
import pytest

from ibpbench.backends.network.activations import Clamp, LeakyReLU, ReLU
from ibpbench.backends.network.layers import AvgPool, BatchNorm, Dense, Flatten, MaxPool, Reshape
from ibpbench.backends.network.networks import Network, TwoLayerNet
from ibpbench.errors import InputError
from ibpbench.suite.formats.models import read_model, save_model
from tests.backends.random_networks import random_network
from tests.suite.formats.onnx_graphs import outputs, run
from tests.suite.formats.samples import every_layer


def assert_round_trip(net, path):
    save_model(net, path)
    onnx.checker.check_model(path, full_check=True)
    x, (theirs,) = run(path)
    ours = outputs(net.as_network(), x)
    assert theirs.shape == ours.shape
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(outputs(read_model(path), x), theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "net",
    [
        every_layer(),
        every_layer(outputs=1),
        TwoLayerNet.random(7, 5),
        Network((2,), [Dense(np.array([[1.0, 2.0]]), np.array([5.0])), ReLU()]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_exports_give_our_outputs(net, tmp_path):
    assert_round_trip(net, tmp_path / "net.onnx")


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.filterwarnings("ignore:float64 weights")
def test_random_networks_of_every_layer(seed, tmp_path):
    assert_round_trip(random_network(seed)[0], tmp_path / "net.onnx")


@pytest.mark.parametrize("padding", [0, 1, [(0, 1), (2, 0)]])
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pools_that_pad_or_hang_over(padding, ceil_mode, tmp_path):
    window = 3, (2, 3), padding, ceil_mode
    for pool in MaxPool(*window), AvgPool(*window), AvgPool(*window, count_padding=False):
        assert_round_trip(Network((2, 6, 8), [pool, Flatten()]), tmp_path / "net.onnx")


@pytest.mark.filterwarnings("error")
def test_an_image_that_is_first_given_other_sides_gets_a_warning(tmp_path):
    def reshaping(shape):
        return Network(shape, [Reshape((1, 4, 6)), MaxPool((1, 2)), Flatten()])

    for shape in (24,), (1, 1, 24), (4, 6, 1):
        assert_round_trip(reshaping(shape), tmp_path / "net.onnx")
    with pytest.warns(UserWarning, match=r"input \(4, 2, 3\) is reshaped to \(1, 4, 6\)"):
        assert_round_trip(reshaping((4, 2, 3)), tmp_path / "net.onnx")


@pytest.mark.filterwarnings("error")
def test_the_usual_settings_raise_no_warning(tmp_path):
    layers = [BatchNorm(*np.ones((4, 2), np.float32)), LeakyReLU(), Clamp(-0.1, 0.1)]
    assert_round_trip(Network((2,), layers), tmp_path / "net.onnx")


def test_rounded_weights_are_not_silent(tmp_path):
    path = tmp_path / "net.onnx"
    with pytest.warns(UserWarning, match="rounded to float32"):
        save_model(every_layer(dtype=np.float64), path)
    for layer in Dense([[1e39]]), Clamp(high=1e39):
        with pytest.raises(InputError, match="overflow"):
            save_model(Network((1,), [layer]), path)
