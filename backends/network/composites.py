"""Operations that are written with other layers, and so need no rules of their own.

None of them combines two constants, and IBP loses nothing on any.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ibpbench.backends.network.activations import ReLU
from ibpbench.backends.network.graph import GraphBuilder
from ibpbench.backends.network.layers import (
    Add,
    Affine,
    Array,
    AvgPool,
    Conv,
    Dense,
    Layer,
    MaxPool,
    Normalize,
    Pad,
    Permute,
    Reshape,
    Shape,
    Upsample,
)
from ibpbench.backends.network.windows import Borders, borders
from ibpbench.errors import InputError


def along(axis: int, rank: int, before: int, after: int) -> Borders:
    """The amounts that pad only one of `rank` axes."""
    return tuple((before, after) if k == axis else (0, 0) for k in range(rank))


def concatenated(builder: GraphBuilder, values: Sequence[int], axis: int) -> int:
    """Join `values` along `axis`: each is padded to the whole length, and they are added."""
    shapes = list(map(builder.shape, values))
    start, length, parts = 0, sum(shape[axis] for shape in shapes), []
    for value, shape in zip(values, shapes, strict=True):
        amounts = along(axis, len(shape), start, length - start - shape[axis])
        parts.append(builder.add(Pad(amounts), value))
        start += shape[axis]
    total, *others = parts
    for part in others:
        total = builder.add(Add(), total, part)
    return total


def on_last_axis(layer: Dense, shape: Shape) -> list[Layer]:
    """`layer` for each token, which is a convolution with windows of one value."""
    if (last := len(shape) - 1) == 0:
        return [layer]
    weight = layer.weight.reshape(*layer.weight.shape, *[1] * last)
    conv = Conv(weight, layer.bias, frozen=layer.frozen)
    return [Permute((last, *range(last))), conv, Permute((*range(1, last + 1), 0))]


def transposed_convolution(layer: Conv, shape: Shape, output_padding: Sequence[int]) -> list[Layer]:
    """A convolution with the flipped kernel, once zeros are put between the values.

    `layer` has a setting for each axis, and the weight (inputs, outputs / groups, *kernel).
    """
    inputs, outputs, *kernel = layer.weight.shape
    layers: list[Layer] = []
    if max(layer.stride) > 1:
        spaced = np.zeros(np.multiply(shape, (1, *layer.stride)), np.float32)
        spaced[:, *(slice(None, None, step) for step in layer.stride)] = 1
        layers += [Upsample((1, *layer.stride)), Affine(spaced, frozen=True)]
    reach = layer.window(shape[1:]).reach
    axes = zip(layer.stride, reach, borders(layer.padding), output_padding, strict=True)
    amounts = [(size - 1 - a, size - step - b + extra) for step, size, (a, b), extra in axes]
    if np.min(amounts) < 0:
        layers.append(Pad([(0, 0), *amounts]))
        amounts = [(0, 0)] * len(kernel)
    by_group = layer.weight.reshape(layer.groups, -1, outputs, *kernel).swapaxes(1, 2)
    weight = by_group.reshape(-1, inputs // layer.groups, *kernel)
    flipped = np.flip(weight, tuple(range(2, weight.ndim))).copy()
    return [*layers, replace(layer, weight=flipped, stride=1, padding=amounts)]


def reduction(kind: type[AvgPool | MaxPool], shape: Shape, axes: Sequence[int]) -> list[Layer]:
    """The mean or maximum over `axes`. The results are in order, but in no particular shape."""
    if 0 not in axes:
        return [kind([side if axis in axes else 1 for axis, side in enumerate(shape)][1:])]
    order = [*(axis for axis in range(len(shape)) if axis not in axes), *sorted(axes)]
    count = math.prod(shape[axis] for axis in axes)
    moved: list[Layer] = [] if order == sorted(order) else [Permute(order)]
    return [*moved, Reshape((math.prod(shape) // count, count)), kind(count)]


def limited(end: Array, *, from_below: bool) -> list[Layer]:
    """max(x, `end`), or else the minimum, for an `end` shaped like the arrays of an `Affine`."""
    if not np.isfinite(end).all():
        raise InputError("limits that differ between units must all be finite")
    one = np.ones(1, end.dtype)
    if from_below:
        return [Normalize(end, one), ReLU(), Normalize(-end, one)]
    return [Affine(-one, end, frozen=True), ReLU(), Affine(-one, end, frozen=True)]
