"""How far into a network an ℓ2 ball of inputs stays an ellipsoid along the axes."""

from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.layers import (
    Affine,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Flatten,
    Identity,
    Normalize,
    Pad,
    Permute,
    Reshape,
)

# Each output is an affine function of at most one input, and no input serves two outputs.
_SCALINGS = Affine | BatchNorm | Normalize | Dropout
_ONE_TO_ONE = _SCALINGS | Identity | Flatten | Reshape | Permute | Pad


def ellipsoids(graph: Graph) -> set[int]:
    """The input, and the values that only scale, shift, move or drop its features."""
    found = {0}
    for node in graph.nodes:
        if isinstance(node.layer, _ONE_TO_ONE) and found.issuperset(node.sources):
            found.add(node.index)
    return found


def first_sums(graph: Graph) -> dict[int, Dense | Conv]:
    """The dense and convolution layers that read one of the `ellipsoids`, by their indices."""
    found = ellipsoids(graph)
    return {
        node.index: node.layer
        for node in graph.nodes
        if isinstance(node.layer, Dense | Conv) and found.issuperset(node.sources)
    }
