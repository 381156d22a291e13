"""Walking an ONNX graph: one chain of operators from the input to the output, fed by constants."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ibpbench.backends.layers import Shape
from ibpbench.backends.memory import require_memory
from ibpbench.backends.networks import Network
from ibpbench.errors import InputError
from ibpbench.suite.formats.onnx_chain import Chain
from ibpbench.suite.formats.onnx_operators import OPERATORS, Node, translate

_STANDARD_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET = 7  # earlier ones broadcast by other rules, and default to training mode
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
# Exporters use these on weights and on shapes. None does arithmetic, so all are run on loading.
_ON_CONSTANTS = (
    *("Constant", "Identity", "Cast", "Shape", "Gather", "Slice", "Concat"),
    *("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
)
# These keep the values in their order. Each has the attributes that it may take.
_RESHAPES = {
    "Identity": (),
    "Flatten": ("axis",),
    "Reshape": ("allowzero",),
    "Squeeze": ("axes",),
    "Unsqueeze": ("axes",),
}


def read_onnx(path: Path) -> Network:
    """The network in an ONNX file, with any external data beside it."""
    try:
        model = onnx.load(path, format="protobuf")
        constants = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer
        }
    except (DecodeError, onnx.checker.ValidationError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, is not an ONNX model, or lacks its external data ({_line(error)})"
        ) from error
    try:
        return _Walk(model, constants).network()
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


class _Walk:
    def __init__(self, model: onnx.ModelProto, constants: dict[str, NDArray[Any]]) -> None:
        self._graph, self._constants = model.graph, constants
        versions = [s.version for s in model.opset_import if s.domain in _STANDARD_DOMAINS]
        inputs = [value for value in self._graph.input if value.name not in constants]
        if not (versions and self._graph.node):
            raise InputError("it holds no ONNX graph")
        if len(inputs) != 1 or len(self._graph.output) != 1:
            raise InputError(
                f"it has {len(inputs)} inputs and {len(self._graph.output)} outputs: "
                "only a model with one of each is supported"
            )
        if versions[0] < _OLDEST_OPSET:
            raise InputError(f"opset {versions[0]} is not supported: use {_OLDEST_OPSET} or later")
        self._opset = versions[0]
        self._chain = Chain(_input_shape(inputs[0]))
        self._newest = inputs[0].name
        self._shapes = {self._newest: self._chain.shape}  # of all that depends on the input

    def network(self) -> Network:
        for index, node in enumerate(self._graph.node):
            try:
                self._visit(node)
            except InputError as error:
                raise InputError(f"node {node.name or index!r} ({node.op_type}): {error}") from None
        if self._graph.output[0].name != self._newest:
            raise InputError("its output is not the end of the chain of operators from its input")
        return self._chain.network()

    def _visit(self, node: NodeProto) -> None:
        operator, variables = node.op_type, [name for name in node.input if name in self._shapes]
        if node.domain not in _STANDARD_DOMAINS:
            raise InputError(f"operators of the domain {node.domain!r} are not supported")
        if operator not in (*OPERATORS, *_ON_CONSTANTS):
            raise _unsupported(operator)
        for name in filter(None, node.input):
            if name not in self._shapes and name not in self._constants:
                raise InputError(f"its input {name!r} is not a weight or an earlier first output")
        if not node.output or node.output[0] in self._shapes or node.output[0] in self._constants:
            raise InputError("its output has no name of its own")
        if operator == "Shape" or not variables:
            if operator not in _ON_CONSTANTS:
                raise InputError(f"{operator} of constants alone is not supported: fold them")
            self._constants[node.output[0]] = self._evaluate(node)
        elif variables == [self._newest]:
            self._extend(node)
            self._newest = node.output[0]
            self._shapes[self._newest] = self._chain.shape
        else:
            raise InputError("branches and skip connections are not supported")

    def _extend(self, node: NodeProto) -> None:
        if node.op_type == "BatchNormalization" and any(node.output[1:]):
            raise InputError("training_mode is not supported: export the model after model.eval()")
        attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        others = [self._constants.get(name) for name in node.input if name != self._newest]
        described = Node(node.op_type, list(node.input).index(self._newest), others, attributes)
        if node.op_type in _RESHAPES:
            described.require_input_first()
            described.allow_only(_RESHAPES[node.op_type])
            self._chain.reshape(self._evaluate(node).shape)
        elif node.op_type in OPERATORS:
            translate(described, self._chain)
        else:
            raise _unsupported(node.op_type)

    def _evaluate(self, node: NodeProto) -> NDArray[Any]:
        """Run `node`, with zeros in the place of anything that depends on the input."""
        feeds = {
            name: self._constants[name] if name in self._constants else _zeros(self._shapes[name])
            for name in filter(None, node.input)
        }
        given, produced = (
            [helper.make_empty_tensor_value_info(name) for name in names]
            for names in (feeds, node.output)
        )
        graph = helper.make_graph([node], "node", given, produced)
        graph.node[0].domain = ""
        try:
            results: Any = ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, feeds)
        except Exception as error:  # the evaluator has no error of its own for an invalid node
            raise InputError(f"it is not valid ({_line(error)})") from error
        return np.asarray(results[0])


def _input_shape(value: onnx.ValueInfoProto) -> Shape:
    """The input's shape, with a symbolic batch axis read as 1."""
    tensor = value.type.tensor_type
    if tensor.elem_type not in _FLOATS:
        raise InputError(f"its input {value.name!r} must be a tensor of floating-point numbers")
    sides = [side.dim_value for side in tensor.shape.dim]
    if len(sides) > 1:
        sides[0] = max(1, sides[0])
    if not sides or min(sides) < 1:
        raise InputError(
            f"its input {value.name!r} must have a fixed shape, but for the batch axis"
        )
    require_memory(8 * math.prod(sides), f"an input of shape {sides}", "check the model")
    return tuple(sides)


def _zeros(shape: Shape) -> NDArray[np.float32]:
    return np.broadcast_to(np.float32(0), shape)


def _unsupported(operator: str) -> InputError:
    remedy = (
        "export the logits, before it"
        if operator in ("Softmax", "LogSoftmax")
        else f"the operators are {', '.join(sorted([*OPERATORS, *_RESHAPES]))}"
    )
    return InputError(f"the operator {operator!r} is not supported: {remedy}")


def _line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
