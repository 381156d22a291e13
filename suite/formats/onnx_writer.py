"""A network as a float32 ONNX graph of the operators that every verifier reads."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ibpbench import __version__
from ibpbench.backends.layer_tree import layer_arrays
from ibpbench.backends.layers import (
    AvgPool,
    Conv,
    Dense,
    Flatten,
    Layer,
    MaxPool,
    Normalize,
    ReLU,
    Shape,
)
from ibpbench.backends.networks import Net, Network, TwoLayerNet
from ibpbench.errors import InputError
from ibpbench.suite.files import replacing

_OPSET, _IR_VERSION = 13, 7
_MAX_BYTES = 2_000_000_000  # a protobuf message ends at 2 GiB


def write_onnx(net: Net, path: Path) -> None:
    """Write `net` with a symbolic batch axis. One output is written as the logits (f, 0)."""
    network = _with_logits(net.as_network())
    arrays = [array for layer in network.layers for array in layer_arrays(layer).values()]
    if 4 * sum(array.size for array in arrays) > _MAX_BYTES:
        raise InputError("the weights are past ONNX's limit of 2 GB: save them as .safetensors")
    # Rounding a / √m only scales f by a positive factor.
    _check_float32([net.w] if isinstance(net, TwoLayerNet) else arrays, path)
    graph = _Graph()
    for layer, shape in zip(network.layers, network.shapes, strict=False):
        graph.add_layer(layer, shape)
    graph.nodes[-1].output[0] = "output"
    given, produced = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])]
        for name, shape in (("input", network.input_shape), ("output", network.shapes[-1]))
    )
    model = helper.make_model(
        helper.make_graph(graph.nodes, "network", given, produced, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="ibpbench",
        producer_version=__version__,
    )
    with replacing(path) as temporary:
        temporary.write_bytes(model.SerializeToString())


class _Graph:
    """A chain of nodes, each fed by the last."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_layer(self, layer: Layer, shape: Shape) -> None:
        match layer:
            case Dense(weight, bias):
                # Some verifiers take a Gemm's third input for granted.
                self._add("Gemm", weight, np.zeros(len(weight)) if bias is None else bias, transB=1)
            case Conv(weight, bias, stride, padding):
                window = {"kernel_shape": weight.shape[2:], "strides": stride, "pads": padding * 2}
                self._add("Conv", weight, np.zeros(len(weight)) if bias is None else bias, **window)
            case Normalize(mean, std):
                by_channel = (1, -1, *[1] * (len(shape) - 1))
                self._add("Sub", mean.reshape(by_channel))
                self._add("Div", std.reshape(by_channel))
            case ReLU():
                self._add("Relu")
            case Flatten():
                self._add("Flatten", axis=1)
            case AvgPool(kernel, stride):
                self._add("AveragePool", kernel_shape=kernel, strides=stride)
            case MaxPool(kernel, stride):
                self._add("MaxPool", kernel_shape=kernel, strides=stride)

    def _add(self, operator: str, *arrays: NDArray[Any], **attributes: Any) -> None:
        name = f"{operator.lower()}{len(self.nodes)}"
        constants = [
            numpy_helper.from_array(array.astype(np.float32), f"{name}_constant{index}")
            for index, array in enumerate(arrays)
        ]
        inputs = [self.nodes[-1].output[0] if self.nodes else "input", *(c.name for c in constants)]
        self.nodes.append(helper.make_node(operator, inputs, [f"{name}_out"], name, **attributes))
        self.constants += constants


def _with_logits(net: Network) -> Network:
    if net.outputs > 1:
        return net
    *body, head = net.layers
    if not isinstance(head, Dense):
        body, head = [*body, head], Dense(np.eye(1))
    bias = None if head.bias is None else np.pad(head.bias, (0, 1))
    return Network(net.input_shape, [*body, Dense(np.pad(head.weight, [(0, 1), (0, 0)]), bias)])


def _check_float32(arrays: list[NDArray[Any]], path: Path) -> None:
    doubles = [array for array in arrays if array.dtype == np.float64]
    if any(np.abs(array).max() > np.finfo(np.float32).max for array in doubles):
        raise InputError("the weights overflow ONNX's float32: save them as .safetensors")
    if any((array.astype(np.float32) != array).any() for array in doubles):
        warnings.warn(f"float64 weights are rounded to float32 in {path}", stacklevel=4)
