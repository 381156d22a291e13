"""Translating torch's functions into layers, with one rule for each function.

A rule takes a `Call` in the place of the input tensor, and then the function's other arguments
under torch's own names for them. Every tensor among those is independent of the network's input. It
returns the layers that compute the same thing, of which only one may be trained.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ibpbench.backends.network.activations import (
    ACTIVATIONS,
    Activation,
    Clamp,
    LeakyReLU,
    Reciprocal,
    Sqrt,
    Square,
)
from ibpbench.backends.network.composites import (
    limited,
    on_last_axis,
    reduction,
    transposed_convolution,
)
from ibpbench.backends.network.layers import (
    Affine,
    Array,
    AvgPool,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Flatten,
    Layer,
    MaxPool,
    Normalize,
    Pad,
    Permute,
    Reshape,
    Shape,
    Upsample,
)
from ibpbench.backends.network.windows import Borders, spatial_sides
from ibpbench.errors import InputError


class Call(NamedTuple):
    """The shapes of one example before and after a call."""

    given: Shape
    produced: Shape

    def axis(self, dim: int) -> int:
        """The axis of an example that is axis `dim` of the batch."""
        axis = dim % (len(self.given) + 1) - 1
        _require(axis >= 0, "it works along the batch axis")
        return axis


@dataclass(frozen=True)
class MinusInfinityPad(Layer):
    """Padding with -∞. No layer does that, but it can merge into a max pool that follows it."""

    amounts: Borders

    def fitted(self, shape: Shape) -> tuple[Self, Shape]:
        return self, Pad(self.amounts).fitted(shape)[1]


def rearranged(call: Call, *args: Any, **kwargs: Any) -> list[Layer]:
    """The rule of every function that keeps each example's values in their order."""
    if call.given == call.produced:
        return []
    return [Flatten() if len(call.produced) == 1 else Reshape(call.produced)]


def negated(call: Call) -> list[Layer]:
    """The rule of x → -x."""
    return [Affine(-1.0, frozen=True)]


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise InputError(cause)


def _array(value: Any) -> Array:
    """A copy of a constant. Half precision becomes float32, which is exact."""
    if not isinstance(value, Tensor):
        return None if value is None else np.array(value, np.float64)
    _require(not value.is_complex(), "it has complex numbers")
    narrow = value.is_floating_point() and value.dtype != torch.float64
    return value.to(torch.float32 if narrow else torch.float64).numpy(force=True).copy()


def _frozen(*constants: Any) -> bool:
    return not all(getattr(c, "requires_grad", False) for c in constants if c is not None)


def _per_axis(value: Any, axes: int) -> tuple[Any, ...]:
    entries = tuple(value) if isinstance(value, tuple | list) else (value,)
    return entries * axes if len(entries) == 1 else entries


def _linear(call: Call, weight: Tensor, bias: Tensor | None = None) -> list[Layer]:
    return on_last_axis(Dense(_array(weight), _array(bias), _frozen(weight, bias)), call.given)


def _matmul(call: Call, other: Tensor) -> list[Layer]:
    _require(other.ndim <= 2, "its weight must be a matrix")
    layer = Dense(np.atleast_2d(_array(other).T.copy()), frozen=_frozen(other))
    return on_last_axis(layer, call.given)


def _conv(
    call: Call,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> list[Layer]:
    kernel = weight.shape[2:]
    stride, dilation = _per_axis(stride, len(kernel)), _per_axis(dilation, len(kernel))
    if padding == "same":
        totals = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=True)]
        padding = [(total // 2, total - total // 2) for total in totals]
    else:
        padding = _per_axis(0 if padding == "valid" else padding, len(kernel))
    frozen = _frozen(weight, bias)
    return [Conv(_array(weight), _array(bias), stride, padding, frozen, dilation, groups)]


def _conv_transpose(
    call: Call,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> list[Layer]:
    _require(len(call.given) == weight.ndim - 1, f"an example of {call.given} has no channel axis")
    (layer,) = _conv(call, weight, bias, stride, padding, dilation, groups)
    assert isinstance(layer, Conv)
    return transposed_convolution(layer, call.given, _per_axis(output_padding, weight.ndim - 2))


def _interpolate(
    call: Call, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **_: Any
) -> list[Layer]:
    _require(mode in ("nearest", "nearest-exact"), f"its mode is {mode!r}, and not 'nearest'")
    factors, rest = np.divmod(call.produced, call.given)
    is_whole = not (rest.any() or np.mod(scale_factor or 1, 1).any())
    _require(is_whole, "it must enlarge each side by a whole factor")
    return [Upsample(factors.tolist())]


def _repeat_interleave(call: Call, repeats: Any, dim: int) -> list[Layer]:
    _require(isinstance(repeats, int), "it must repeat all values equally often")
    return [Upsample([repeats if k == call.axis(dim) else 1 for k in range(len(call.given))])]


def _batch_norm(
    call: Call,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> list[Layer]:
    _require(not training, "it uses each batch's own statistics, even in eval mode")
    weights, biases, mean, variance = map(_array, (weight, bias, running_mean, running_var))
    return [BatchNorm(weights, biases, mean, variance, eps, momentum, _frozen(weight, bias))]


@dataclass(frozen=True)
class Standardize(Layer):
    """Stands for the nodes of `products.standardized`, which are no plain list of layers."""

    count: int
    epsilon: float


def _layer_norm(
    call: Call, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> list[Layer]:
    count = math.prod(_per_axis(normalized_shape, 1))
    _require(len(_per_axis(normalized_shape, 1)) <= len(call.given), "it mixes the examples")
    if weight is None and bias is None:
        return [Standardize(count, eps)]
    if count == math.prod(call.given):
        return [Standardize(count, eps), _rescaling(call.given, weight, bias)]
    rows, swap = math.prod(call.given) // count, Permute((1, 0))
    by_channel = Reshape((rows, count)), swap, _rescaling((count,), weight, bias), swap
    return [Standardize(count, eps), *by_channel, *rearranged(Call((rows, count), call.produced))]


def _group_norm(
    call: Call, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> list[Layer]:
    layers: list[Layer] = [Standardize(math.prod(call.given) // num_groups, eps)]
    is_plain = weight is None and bias is None
    return layers if is_plain else [*layers, _rescaling(call.given[:1], weight, bias)]


def _rescaling(shape: Shape, weight: Tensor | None, bias: Tensor | None) -> Affine:
    gain = 1.0 if weight is None else _array(weight).reshape(shape)
    return Affine(
        gain, None if bias is None else _array(bias).reshape(shape), _frozen(weight, bias)
    )


def _dropout(
    by_channel: bool | None, call: Call, p: float = 0.5, training: bool = True
) -> list[Layer]:
    _require(not (training and p), "it is random even in eval mode: pass training=self.training")
    return [Dropout(p, by_channel)] if p and by_channel is not None else []


def _power(call: Call, exponent: Any) -> list[Layer]:
    kinds: dict[float, Layer] = {2: Square(), 0.5: Sqrt(), -1: Reciprocal()}
    _require(isinstance(exponent, int | float) and exponent in kinds, "it takes only 2, 0.5 or -1")
    return [kinds[exponent]]


def _activation(kind: type[Activation], call: Call, *args: Any, **kwargs: Any) -> list[Layer]:
    defaults = dict(kind.torch_defaults)
    given = dict(zip(defaults, args, strict=False)) | kwargs
    usual = ", ".join(f"{name}={value!r}" for name, value in defaults.items())
    _require(given.items() <= defaults.items(), f"it takes only {usual or 'its input'}")
    return [kind()]


def _clamp(call: Call, min: Any = None, max: Any = None) -> list[Layer]:
    ends = [_array(end) for end in (min, max)]
    if any(end is not None and end.size > 1 for end in ends):
        limits = ((end, k == 0) for k, end in enumerate((min, max)) if end is not None)
        return [
            layer
            for end, is_low in limits
            for layer in limited(_by_channel_or_element(call, end), from_below=is_low)
        ]
    return [Clamp(*(None if end is None or np.isinf(end) else end.item() for end in ends))]


def _window(axes: int, call: Call, kernel: Any, stride: Any, padding: Any) -> tuple[Any, ...]:
    _require(len(call.given) == axes + 1, f"an example of shape {call.given} has no channel axis")
    return tuple(_per_axis(value, axes) for value in (kernel, stride or kernel, padding))


def _max_pool(
    axes: int,
    call: Call,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> list[Layer]:
    _require(set(_per_axis(dilation, axes)) == {1}, "a pool can have no dilation")
    kernel, stride, padding = _window(axes, call, kernel_size, stride, padding)
    return [MaxPool(kernel, stride, padding, ceil_mode)]


def _avg_pool(
    axes: int,
    call: Call,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> list[Layer]:
    _require(divisor_override is None, "a pool can have no divisor_override")
    kernel, stride, padding = _window(axes, call, kernel_size, stride, padding)
    return [AvgPool(kernel, stride, padding, ceil_mode, count_include_pad)]


def _adaptive_pool(
    kind: type[AvgPool | MaxPool], call: Call, output_size: Any, return_indices: bool = False
) -> list[Layer]:
    kernel, stride = [], []
    for side, count in zip(spatial_sides(call.given), call.produced[1:], strict=True):
        starts, ends = np.arange(count) * side // count, -(np.arange(1, count + 1) * -side // count)
        steady = side >= count and (starts == np.arange(count) * (side // count)).all()
        _require(steady and np.ptp(ends - starts) == 0, f"{side} values pool unevenly into {count}")
        kernel.append(int(ends[0]))
        stride.append(side // count)
    return [] if call.given == call.produced else [kind(kernel, stride)]


def _reduction(
    kind: type[AvgPool | MaxPool], call: Call, dim: Any, keepdim: bool = False
) -> list[Layer]:
    axes = sorted(set(map(call.axis, _per_axis(dim, 1))))
    layers, shape = reduction(kind, call.given, axes), call.given
    for layer in layers:
        shape = layer.fitted(shape)[1]
    return [*layers, *rearranged(Call(shape, call.produced))]


def _sum(call: Call, dim: Any, keepdim: bool = False) -> list[Layer]:
    count = math.prod(call.given) // math.prod(call.produced)
    return [*_reduction(AvgPool, call, dim), Affine(float(count), frozen=True)]


def _permute(call: Call, *listed: Any, dims: Any = None) -> list[Layer]:
    _, *rest = np.ravel(listed if dims is None else dims).tolist()
    return [Permute(list(map(call.axis, rest)))]


def _transpose(call: Call, dim0: int, dim1: int) -> list[Layer]:
    swapped = {call.axis(dim0): call.axis(dim1), call.axis(dim1): call.axis(dim0)}
    return [Permute([swapped.get(axis, axis) for axis in range(len(call.given))])]


def _pad(call: Call, pad: Any, mode: str = "constant", value: float | None = None) -> list[Layer]:
    _require(mode == "constant", f"it pads in the mode {mode!r}, and not with zeros")
    _require(value in (None, 0, -math.inf), f"it pads with {value}, and not with zeros")
    amounts = [(0, 0)] * len(call.given) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return [(MinusInfinityPad if value else Pad)(tuple(amounts[-len(call.given) :]))]


def _index(call: Call, index: Any) -> list[Layer]:
    """The rule of indexing. A slice becomes a crop, and its step a pool with windows of size 1."""
    parts = [part for part in (index if isinstance(index, tuple) else [index]) if part is not None]
    _require(all(type(p) in (int, slice, type(...)) for p in parts), "it takes only slices")
    at = parts.index(...) if ... in parts else len(parts)
    whole = [slice(None)] * (len(call.given) + 1 - len(parts) + (... in parts))
    batch, *parts = parts[:at] + whole + parts[at + 1 :]
    _require(batch == slice(None), "it picks among the examples")
    kept = [np.atleast_1d(np.arange(side)[p]) for side, p in zip(call.given, parts, strict=True)]
    amounts = [(-k[0], k[-1] + 1 - side) for side, k in zip(call.given, kept, strict=True)]
    first, *strides = (int(k[1] - k[0]) if len(k) > 1 else 1 for k in kept)
    _require(first == 1, "it steps over channels")
    steps: list[Layer] = [Pad(amounts)] if np.any(amounts) else []
    if max(strides, default=1) > 1:
        steps.append(AvgPool(1, strides))
    return [*steps, *rearranged(Call(tuple(map(len, kept)), call.produced))]


def _by_channel_or_element(call: Call, constant: Any) -> Array:
    """`constant` as it is broadcast over one example."""
    array = _array(constant)
    batch, *sides = (1,) * (len(call.given) + 1 - array.ndim) + array.shape
    _require(batch == 1, "its constant has a batch axis")
    if math.prod(sides[1:]) == 1:
        return array.ravel()
    return np.broadcast_to(array.reshape(sides), call.produced).copy()


def _add(call: Call, other: Any) -> list[Layer]:
    shift = _by_channel_or_element(call, other)
    return [Affine(np.ones_like(shift), shift, _frozen(other))]


def _subtract(call: Call, other: Any) -> list[Layer]:
    if not _frozen(other):
        return _add(call, -other)
    return [Normalize(_by_channel_or_element(call, other), 1.0)]


def _multiply(call: Call, other: Any) -> list[Layer]:
    return [Affine(_by_channel_or_element(call, other), frozen=_frozen(other))]


def _divide(call: Call, other: Any) -> list[Layer]:
    divisor = _by_channel_or_element(call, other)
    signs: list[Layer] = [Affine(np.sign(divisor), frozen=True)] if (divisor < 0).any() else []
    return [Normalize(0.0, np.abs(divisor)), *signs]


# By the function's name, without the underscores of an operator or of an in-place form.
RULES: dict[str, Callable[..., list[Layer]]] = {
    "linear": _linear,
    **dict.fromkeys(["matmul", "mm", "bmm"], _matmul),
    **dict.fromkeys(["conv1d", "conv2d"], _conv),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d"], _conv_transpose),
    "interpolate": _interpolate,
    "repeat_interleave": _repeat_interleave,
    "pow": _power,
    "rsqrt": lambda call: [Sqrt(), Reciprocal()],
    "rdiv": lambda call, other: [Reciprocal(), *_multiply(call, other)],
    "maximum": _clamp,
    "minimum": lambda call, other: _clamp(call, max=other),
    "sum": _sum,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    **{kind.torch_name: partial(_activation, kind) for kind in ACTIVATIONS if kind.torch_name},
    "leaky_relu": lambda call, negative_slope=0.01: [LeakyReLU(negative_slope)],
    "relu6": lambda call: [Clamp(0, 6)],
    "hardtanh": lambda call, min_val=-1, max_val=1: _clamp(call, min_val, max_val),
    **dict.fromkeys(["clamp", "clip", "clamp_min"], _clamp),
    "clamp_max": lambda call, max: _clamp(call, max=max),
    **{f"max_pool{axes}d": partial(_max_pool, axes) for axes in (1, 2)},
    **{f"avg_pool{axes}d": partial(_avg_pool, axes) for axes in (1, 2)},
    **{f"adaptive_max_pool{axes}d": partial(_adaptive_pool, MaxPool) for axes in (1, 2)},
    **{f"adaptive_avg_pool{axes}d": partial(_adaptive_pool, AvgPool) for axes in (1, 2)},
    "mean": partial(_reduction, AvgPool),
    "amax": partial(_reduction, MaxPool),
    **dict.fromkeys(["view", "reshape", "flatten", "unflatten", "squeeze"], rearranged),
    **dict.fromkeys(["unsqueeze", "contiguous", "clone", "detach", "data"], rearranged),
    **dict.fromkeys(["view_as", "reshape_as"], rearranged),
    "dropout": partial(_dropout, False),
    **dict.fromkeys(["dropout1d", "dropout2d"], partial(_dropout, True)),
    "alpha_dropout": partial(_dropout, None),
    "permute": _permute,
    "transpose": _transpose,
    "pad": _pad,
    "getitem": _index,
    "add": _add,
    "sub": _subtract,
    "rsub": lambda call, other: [*negated(call), *_add(call, other)],
    "mul": _multiply,
    "div": _divide,
    "neg": negated,
}
