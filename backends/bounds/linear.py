"""The backward pass that every linear bound shares.

`rows` (n, k, *shape) holds the coefficients of k linear functions of a value, for each of n boxes.
An affine layer turns them into functions of its input by its transpose. A nonlinear layer is
replaced by one of its two `Lines`: the lower where the coefficient μ on its output is positive, and
otherwise the upper. The resulting coefficient on its input is its Lagrange *multiplier* λ.

The pass handles no biases. Each value is measured from an *anchor*, such that an affine layer maps
anchor to anchor, and in those terms it is linear.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from ibpbench.backends.bounds.lines import Lines
from ibpbench.backends.compute.forward import apply, on_images, partners, spread
from ibpbench.backends.compute.ops import Box, Ops
from ibpbench.backends.network.activations import Activation
from ibpbench.backends.network.graph import Graph, Node
from ibpbench.backends.network.layers import (
    Add,
    Affine,
    Array,
    AvgPool,
    Conv,
    Dense,
    Dropout,
    Flatten,
    Identity,
    Layer,
    MaxPool,
    Move,
    Normalize,
    Product,
    Reshape,
)

Nonlinear: TypeAlias = Activation | MaxPool | Product
# (a nonlinear node, the rows on its output) → the rows on its input, and a constant (n, k)
Relax: TypeAlias = Callable[[Node, Array], tuple[Array, Array]]


def backward(ops: Ops, graph: Graph, start: int, rows: Array, relax: Relax) -> tuple[Array, Array]:
    """Take `rows` on the value `start` back to the input, and sum the constants from `relax`."""
    constants = []

    def rule(node: Node, rows: Array) -> tuple[Array, ...]:
        if isinstance(node.layer, Add | Identity | Dropout):
            return (rows,) * len(node.sources)
        if not isinstance(node.layer, Nonlinear):
            return (_transposed(ops, node, rows),)
        if isinstance(node.layer, Product):  # its halves are equal, and its lines hold in pairs
            rows = (rows + partners(ops, rows)) / 2
        rows, constant = relax(node, rows)
        constants.append(constant)
        return (rows,)

    return graph.back(rule, rows, start), sum(constants)


def on_inputs(ops: Ops, layer: Layer, lines: Lines, multipliers: Array) -> Array:
    """The rows on a nonlinear layer's input. A max pool moves each λ to its followed input."""
    if lines.centre is None:
        return multipliers
    spare = (1, multipliers.shape[1], *[1] * (lines.centre.ndim - 1))
    centres = lines.centre[:, None] + ops.full(spare, 0.0, lines.centre)
    merged = (array.reshape(-1, *array.shape[2:]) for array in (centres, multipliers))
    return ops.transpose(lambda x: apply(ops, layer, x), *merged).reshape(centres.shape)


def box_spread(ops: Ops, rows: Array, box: Box) -> Array:
    """|rows| · radius, (n, k): how far each function can move from its value at the centre."""
    return dot(ops.abs(rows), (box[1] - box[0]) / 2)


def dot(rows: Array, values: Array) -> Array:
    """(n, k): the inner products of `rows` (n, k, ...) with their box's `values` (n, ...)."""
    return (rows.reshape(*rows.shape[:2], -1) @ values.reshape(len(values), -1, 1))[:, :, 0]


def _transposed(ops: Ops, node: Node, rows: Array) -> Array:
    """The rows on the input of an affine layer: `rows` times its matrix."""
    merged, (channels, *sides) = rows.reshape(-1, *rows.shape[2:]), node.given
    match layer := node.layer:
        case Dense(weight):
            merged = ops.product(merged, weight.T)
        case Conv():
            image = (1, *sides)[-2:]
            merged = on_images(lambda z, c: ops.convolve_transposed(z, c, image), merged, layer)
        case Affine():
            merged = apply(ops, replace(layer, bias=None), merged)
        case Normalize(std=std):
            merged = merged / spread(ops, std, merged)
        case Flatten() | Reshape():
            merged = apply(ops, Reshape(node.given), merged)
        case Move() | AvgPool():  # on torch, the first such call takes a second or two of imports
            x = ops.full((len(merged), *sides, channels), 0.0, merged)
            merged = ops.transpose(lambda x: apply(ops, layer, x), x, merged)
        case _:
            raise layer.has_no_rule("linear bounds")
    return merged.reshape(*rows.shape[:2], *sides, channels)
