"""Packed files, and graphs whose inputs and outputs are not one batch each."""

import gzip

import numpy as np
import onnx
import pytest

import ibpbench as ib
from tests.suite.formats.onnx_graphs import (
    IMAGE,
    VECTOR,
    assert_matches_runtime,
    draw,
    outputs,
    run,
    step,
    write,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def test_a_gzipped_file_loads(path):
    write(path, VECTOR, [step("Gemm", draw(4, 3))])
    packed = path.with_name("other.onnx.gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    assert_matches_runtime(ib.load_model(packed), path)
    packed.write_bytes(packed.read_bytes()[:-9])
    with pytest.raises(ib.InputError, match=r"other\.onnx\.gz is damaged"):
        ib.load_model(packed)


@pytest.mark.parametrize(
    ("shape", "steps", "example"),
    [
        ((2, 5, 4), [step("Unsqueeze", [0]), step("Conv", draw(3, 2, 2, 2))], (2, 5, 4)),
        ((2, 5, 4), [step("Sub", draw(2, 1, 1)), step("Reshape", [-1])], (2, 5, 4)),
        ((3, 4), [step("Transpose"), step("Reshape", [-1]), step("MatMul", draw(12, 2))], (3, 4)),
        ((2, 4), [step("Add", draw(2, 4))], (8,)),
        ((3, 4), [step("MatMul", draw(4, 2))], (4,)),
    ],
)
def test_a_first_axis_is_a_batch_unless_the_graph_mixes_along_it(shape, steps, example, path):
    write(path, shape, steps)
    net = ib.load_model(path)
    assert net.input_shape == example
    assert_matches_runtime(net, path)


def test_a_graph_with_no_batch_axis_is_refused_at_the_node_that_is_to_blame(path):
    write(path, (3, 4), [step("Reshape", [-1]), step("Hardmax")])
    with pytest.raises(ib.InputError, match=r"node 1 \(Hardmax\)"):
        ib.load_model(path)


def assert_joined(path):
    with pytest.warns(UserWarning, match="are joined"):
        net = ib.load_model(path)
    x, theirs = run(path)
    ours = outputs(net, x)
    expected = np.hstack([part.reshape(len(ours), -1) for part in theirs])
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)


def test_several_outputs_are_joined_in_order(path):
    head = [step("Flatten"), step("Gemm", draw(48, 2)), step("Sigmoid")]
    write(path, IMAGE, [step("Conv", draw(3, 2, 3, 3)), *head], outputs=["t3", "t0", "t2"])
    assert_joined(path)
    write(path, (4,), [step("MatMul", draw(4, 3)), step("Relu")], outputs=["t0", "t1"])
    assert_joined(path)


def test_each_part_of_a_split_can_be_read(path):
    write(path, VECTOR, [step("Split", [1, 3], axis=1), step("Tanh")], outputs=["rest", "t1"])
    model = onnx.load(path)
    model.graph.node[0].output.append("rest")
    onnx.save(model, path)
    assert_joined(path)


def test_a_softmax_on_one_of_several_outputs_is_never_dropped(path):
    write(path, VECTOR, [step("Relu"), step("Softmax")], outputs=["t1", "t0"])
    assert_joined(path)
    write(path, VECTOR, [step("Relu"), step("LogSoftmax")], outputs=["t0", "t1"])
    with pytest.raises(ib.InputError, match=r"joining its outputs .*t1.*LogSoftmax"):
        ib.load_model(path)
