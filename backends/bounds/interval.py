"""Interval bound propagation (IBP).

A layer with weights maps a box with centre c and radius r to the one with centre W c + b and radius
|W| r. A layer that is increasing in each of its inputs maps corners to corners.
"""

from collections.abc import Iterator
from dataclasses import replace

from ibpbench.backends.compute.forward import apply
from ibpbench.backends.compute.ops import Box, Ops
from ibpbench.backends.network.activations import Activation
from ibpbench.backends.network.graph import Graph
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


def intervals(ops: Ops, graph: Graph, box: Box) -> Iterator[Box]:
    """Yield the box of each value of `graph`, whose batch norms are folded, from `box` onwards.

    The corners are (n, *shape) with the channels last.
    """
    return graph.walk(lambda node, *boxes: interval(ops, node.layer, *boxes), box)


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
