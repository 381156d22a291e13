"""What each supported ONNX operator adds to a `Chain`. Any other attribute or value is refused."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.layers import AvgPool, Conv, Dense, MaxPool, ReLU, Shape
from ibpbench.backends.windows import per_axis
from ibpbench.checks import finite_array
from ibpbench.errors import InputError
from ibpbench.suite.formats.onnx_chain import Chain


@dataclass(frozen=True)
class Node:
    """An operator whose input at `position` comes down the chain. The others are `constants`."""

    operator: str
    position: int
    constants: list[NDArray[Any] | None]
    attributes: dict[str, Any]

    def optional(self, index: int) -> NDArray[Any] | None:
        """A constant input, unless it is left out."""
        constant = self.constants[index] if index < len(self.constants) else None
        return None if constant is None else finite_array("its constant", constant)

    def constant(self, index: int) -> NDArray[Any]:
        """A constant input that must be there."""
        constant = self.optional(index)
        if constant is None:
            raise InputError("one of its inputs is missing")
        return constant

    def require_input_first(self) -> None:
        """Refuse such things as constant / x."""
        if self.position != 0:
            raise InputError("it is only supported with the network's values as its first input")

    def allow_only(self, names: Collection[str]) -> None:
        """Refuse any attribute that is not among `names`."""
        for name in self.attributes:
            if name not in names:
                self.refuse(name)

    def require(self, **values: Any) -> None:
        """Refuse each of these attributes if it is given with another value."""
        for name, value in values.items():
            if self.attributes.get(name, value) != value:
                self.refuse(name)

    def refuse(self, name: str) -> NoReturn:
        """Refuse the attribute `name`."""
        value = self.attributes[name]
        shown = repr(value.decode(errors="replace") if isinstance(value, bytes) else value)
        raise InputError(f"the attribute {name} = {shown[:80]} is not supported")


def translate(node: Node, chain: Chain) -> None:
    """Add to `chain` the layers that compute `node`."""
    add, most_constants, attributes = OPERATORS[node.operator]
    node.allow_only(attributes)
    if len(node.constants) > most_constants:
        raise InputError(f"it has {len(node.constants) + 1} inputs, which is too many")
    if add is not _arithmetic or node.operator == "Div":
        node.require_input_first()
    try:
        add(node, chain)
    except (TypeError, IndexError) as error:  # an attribute of the wrong type or length
        raise InputError(f"it is not valid ({error})") from error


def _gemm(node: Node, chain: Chain) -> None:
    node.require(transA=0)
    weight, bias = _scaled(node, "alpha", _matrix(node)), node.optional(1)
    chain.add_dense(
        Dense(np.array(weight if node.attributes.get("transB") else weight.T, order="C"))
    )
    if bias is not None:
        chain.shift(_scaled(node, "beta", bias))


def _scaled(node: Node, name: str, array: NDArray[Any]) -> NDArray[Any]:
    """`array` times a float32 attribute. The product of two float32 numbers is exact in float64."""
    factor = node.attributes.get(name, 1.0)
    if factor == 1:
        return array
    with np.errstate(over="ignore"):
        if (array.astype(np.float32) != array).any():
            raise InputError(f"the attribute {name} = {factor} would round its float64 weights")
    return factor * array.astype(np.float64)


def _matmul(node: Node, chain: Chain) -> None:
    chain.add_dense(Dense(np.array(_matrix(node).T, order="C")))


def _matrix(node: Node) -> NDArray[Any]:
    matrix = node.constant(0)
    if matrix.ndim != 2:
        raise InputError(f"its weight must be a matrix, not of shape {list(matrix.shape)}")
    return matrix


def _arithmetic(node: Node, chain: Chain) -> None:
    constant, one = node.constant(0), np.ones((), np.float32)
    match node.operator, node.position:
        case "Add", _:
            chain.shift(constant)
        case "Sub", 0:
            chain.shift(-constant)
        case "Sub", _:
            chain.scale(-one, one)
            chain.shift(constant)
        case "Mul", _:
            chain.scale(constant, one)
        case _:
            chain.scale(one, constant)


def _batch_normalization(node: Node, chain: Chain) -> None:
    node.require(training_mode=0, spatial=1)
    by_channel = (-1, *[1] * (len(chain.shape) - 2))
    gain, offset, mean, variance = (node.constant(i).reshape(by_channel) for i in range(4))
    epsilon = node.attributes.get("epsilon", float(np.float32(1e-5)))
    variance = variance.astype(np.float64) + epsilon
    if not (variance > 0).all():
        raise InputError("its variance must be positive")
    chain.shift(-mean)
    chain.scale(gain, np.sqrt(variance))
    chain.shift(offset)


def _conv(node: Node, chain: Chain) -> None:
    weight = node.constant(0)
    if weight.ndim != 4:
        raise InputError(f"only 2-D convolutions are supported, not {weight.ndim - 2}-D")
    node.require(group=1, kernel_shape=list(weight.shape[2:]))
    chain.add_spatial(Conv(weight, node.optional(1), *_window(node, chain, weight.shape[2:])))


def _pool(node: Node, chain: Chain) -> None:
    kernel = per_axis("kernel_shape", node.attributes.get("kernel_shape"), 2)
    stride, padding = _window(node, chain, kernel)
    if any(padding):
        node.refuse("pads" if "pads" in node.attributes else "auto_pad")
    sides = zip(chain.shape[2:], kernel, stride, strict=False)
    if any((side - size) % step for side, size, step in sides):  # otherwise it makes no difference
        node.require(ceil_mode=0)
    chain.add_spatial((MaxPool if node.operator == "MaxPool" else AvgPool)(kernel, stride))


def _window(node: Node, chain: Chain, kernel: Shape) -> tuple[Shape, Shape]:
    """The stride and the padding, which must be the same on opposite sides."""
    node.require(dilations=[1, 1])
    stride = per_axis("strides", node.attributes.get("strides", 1), 2)
    mode = node.attributes.get("auto_pad", b"NOTSET")
    if mode in (b"NOTSET", b""):
        pads = node.attributes.get("pads", [0] * 4)
        if len(pads) != 4 or pads[:2] != pads[2:]:
            node.refuse("pads")
        return stride, tuple(pads[:2])
    node.require(pads=[0] * 4)
    if mode == b"VALID":
        return stride, (0, 0)
    sides = zip(chain.shape[2:], kernel, stride, strict=False)
    totals = [max(0, size - 1 - (side - 1) % step) for side, size, step in sides]
    if mode not in (b"SAME_UPPER", b"SAME_LOWER") or any(total % 2 for total in totals):
        node.refuse("auto_pad")
    return stride, tuple(total // 2 for total in totals)


def _global_pool(node: Node, chain: Chain) -> None:
    chain.add_spatial((MaxPool if "Max" in node.operator else AvgPool)(chain.shape[2:]))


def _reduce_mean(node: Node, chain: Chain) -> None:
    given = node.optional(0)
    axes = node.attributes.get("axes", []) if given is None else given.astype(int).ravel().tolist()
    if sorted(axis % 4 for axis in axes) != [2, 3]:
        raise InputError(f"only a mean over height and width is supported, not axes = {axes}")
    _global_pool(node, chain)
    if not node.attributes.get("keepdims", 1):
        chain.reshape(chain.shape[:2])


def _pad(node: Node, chain: Chain) -> None:
    """Old exporters put a Pad of nothing before each average."""
    given = node.optional(0)
    if np.any(node.attributes.get("pads", 0) if given is None else given):
        raise InputError("pads other than 0 are not supported: let the convolution pad")


def _dropout(node: Node, chain: Chain) -> None:
    if np.any(node.optional(1)):
        raise InputError("training_mode is not supported: export the model after model.eval()")


_WINDOW = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")

# For each operator: its translation, how many constants it may take, and which attributes.
OPERATORS: dict[str, tuple[Callable[[Node, Chain], None], int, tuple[str, ...]]] = {
    "Gemm": (_gemm, 2, ("alpha", "beta", "transA", "transB")),
    "MatMul": (_matmul, 1, ()),
    "Conv": (_conv, 2, (*_WINDOW, "group")),
    "Relu": (lambda node, chain: chain.add_pointwise(ReLU()), 0, ()),
    "AveragePool": (_pool, 0, (*_WINDOW, "ceil_mode", "count_include_pad")),
    "MaxPool": (_pool, 0, (*_WINDOW, "ceil_mode", "storage_order")),
    "GlobalAveragePool": (_global_pool, 0, ()),
    "GlobalMaxPool": (_global_pool, 0, ()),
    "ReduceMean": (_reduce_mean, 1, ("axes", "keepdims", "noop_with_empty_axes")),
    "Add": (_arithmetic, 1, ()),
    "Sub": (_arithmetic, 1, ()),
    "Mul": (_arithmetic, 1, ()),
    "Div": (_arithmetic, 1, ()),
    "BatchNormalization": (
        _batch_normalization,
        4,
        ("epsilon", "momentum", "spatial", "training_mode"),
    ),
    "Pad": (_pad, 3, ("mode", "pads", "value")),
    "Dropout": (_dropout, 2, ("ratio", "seed")),
}
