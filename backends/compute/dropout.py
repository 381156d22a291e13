"""Dropout in a training step, as a scaling that every pass and every bound already knows."""

from ibpbench.backends.compute.noise import uniform
from ibpbench.backends.compute.ops import Ops
from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.layers import Affine, Array, Dropout, Layer

_FIRST_STREAM = 2**29  # apart from those of objectives and augmentation


class Mask(Affine):
    """Its own name leaves the count of an objective's "affine1" as it is."""


def with_masks(ops: Ops, graph: Graph, key: Array) -> Graph:
    """`graph`, with the mask of the step whose `key` this is in the place of each dropout."""
    masks: dict[int, Layer] = {}
    for node in graph.nodes:
        if isinstance(layer := node.layer, Dropout):
            shape = node.shape[:1] if layer.by_channel else node.shape
            kept = uniform(ops, key, _FIRST_STREAM + node.index, shape) >= layer.rate
            masks[node.index] = Mask(ops.cast(kept, key) / (1 - layer.rate), frozen=True)
    return graph.with_layers(masks) if masks else graph
