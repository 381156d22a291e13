"""Interval bound propagation (IBP).

A layer with weights maps a box with centre c and radius r to the one with centre W c + b and radius
|W| r. A layer that is increasing in each of its inputs maps corners to corners.
"""

from collections.abc import Iterator
from dataclasses import replace

from ibpbench.backends.compute.forward import apply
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
    raise layer.has_no_rule("IBP")
