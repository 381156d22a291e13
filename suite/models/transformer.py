"""The parts of a transformer that a list of layers can name. Tokens are (channels, positions)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ibpbench.backends.machine.memory import require_memory
from ibpbench.backends.network.graph import Graph, GraphBuilder
from ibpbench.backends.network.layers import Affine, Conv, Flatten, Permute, Reshape, Shape
from ibpbench.backends.network.products import Tensor, matrix_product, softmax, standardized
from ibpbench.backends.network.windows import spatial_sides
from ibpbench.checks import positive, whole_number
from ibpbench.errors import InputError


def _patches(x: Tensor, channels: int, across: int = 4) -> Tensor:
    """A token for each of up to `across` patches along each side, with a trained position."""
    sides, across = spatial_sides(x.shape), whole_number("across", across)
    kernel = [math.ceil(side / across) for side in sides]
    padding = [(0, -side % size) for side, size in zip(sides, kernel, strict=True)]
    weight = _blank(whole_number("channels", channels), x.shape[0], *kernel)
    x = x.then(Conv(weight, None, kernel, padding))
    shape = channels, math.prod(x.builder.shape(x.value)[1:])
    return x.then(Reshape(shape), Affine(1 + _blank(*shape), _blank(*shape)), shape=shape)


def _attention(x: Tensor, heads: int = 1) -> Tensor:
    """Self-attention, with its four projections."""
    if len(x.shape) != 2 or x.shape[0] % whole_number("heads", heads):
        raise InputError(f"it takes (channels, tokens) to divide among {heads}, not {x.shape}")
    channels, tokens = x.shape
    projection = Conv(_blank(channels, channels, 1), _blank(channels))
    by_head = heads, channels // heads, tokens
    queries, values = (x.then(projection, shape=by_head) for _ in range(2))
    unbiased = Conv(projection.weight)  # a softmax cancels the keys' bias
    keys = x.then(unbiased, Reshape(by_head), Permute((0, 2, 1)), shape=(heads, tokens, by_head[1]))
    scale = Affine(np.float32(by_head[1] ** -0.5), frozen=True)
    shares = softmax(matrix_product(keys, queries).then(scale), 1)
    return matrix_product(values, shares).then(Reshape(x.shape), projection, shape=x.shape)


def _layer_norm(x: Tensor, epsilon: float = 1e-5) -> Tensor:
    """Layer norm over the channels at each position."""
    channels, swap = x.shape[0], Permute((1, 0))
    positions = math.prod(x.shape[1:])
    rows = x.then(Reshape((channels, positions)), swap)
    normed = standardized(rows, channels, positive("epsilon", epsilon))
    back = Reshape((positions, channels)), swap, Reshape(x.shape) if x.shape[1:] else Flatten()
    return normed.then(*back, Affine(1 + _blank(channels), _blank(channels)))


PARTS: dict[str, Callable[..., Tensor]] = {
    "patches": _patches,
    "attention": _attention,
    "layernorm": _layer_norm,
}


def blank_part(kind: str, shape: Shape, **options: Any) -> Graph:
    """One of the `PARTS`, for an example of `shape`, with zeros for the weights to be drawn."""
    builder = GraphBuilder(shape)
    return builder.finished(PARTS[kind](Tensor(builder, 0, shape), **options).value)


def _blank(*shape: int) -> Any:
    require_memory(16 * math.prod(shape), "this layer", "choose a smaller one")
    return np.zeros(shape, np.float32)
