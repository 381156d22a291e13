"""Small model files that ask for absurd memory, or for more nesting than Python can follow."""

import json

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.suite.formats import native
from ibpbench.suite.runs.encoding import DamagedError
from ibpbench.suite.runs.weights import WeightFiles
from tests.suite.formats.onnx_graphs import IMAGE, VECTOR, draw, node, step, write

DEEP = "[" * 100_000 + "]" * 100_000


def nested_blocks(levels):
    layers = [ib.ReLU()]
    for _ in range(levels):
        layers = [ib.Residual(layers)]
    return ib.Network(2, layers)


@pytest.mark.parametrize(
    ("shape", "steps"),
    [
        (("n", 10**9), [step("Relu")]),
        ((10**9, 2), [step("Relu")]),
        ((2**62,) * 40, [step("Relu")]),
        (IMAGE, [step("Conv", draw(2, 2, 1, 1), pads=[10**5] * 4, strides=[10**5] * 2)]),
        (IMAGE, [step("MaxPool", kernel_shape=[1, 1], strides=[2**62] * 2)]),
    ],
    ids=["features", "batch", "axes", "padding", "stride"],
)
def test_an_onnx_file_past_the_limit_on_tensors(shape, steps, tmp_path):
    write(tmp_path / "net.onnx", shape, steps)
    with pytest.raises(ib.InputError, match="past the limit of 100,000,000"):
        ib.load_model(tmp_path / "net.onnx")


def test_a_constant_that_nothing_reads_is_not_computed(tmp_path):
    doubling = [step("Concat", ..., ..., axis=0)] * 40
    steps = [node("Identity", np.ones(2)), *doubling, node("Relu", "x")]
    write(tmp_path / "net.onnx", VECTOR, steps)
    assert ib.load_model(tmp_path / "net.onnx").layers == (ib.ReLU(),)


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        (DEEP, "nested too deeply"),
        (f'{{"version": {"9" * 5000}}}', "damaged"),
        (json.dumps({"version": 10**400}), r"format 1\.0e\+400"),
    ],
    ids=["nested", "5000-digits", "400-digits"],
)
def test_absurd_metadata(description, cause, tmp_path):
    native.write_tensors(tmp_path / "net.safetensors", {}, {"ibpbench.network": description})
    with pytest.raises(ib.InputError, match=cause):
        ib.load_model(tmp_path / "net.safetensors")


def test_blocks_past_the_limit_are_written_as_a_graph_and_never_read_as_lists(
    tmp_path, monkeypatch
):
    path = tmp_path / "net.safetensors"
    for depth in 50, 51:
        ib.save_model(nested_blocks(depth), path)
        assert len(ib.load_model(path).graph.nodes) == len(nested_blocks(depth).graph.nodes)
    with monkeypatch.context() as patch:
        patch.setattr("ibpbench.backends.network.stacks.MAX_NESTING", 51)
        ib.save_model(nested_blocks(51), path)
    with pytest.raises(ib.InputError, match="nested past the limit of 50"):
        ib.load_model(path)


@pytest.mark.parametrize("header", [DEEP, '{"format": Infinity}'], ids=["nested", "infinite"])
def test_a_checkpoint_with_absurd_metadata_is_damaged(header, tmp_path):
    files = WeightFiles(tmp_path)
    native.write_tensors(files.checkpoint, {}, {"ibpbench.checkpoint": header})
    with pytest.raises(DamagedError):
        files.read_checkpoint()
