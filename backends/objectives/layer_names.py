"""The names by which an objective asks for a layer: its kind and its count, such as "relu2"."""

from collections import Counter

from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.layers import BatchNorm, Conv, Dense
from ibpbench.errors import InputError, require_known


def layer_index(graph: Graph, name: str) -> int:
    """The index of the layer called `name` in `graph`, whose batch norms are not yet folded."""
    counts, indices = Counter[str](), {}
    for node in graph.nodes:
        kind = type(node.layer).__name__.lower()
        counts[kind] += 1
        indices[f"{kind}{counts[kind]}"] = node.index
    require_known("layer", name, indices)
    index = indices[name]
    for count, norm in enumerate(graph.of_kind(BatchNorm), start=1):
        if norm.sources == (index,) and isinstance(graph.node(index).layer, Dense | Conv):
            raise InputError(f"{name} is merged with its batch norm: name batchnorm{count}")
    return index
