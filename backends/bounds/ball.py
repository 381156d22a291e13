"""Bounds over the ℓ2 ball that is inscribed in a box of the input.

Layers that only scale or move its values keep it an ellipsoid, inscribed in IBP's box. Over one
with the half-widths r, a weighted sum w·z lies within ‖w ∘ r‖₂ of its value at the centre. That
bounds the first layer with weights, and IBP goes on from its box.
"""

from collections.abc import Iterator
from dataclasses import replace

from ibpbench.backends.bounds.interval import interval
from ibpbench.backends.bounds.linear import dot
from ibpbench.backends.compute.forward import apply
from ibpbench.backends.compute.ops import Box, Ops
from ibpbench.backends.network.ellipsoids import first_sums
from ibpbench.backends.network.graph import Graph, Node
from ibpbench.backends.network.layers import Array


def ball_intervals(ops: Ops, graph: Graph, box: Box) -> Iterator[Box]:
    """As `intervals`, for the ball that is inscribed in `box`."""
    first = first_sums(graph)

    def rule(node: Node, *boxes: Box) -> Box:
        if (layer := first.get(node.index)) is None:
            return interval(ops, node.layer, *boxes)
        ((lower, upper),) = boxes
        squares = replace(layer, weight=layer.weight * layer.weight, bias=None)
        centre = apply(ops, layer, (upper + lower) / 2)
        radius = _root(ops, apply(ops, squares, ((upper - lower) / 2) ** 2))
        return centre - radius, centre + radius

    return graph.walk(rule, box)


def ball_spread(ops: Ops, rows: Array, box: Box) -> Array:
    """As `box_spread`, for the ball that is inscribed in `box`."""
    return _root(ops, dot(rows * rows, ((box[1] - box[0]) / 2) ** 2))


def lengths(ops: Ops, x: Array) -> Array:
    """The ℓ2 norm of each of `x` (n, ...), as (n, 1, ...)."""
    return _root(ops, (x * x).reshape(len(x), -1).sum(1)).reshape(-1, *[1] * (x.ndim - 1))


def _root(ops: Ops, square: Array) -> Array:
    """The square root, with the derivative 0 at 0."""
    is_zero = square <= 0
    return ops.where(is_zero, 0, ops.where(is_zero, 1, square) ** 0.5)
