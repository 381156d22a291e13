import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from ibpbench.backends.layers import Dense, ReLU
from ibpbench.backends.networks import Network, TwoLayerNet
from ibpbench.backends.registry import get_backend
from ibpbench.errors import InputError
from ibpbench.suite.formats.models import load_model, save_model
from tests.suite.formats.samples import every_layer

REFERENCE = get_backend("numpy")
FILES = Path(__file__).parents[2] / "reference"
IMAGE, VECTOR = ("n", 2, 6, 6), ("n", 4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def draw(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def step(operator, *inputs, **attributes):
    """A node. Among its inputs, ... is the last node's output, which by default comes first."""
    chained = any(entry is ... for entry in inputs)
    return operator, inputs if chained else (..., *inputs), attributes


def write(path, shape, steps, opset=18):
    nodes, constants, last = [], [], "x"
    for operator, inputs, attributes in steps:
        names = []
        for entry in inputs:
            if entry is not ... and not isinstance(entry, str):
                constants.append(numpy_helper.from_array(np.asarray(entry), f"c{len(constants)}"))
                entry = constants[-1].name
            names.append(last if entry is ... else entry)
        last = f"t{len(nodes)}"
        nodes.append(helper.make_node(operator, names, [last], **attributes))
    given = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
    produced = helper.make_tensor_value_info(last, onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "graph", [given], [produced], constants)
    opsets = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def assert_matches_runtime(net, path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    (given,) = session.get_inputs()
    x = draw(*(side if isinstance(side, int) else 3 for side in given.shape))
    (theirs,) = session.run(None, {given.name: x})
    x = x.reshape(-1, *net.input_shape)
    ours, _ = REFERENCE.bounds(net, x, x)
    ours = np.stack([ours, 0 * ours], axis=1) if net.outputs == 1 else ours
    assert ours.any()
    np.testing.assert_allclose(ours, theirs.reshape(len(x), -1), rtol=1e-4, atol=1e-5)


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
def test_exports_give_our_outputs(net, path):
    save_model(net, path)
    onnx.checker.check_model(path, full_check=True)
    assert_matches_runtime(net, path)
    assert_matches_runtime(load_model(path), path)


def test_rounding_on_export_is_not_silent(path):
    with pytest.warns(UserWarning, match="rounded to float32"):
        save_model(every_layer(dtype=np.float64), path)
    with pytest.raises(InputError, match="overflow"):
        save_model(Network((1,), [Dense([[1e39]])]), path)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_imports_match_the_reference_values(name):
    net, saved = load_model(FILES / f"{name}.onnx"), np.load(FILES / f"{name}.npz")
    x = saved["x"].reshape(len(saved["x"]), -1)
    box = (x - saved["eps"]).clip(0, 1), (x + saved["eps"]).clip(0, 1)
    np.testing.assert_allclose(REFERENCE.bounds(net, x, x)[0], saved["logits"], atol=1e-12)
    expected = saved["lower"], saved["upper"]
    np.testing.assert_allclose(REFERENCE.bounds(net, *box), expected, atol=1e-12)


def batch_norm(gain, **attributes):
    size = len(gain)
    statistics = draw(1, size)[0], draw(2, size)[0], 0.1 + draw(size) ** 2
    return step("BatchNormalization", np.float32(gain), *statistics, **attributes)


ACCEPTED = {
    "gemm": (VECTOR, [step("Gemm", draw(4, 3), draw(1, 3), alpha=0.3, beta=-1.7)]),
    "gemm with one bias": (VECTOR, [step("Gemm", draw(3, 4), draw(1), transB=1)]),
    "matmul": ((1, 1, 4), [step("MatMul", draw(4, 3)), step("Add", draw(3), ...), step("Relu")]),
    "no batch axis": ((4,), [step("MatMul", draw(4, 3)), step("Add", draw(3))]),
    "two biases": (VECTOR, [step("Gemm", draw(4, 3), draw(3)), step("Add", draw(1, 3))]),
    "column": ((1, 4, 1), [step("Flatten"), step("Gemm", draw(4, 3))]),
    "fixed batch": ((5, 2, 2), [step("Reshape", [5, -1]), step("Gemm", draw(4, 3))]),
    "to an image": (("n", 72), [step("Reshape", [0, 2, 6, 6]), step("Conv", draw(2, 2, 3, 3))]),
    "normalise": (IMAGE, [step("Sub", draw(2, 1, 1)), step("Div", np.float32(0.3))]),
    "by pixel": (IMAGE, [step("Conv", draw(2, 2, 1, 1)), step("Sub", draw(1, 2, 6, 6))]),
    "scale by column": (IMAGE, [step("Div", draw(6)), step("Mul", np.abs(draw(6, 1)), ...)]),
    "negative scale": (IMAGE, [step("Sub", draw(1), ...), step("Div", np.float32(-3))]),
    "batch norm": (IMAGE, [step("Conv", draw(2, 2, 1, 1)), batch_norm([2, 0.5], epsilon=0.1)]),
    "batch norm of any sign": (VECTOR, [step("Relu"), batch_norm([2, -1, 0, 1])]),
    "same": (IMAGE, [step("Conv", draw(2, 2, 4, 3), auto_pad="SAME_UPPER", strides=[2, 1])]),
    "valid": (IMAGE, [step("MaxPool", kernel_shape=[3, 2], auto_pad="VALID")]),
    "idle ceil": (IMAGE, [step("AveragePool", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)]),
    "global": (IMAGE, [step("GlobalMaxPool"), step("Squeeze", [2, 3]), step("Unsqueeze", [1])]),
    "mean": (IMAGE, [step("ReduceMean", [-1, -2], keepdims=0), step("Gemm", draw(2, 2))]),
    "no-ops": (IMAGE, [step("Pad", [0] * 8), step("Dropout"), step("Identity")]),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_imports_match_the_runtime(name, path):
    write(path, *ACCEPTED[name])
    assert_matches_runtime(load_model(path), path)


def test_import_rounds_no_weight(path):
    weight = draw(3, 4)
    write(path, VECTOR, [step("Gemm", weight, transB=1), batch_norm([3, 5, 7])])
    dense, scale, shift = load_model(path).layers
    np.testing.assert_array_equal(dense.weight, weight, strict=True)
    _, offset, mean, _ = batch_norm([3, 5, 7])[1][1:]
    assert (dense.bias == -mean).all()
    assert (shift.mean == -offset).all()
    assert scale.std.dtype == np.float64


@pytest.mark.parametrize(
    ("shape", "steps", "message"),
    [
        (VECTOR, [step("Sigmoid")], "operator 'Sigmoid'"),
        (VECTOR, [step("Softmax")], "export the logits"),
        (VECTOR, [step("Cast", to=6)], "operator 'Cast'"),
        (IMAGE, [step("Transpose", perm=[0, 2, 3, 1])], "operator 'Transpose'"),
        (VECTOR, [step("Relu", domain="mine")], "domain 'mine'"),
        (VECTOR, [step("Relu", slope=0.5)], "attribute slope = 0.5"),
        (VECTOR, [step("Flatten", order=1)], "attribute order"),
        (VECTOR, [step("Relu"), step("Add", "x")], "skip connections"),
        (VECTOR, [step("Mul", ..., ...)], "skip connections"),
        (VECTOR, [step("Add", "absent")], "'absent' is not a weight"),
        (VECTOR, [step("Div", draw(4), ...)], "first input"),
        (VECTOR, [step("MatMul", draw(4, 1), ...)], "first input"),
        (VECTOR, [step("Div", np.float32(0))], "divides by zero"),
        (VECTOR, [step("Add", draw(2, 4))], "does not fit"),
        (VECTOR, [step("Add", np.float32("nan"))], "must be finite"),
        ((2, 4), [step("Add", draw(2, 4))], "differs between the examples"),
        ((2, 4), [step("Reshape", [1, 8])], "mixes the examples"),
        (VECTOR, [step("Reshape", [1, 5])], "not valid"),
        (VECTOR, [step("Gemm", draw(4, 4), transA=1)], "transA = 1"),
        (VECTOR, [step("Gemm", np.full((4, 4), 0.1), alpha=3.0)], "alpha = 3.0 would round"),
        (VECTOR, [step("Gemm", draw(5, 4))], "takes 5 inputs"),
        (VECTOR, [step("Gemm")], "missing"),
        (IMAGE, [step("MatMul", draw(6, 6))], "flatten first"),
        (IMAGE, [step("Conv", draw(2, 1, 3, 3), group=2)], "group = 2"),
        (IMAGE, [step("Conv", draw(2, 2, 3, 3), dilations=[2, 2])], "dilations = [2, 2]"),
        (IMAGE, [step("Conv", draw(2, 2, 3, 3), pads=[0, 0, 1, 1])], "pads = [0, 0, 1, 1]"),
        (IMAGE, [step("Conv", draw(2, 2, 2, 2), auto_pad="SAME_UPPER")], "'SAME_UPPER'"),
        (("n", 2, 6), [step("Conv", draw(2, 2, 3))], "not 1-D"),
        (IMAGE, [step("Reshape", [0, 2, 4, 9]), step("ReduceMean", [1])], "axes = [1]"),
        (IMAGE, [step("Relu"), step("Reshape", [0, 2, 4, 9]), step("GlobalMaxPool")], "reshaped"),
        (IMAGE, [step("MaxPool", kernel_shape=[3, 3], pads=[1] * 4)], "pads = [1, 1, 1, 1]"),
        (IMAGE, [step("MaxPool", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)], "ceil_mode"),
        (IMAGE, [step("Pad", [0, 0, 1, 1] * 2)], "pads other than 0"),
        (IMAGE, [batch_norm([1, 1], training_mode=1)], "training_mode = 1"),
        (VECTOR, [step("Dropout", np.float32(0.5), True)], "training_mode"),
        (("n", 1, "h", "w"), [step("Relu")], "fixed shape"),
    ],
)
def test_the_rest_is_refused_by_name(shape, steps, message, path):
    write(path, shape, steps)
    with pytest.raises(InputError, match=r"net\.onnx: .*" + re.escape(message)):
        load_model(path)


def test_no_output_is_dropped(path):
    write(path, VECTOR, [step("Relu"), step("Gemm", draw(4, 2))])
    model = onnx.load(path)
    model.graph.output[0].name = "t0"
    onnx.save(model, path)
    with pytest.raises(InputError, match="not the end of the chain"):
        load_model(path)
    model.graph.output.append(helper.make_empty_tensor_value_info("t1"))
    onnx.save(model, path)
    with pytest.raises(InputError, match="2 outputs"):
        load_model(path)


def test_external_data_and_damage(path):
    save_model(every_layer(), path)
    whole, weights = path.read_bytes(), path.with_name("weights")
    options = {"save_as_external_data": True, "location": weights.name, "size_threshold": 0}
    onnx.save(onnx.load(path), path, **options)
    assert_matches_runtime(load_model(path), path)
    weights.write_bytes(weights.read_bytes()[:-8])
    spoilers = [lambda: None, weights.unlink]
    spoilers += [lambda raw=raw: path.write_bytes(raw) for raw in (whole[:-99], b"", b"text\n")]
    for spoil in spoilers:
        spoil()
        with pytest.raises(InputError, match=r"net\.onnx"):
            load_model(path)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("mean", torch.rand(1, 2, 1, 1))
        self.features = nn.Sequential(
            *(nn.Conv2d(2, 3, 3, padding="same"), nn.ReLU(), nn.BatchNorm2d(3), nn.MaxPool2d(2)),
            *(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(1)),
        )
        self.head = nn.Sequential(
            nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.ReLU(), nn.Dropout(), nn.Linear(5, 3)
        )
        with torch.no_grad():
            for weight in (self.features[2].weight, self.head[1].weight):
                weight.normal_()
            self(torch.randn(8, 2, 6, 6))  # gives the statistics values of their own

    def forward(self, x):
        x = self.features((x - self.mean) / 0.3)
        return self.head(x.view(x.size(0), -1))


@pytest.mark.parametrize(
    "options",
    [
        {"dynamo": False, "opset_version": 9, "do_constant_folding": False},
        {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}},
        {"dynamo": True, "dynamic_shapes": [{0: "batch"}], "verbose": False},
    ],
    ids=["old, opset 9", "old", "new"],
)
@pytest.mark.filterwarnings("ignore")
def test_pytorchs_exporters(options, path):
    torch.onnx.export(Classifier().eval(), (torch.zeros(2, 2, 6, 6),), path, **options)
    assert_matches_runtime(load_model(path), path)
