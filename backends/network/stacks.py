"""Lists of layers with residual blocks, which is how a network is written by hand."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from ibpbench.backends.network.activations import ACTIVATIONS
from ibpbench.backends.network.graph import Graph, GraphBuilder, Node
from ibpbench.backends.network.layers import LAYERS, Add, Layer, Shape
from ibpbench.checks import require_type
from ibpbench.errors import InputError

MAX_NESTING = 50  # residual blocks within one another

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Residual:
    """x → body(x) + shortcut(x), for two lists of layers. An empty list is the identity."""

    body: "Stack"
    shortcut: "Stack" = ()


Stack: TypeAlias = Sequence[Layer | Residual | Graph]

# The layers by the names that model files and lists of layers give them.
KINDS: dict[str, Any] = {kind.__name__.lower(): kind for kind in (*LAYERS, *ACTIVATIONS, Residual)}


def lowered(layers: Stack, input_shape: Shape) -> Graph:
    """The checked graph of `layers`, for an example of `input_shape`."""
    builder = GraphBuilder(input_shape)
    return builder.finished(_add_stack(builder, layers, 0, "layer"))


def nested(
    graph: Graph,
    items: Callable[[Node], list[Item]],
    block: Callable[[list[Item], list[Item]], Item],
) -> list[Item] | None:
    """The inverse of `lowered`: each node's `items`, with a `block(body, shortcut)` for each sum.

    It is None if skip connections cross, or are nested past the limit.
    """
    # For each value: the one before it in its list, what leads from there, and how deep that nests.
    links: dict[int, tuple[int, list[Item], int]] = {}

    def parted(*sources: int) -> tuple[int, list[list[Item]], int]:
        """Follow two values back to where their lists meet. No link is followed twice."""
        ends, branches, depth = list(sources), list[list[Item]]([[], []]), 0
        while ends[0] != ends[1]:
            side = ends[1] > ends[0]
            ends[side], found, nesting = links.pop(ends[side])
            branches[side][:0], depth = found, max(depth, nesting)
        return ends[0], sorted(branches, key=lambda branch: not branch), depth

    try:
        for node in graph.nodes:
            if isinstance(node.layer, Add):
                fork, branches, depth = parted(*node.sources)
                links[node.index] = fork, [block(*branches)], depth + 1
            else:
                links[node.index] = node.sources[0], items(node), 0
        _, (whole, _), depth = parted(graph.last, 0)
    except KeyError:
        return None
    return whole if depth <= MAX_NESTING else None


def require_shallow(nesting: int) -> None:
    """Refuse a layer that lies within `nesting` residual blocks, if that is past the limit."""
    if nesting > MAX_NESTING:
        raise InputError(f"residual blocks are nested past the limit of {MAX_NESTING} levels")


def _add_stack(builder: GraphBuilder, layers: Stack, value: int, noun: str) -> int:
    require_type(f"{noun}s", layers, Iterable, "a list of layers")
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer | Residual | Graph):
            raise InputError(f"{noun} {index} is {layer!r}, which is not a layer")
        try:
            if isinstance(layer, Residual):
                value = _add_block(builder, layer, value)
            elif isinstance(layer, Graph):
                value = _add_graph(builder, layer, value)
            else:
                value = builder.add(layer, value)
        except InputError as error:
            raise InputError(f"{noun} {index} ({type(layer).__name__}): {error}") from None
    return value


def _add_block(builder: GraphBuilder, block: Residual, value: int) -> int:
    body = _add_stack(builder, block.body, value, "body layer")
    shortcut = _add_stack(builder, block.shortcut, value, "shortcut layer")
    if (produced := builder.shape(body)) != (skipped := builder.shape(shortcut)):
        raise InputError(f"its body gives {produced} but its shortcut gives {skipped}")
    return builder.add(Add(), body, shortcut)


def _add_graph(builder: GraphBuilder, graph: Graph, value: int) -> int:
    def add(node: Node, *sources: int) -> int:
        return builder.add(node.layer, *sources, keys={name: (value, k) for name, k in node.ties})

    return graph.output(add, value)
