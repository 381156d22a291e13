"""Interval bound propagation (IBP).

A layer with weights maps a box with centre c and radius r to the one with centre W c + b and radius
|W| r. A layer that is increasing in each of its inputs maps corners to corners. Any other
function of one value is least and greatest at an end of its interval, or where it turns.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from ibpbench.backends.compute.forward import apply, partners
from ibpbench.backends.compute.ops import Box, Ops
from ibpbench.backends.network.activations import Activation, ReLU
from ibpbench.backends.network.graph import Graph, Node
from ibpbench.backends.network.layers import (
    Add,
    Affine,
    AvgPool,
    Conv,
    Dense,
    Layer,
    MaxPool,
    Move,
    Normalize,
    Product,
)


def intervals(ops: Ops, graph: Graph, box: Box, relu_shrink: float = 1.0) -> Iterator[Box]:
    """Yield the box of each value of `graph`, whose batch norms are folded, from `box` onwards.

    The corners are (n, *shape) with the channels last. A `relu_shrink` below 1 multiplies the upper
    bound of each unstable ReLU. That is for training only, since the boxes are then unsound.
    """

    def rule(node: Node, *boxes: Box) -> Box:
        lower, upper = interval(ops, node.layer, *boxes)
        if relu_shrink != 1 and isinstance(node.layer, ReLU):
            upper = ops.where(boxes[0][0] < 0, relu_shrink * upper, upper)
        return lower, upper

    return graph.walk(rule, box)


def interval(ops: Ops, layer: Layer, *boxes: Box) -> Box:
    """The box of one layer's output."""
    lowers, uppers = zip(*boxes, strict=True)
    match layer:
        case Dense() | Conv() | Affine():
            (lower,), (upper,) = lowers, uppers
            half = layer.weight / 2  # cheaper than halving the centre and the radius
            centre = apply(ops, replace(layer, weight=half), upper + lower)
            radius = apply(ops, replace(layer, weight=ops.abs(half), bias=None), upper - lower)
            return centre - radius, centre + radius
        case Activation(increasing=True) | Move() | Add() | Normalize() | AvgPool() | MaxPool():
            return apply(ops, layer, *lowers), apply(ops, layer, *uppers)
        case Product():
            ends = *lowers, *uppers
            corners = ops.concatenate([(x * partners(ops, y))[None] for x in ends for y in ends])
            return -ops.amax(-corners, 0), ops.amax(corners, 0)
        case Activation(turns=tuple(turns)):
            return _range(ops, layer, turns, *boxes)
    raise layer.has_no_rule("IBP")


def _range(ops: Ops, layer: Activation, turns: tuple[float, ...], box: Box) -> Box:
    lower, upper = box
    left, right = layer.value(ops, lower), layer.value(ops, upper)
    least, most = ops.where(left <= right, left, right), ops.where(left <= right, right, left)
    for turn in turns:
        y, is_inside = layer.value(ops, ops.cast(turn, lower)), (lower < turn) & (turn < upper)
        least = ops.where(is_inside & (y < least), y, least)
        most = ops.where(is_inside & (y > most), y, most)
    is_defined = layer.is_defined_on(lower, upper)
    return ops.where(is_defined, least, math.nan), ops.where(is_defined, most, math.nan)
