"""CROWN-IBP: linear bounds, found in one backward pass over the boxes that IBP left.

A function of a layer's output z is kept as A (z - c) + constant, where c is the centre of IBP's
box for z. An affine layer maps centre to centre, so it only changes A, to A W. A ReLU whose input
lies in [l, u], with l < 0 < u, is replaced by a line:

- Where its coefficient is negative, by the chord, whose slope is u / (u - l). The chord passes
  through both centres, so the constant stays as it is.
- Where it is positive, by α z, with α = 1 if u > -l and otherwise 0. That line passes
  min(-l, u) / 2 below the centre of the output.

A leaky ReLU is slope z + (1 - slope) relu(z). Any other activation, and max pooling, is bounded by
its box alone. At the input, A (x - c) is at least -|A| r for the radius r.
"""

from collections.abc import Sequence
from dataclasses import replace

from ibpbench.backends.bounds.interval import Trace, propagate
from ibpbench.backends.forward import apply, on_images
from ibpbench.backends.layers import (
    Activation,
    Affine,
    Array,
    Conv,
    Dense,
    Layer,
    LeakyReLU,
    MaxPool,
    ReLU,
    Residual,
)
from ibpbench.backends.ops import Box, Ops


def linear_spread(ops: Ops, layers: Sequence[Layer], box: Box, trace: Trace, rows: Array) -> Array:
    """(n, k): how far below 0 each of `rows` (z - c) can go while the input stays in `box`.

    z is the output of `layers`, `rows` is (n, k, *its shape), and `trace` is IBP's for that box.
    """
    rows, spread = _backward(ops, layers, list(trace), rows)
    return spread + _box_spread(ops, rows, box)


def _backward(ops: Ops, layers: Sequence[Layer], trace: Trace, rows: Array) -> tuple[Array, Array]:
    """The rows at the input of `layers`, and what their constants lose. This empties `trace`."""
    spread = 0
    for layer in reversed(layers):
        if isinstance(layer, Residual):
            skipped, lost_in_shortcut = _backward(ops, layer.shortcut, trace, rows)
            rows, lost = _backward(ops, layer.body, trace, rows)
            rows, lost = rows + skipped, lost + lost_in_shortcut
        else:
            rows, lost = _through(ops, layer, trace.pop()[1], rows)
        spread = spread + lost
    return rows, spread


def _through(ops: Ops, layer: Layer, box: Box, rows: Array) -> tuple[Array, Array]:
    if isinstance(layer, ReLU | LeakyReLU):
        return _relaxed(ops, getattr(layer, "slope", 0), box, rows)
    shape = (*rows.shape[:2], *box[0].shape[1:])
    if isinstance(layer, Activation | MaxPool):
        return ops.full(shape, 0.0, rows), _box_spread(ops, rows, propagate(ops, [layer], box))
    merged = rows.reshape(-1, *rows.shape[2:])
    return _transposed(ops, layer, shape[2:], merged).reshape(shape), 0


def _relaxed(ops: Ops, leak: float, box: Box, rows: Array) -> tuple[Array, Array]:
    below, above = ops.relu(-box[0]), ops.relu(box[1])
    width, passes = above + below, above > below
    chord = above / ops.where(width > 0, width, 1)
    correction, gap = ops.cast(passes, chord) - chord, ops.where(passes, below, above) / 2
    if leak:
        chord, correction, gap = (
            leak + (1 - leak) * chord,
            (1 - leak) * correction,
            (1 - leak) * gap,
        )
    positive = ops.relu(rows)
    return rows * chord[:, None] + positive * correction[:, None], _dot(positive, gap)


def _transposed(ops: Ops, layer: Layer, shape: tuple[int, ...], rows: Array) -> Array:
    """`rows` (m, *output shape) times the matrix of an affine layer whose input has `shape`."""
    match layer:
        case Dense(weight):
            return ops.product(rows, weight.T)
        case Conv():
            sides = (1, *shape[:-1])[-2:]
            return on_images(lambda z, conv: ops.convolve_transposed(z, conv, sides), rows, layer)
        case Affine():
            return apply(ops, replace(layer, bias=None), rows)
    x = ops.full((len(rows), *shape), 0.0, rows)
    return ops.transpose(lambda x: apply(ops, layer, x), x, rows)


def _box_spread(ops: Ops, rows: Array, box: Box) -> Array:
    return _dot(ops.abs(rows), (box[1] - box[0]) / 2)


def _dot(rows: Array, values: Array) -> Array:
    """(n, k): the inner products of `rows` (n, k, ...) with their example's `values` (n, ...)."""
    return (rows.reshape(*rows.shape[:2], -1) @ values.reshape(len(values), -1, 1))[:, :, 0]
