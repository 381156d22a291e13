import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from ibpbench.backends.network.networks import Network, TwoLayerNet
from ibpbench.errors import InputError, UnavailableError
from ibpbench.suite.formats.models import load_model, save_model
from ibpbench.suite.formats.native import NewerFormatError, network_digest, pack, write_tensors
from tests.backends.random_networks import random_network
from tests.suite.formats.samples import every_layer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.safetensors"


def assert_same(left, right):
    assert type(left) is type(right)
    is_network = isinstance(left, Network)
    for name in ("input_shape", "layers", "classes") if is_network else vars(left):
        ours, theirs = getattr(left, name), getattr(right, name)
        if name in ("layers", "body", "shortcut"):
            for pair in zip(ours, theirs, strict=True):
                assert_same(*pair)
        elif isinstance(ours, np.ndarray):
            np.testing.assert_array_equal(ours, theirs, strict=True)
        else:
            assert ours == theirs


@pytest.mark.parametrize(
    "net", [TwoLayerNet.random(5, 3), every_layer(), every_layer(dtype=np.float64)]
)
def test_everything_is_kept(net, path):
    save_model(net, path)
    assert_same(load_model(path), net)


@pytest.mark.parametrize("seed", range(10))
def test_every_kind_of_layer_is_kept(seed, path):
    net, _, _ = random_network(seed)
    save_model(net, path)
    assert_same(load_model(path), net)


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx"])
def test_classes_are_kept_and_are_not_in_the_digest(suffix, path):
    plain = TwoLayerNet.random(5, 3)
    net = plain.with_classes(("thé, noir", '"1.5"'))
    save_model(net, path.with_suffix(suffix))
    assert load_model(path.with_suffix(suffix)).classes == net.classes
    assert network_digest(net) == network_digest(plain)


@pytest.mark.parametrize(
    ("name", "digest"), [("layers", "bbca0d6ad62f"), ("two-layer", "b899312bc295")]
)
def test_the_digest_is_the_one_in_the_keys_of_stored_runs(name, digest):
    stored = Path(__file__).parents[2] / "release" / "6ac0255" / "models" / f"{name}.safetensors"
    assert network_digest(load_model(stored)).startswith(digest)


def test_a_file_may_carry_more(path):
    tensors, metadata = pack(every_layer())
    write_tensors(path, tensors | {"moment": np.ones(3)}, metadata | {"epoch": "3"})
    assert_same(load_model(path), every_layer())


def test_saving_does_not_copy_the_weights(path):
    net = TwoLayerNet.random(1000, 1000)
    tracemalloc.start()
    save_model(net, path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < net.w.nbytes / 10


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: b"",
        lambda raw: raw[:-5],
        lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]),
        lambda raw: raw.replace(b"maxpool", b"avgpool"),
        lambda raw: raw.replace(b"version", b"vers1on"),
        lambda raw: raw.replace(b"network.9.bias", b"netw0rk.9.bias"),
        lambda raw: b"\xff" * 8 + raw[8:],
    ],
)
def test_damage_is_named(damage, path):
    save_model(every_layer(), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"net\.safetensors.* damaged"):
        load_model(path)


def test_newer_and_foreign_files_are_refused(path):
    write_tensors(path, {}, {"ibpbench.network": json.dumps({"version": 99})})
    with pytest.raises(NewerFormatError, match=r"format 99.*upgrade"):
        load_model(path)
    write_tensors(path, {"weight": np.ones(1)}, {})
    with pytest.raises(InputError, match="holds no ibpbench network"):
        load_model(path)


def test_bad_paths_are_named(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load_model(tmp_path / "absent.onnx")
    with pytest.raises(InputError, match="is a folder"):
        load_model(tmp_path)
    with pytest.raises(InputError, match=r"must end in \.safetensors or \.onnx"):
        save_model(every_layer(), tmp_path / "net.pt")


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(UnavailableError, match="the onnx extra"):
        save_model(every_layer(), tmp_path / "net.onnx")
