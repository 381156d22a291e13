"""The one form of a network: nodes in order, each with a layer, its sources and its shape.

Value 0 is the input, and value i is the output of the node with index i. The last value is the
network's output. Every pass over a network is `walk` or `back` with a rule for each kind of layer.
"""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ibpbench.backends.network.layers import Array, Layer, Shape, held, trained
from ibpbench.errors import InputError

Value = TypeVar("Value")
# Picks some of a layer's arrays, by the names of their fields.
Selector: TypeAlias = Callable[[Layer], Sequence[str]]


@dataclass(frozen=True, eq=False)
class Node:
    """Applies `layer` to the values `sources`, of the shape `given`, to make one of `shape`.

    `ties` pairs the name of each shared array with a number. Arrays with one number are one array.
    """

    index: int
    layer: Layer
    sources: tuple[int, ...]
    given: Shape
    shape: Shape
    ties: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True, eq=False)
class Graph:
    """`nodes`, each after its sources, for an example of `input_shape`. See `GraphBuilder`."""

    input_shape: Shape
    nodes: tuple[Node, ...]

    @property
    def last(self) -> int:
        """The index of the output."""
        return len(self.nodes)

    @property
    def outputs(self) -> int:
        """The length of the output, if that is a vector."""
        return self.shapes[-1][0]

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """The shape of each value."""
        return self.input_shape, *(node.shape for node in self.nodes)

    @cached_property
    def uses(self) -> Counter[int]:
        """How often each value is read."""
        return Counter(source for node in self.nodes for source in node.sources)

    def node(self, index: int) -> Node:
        """The node that computes a value other than the input."""
        return self.nodes[index - 1]

    def of_kind(self, kind: Any) -> list[Node]:
        """The nodes whose layers are instances of `kind`."""
        return [node for node in self.nodes if isinstance(node.layer, kind)]

    def walk(self, rule: Callable[..., Value], first: Value) -> Iterator[Value]:
        """Yield `first`, and then `rule(node, *the results for its sources)` for each node."""
        live, unread = {0: first}, self.uses.copy()
        yield first
        for node in self.nodes:
            live[node.index] = rule(node, *(live[source] for source in node.sources))
            for source in node.sources:
                unread[source] -= 1
                if not unread[source]:
                    del live[source]
            yield live[node.index]

    def output(self, rule: Callable[..., Value], first: Value) -> Value:
        """The last result of `walk`. Each other result is kept only until it has been read."""
        return deque(self.walk(rule, first), maxlen=1)[0]

    def back(
        self, rule: Callable[[Node, Array], Sequence[Array]], rows: Array, start: int | None = None
    ) -> Array:
        """Take `rows` on the value `start`, by default the output, back to the input.

        `rule` turns the rows on a node's output into rows on each of its sources. The rows that
        reach one value by several paths are added.
        """
        pending = {self.last if start is None else start: rows}
        while index := max(pending):
            node = self.node(index)
            for source, part in zip(node.sources, rule(node, pending.pop(index)), strict=True):
                pending[source] = pending[source] + part if source in pending else part
        return pending[0]

    def ancestors(self, index: int) -> set[int]:
        """The value `index`, and all that it is computed from."""
        found = {index}
        for node in reversed(self.nodes[:index]):
            if node.index in found:
                found.update(node.sources)
        return found

    def trunk(self) -> list[Node]:
        """The nodes that no skip connection passes by."""
        found, earliest = list[Node](), self.last
        for node in reversed(self.nodes):
            if earliest >= node.index:
                found.insert(0, node)
            earliest = min(earliest, *node.sources)
        return found

    def before(self, index: int) -> "Graph":
        """The graph that computes the one source of the node `index`, which is on the `trunk`."""
        return Graph(self.input_shape, self.nodes[: index - 1])

    def onwards(self, index: int) -> "Graph":
        """The rest of the graph after `before(index)`."""
        first = index - 1
        nodes = (
            replace(n, index=n.index - first, sources=tuple(s - first for s in n.sources))
            for n in self.nodes[first:]
        )
        return Graph(self.shapes[first], tuple(nodes))

    def then(self, layer: Layer, shape: Shape) -> "Graph":
        """This graph followed by `layer`, which gives `shape`. Neither is checked."""
        node = Node(self.last + 1, layer, (self.last,), self.shapes[-1], shape)
        return Graph(self.input_shape, (*self.nodes, node))

    def with_layers(self, layers: Mapping[int, Layer]) -> "Graph":
        """The same graph with other layers at some indices. Those share no arrays."""
        nodes = (
            replace(node, layer=layers[node.index], ties=()) if node.index in layers else node
            for node in self.nodes
        )
        return Graph(self.input_shape, tuple(nodes))

    def owners(self, select: Selector) -> dict[tuple[int, str], tuple[int, str]]:
        """For each selected array, as (index, name), the first place that holds the same array."""
        first: dict[Hashable, tuple[int, str]] = {}
        places = ((node, name) for node in self.nodes for name in select(node.layer))
        return {
            (place := (n.index, name)): first.setdefault(dict(n.ties).get(name, place), place)
            for n, name in places
        }

    def arrays(self, select: Selector) -> list[Array]:
        """The arrays that `select` picks from each layer. A shared one comes once."""
        places = dict.fromkeys(self.owners(select).values())
        return [getattr(self.node(index).layer, name) for index, name in places]

    def with_arrays(self, select: Selector, arrays: Sequence[Array]) -> "Graph":
        """The same graph with `arrays` in the place of `self.arrays(select)`."""
        owners = self.owners(select)
        places = dict.fromkeys(owners.values())
        if len(arrays) != len(places):
            kind, count = select.__name__, len(places)
            raise InputError(f"the network has {count} {kind} arrays, but {len(arrays)} were given")
        given, nodes = dict(zip(places, arrays, strict=True)), []
        for node in self.nodes:
            changes = {name: given[owners[node.index, name]] for name in select(node.layer)}
            nodes.append(replace(node, layer=replace(node.layer, **changes)) if changes else node)
        return Graph(self.input_shape, tuple(nodes))

    def map_arrays(self, change: Callable[[Array], Array]) -> "Graph":
        """The same graph with `change(array)` in the place of each of its arrays."""
        return self.with_arrays(held, [change(array) for array in self.arrays(held)])


class GraphBuilder:
    """Collects checked nodes, from which `finished` takes those that an output needs."""

    def __init__(self, input_shape: Shape) -> None:
        self.input_shape = input_shape
        self.nodes: list[Node] = []
        self._shared: dict[Hashable, tuple[int, Array]] = {}

    def shape(self, index: int) -> Shape:
        """The shape of a value."""
        return self.nodes[index - 1].shape if index else self.input_shape

    def add(self, layer: Layer, *sources: int, keys: Mapping[str, Hashable] | None = None) -> int:
        """Check `layer` against the values `sources`, and return the index of its output.

        `keys` names the origin of some of its arrays. Arrays with one key become one array, unless
        they differ or only some of them are trained.
        """
        shapes = {self.shape(source) for source in sources}
        if len(sources) != layer.arity or len(shapes) > 1:
            given = " and ".join(str(self.shape(source)) for source in sources)
            raise InputError(f"it takes {layer.arity} values of one shape, but is given {given}")
        layer, shape = layer.fitted(given_shape := shapes.pop())
        ties = []
        for name in (name for name in held(layer) if keys and name in keys):
            key, array = (keys and keys[name], name in trained(layer)), getattr(layer, name)
            number, first = self._shared.setdefault(key, (len(self._shared), array))
            if first is array or np.array_equal(first, array):
                layer = replace(layer, **{name: first})
                ties.append((name, number))
        self.nodes.append(Node(len(self.nodes) + 1, layer, sources, given_shape, shape, (*ties,)))
        return len(self.nodes)

    def finished(self, output: int) -> Graph:
        """The graph of the value `output`, with a node's first source computed before its second.

        So the order of the nodes, and of the trained arrays, depends on the wiring alone.
        """
        numbers, waiting = {0: 0}, [output]
        while waiting:
            sources = self.nodes[waiting[-1] - 1].sources if waiting[-1] else ()
            if missing := [source for source in sources if source not in numbers]:
                waiting.append(missing[0])
            else:
                numbers.setdefault(waiting.pop(), len(numbers))
        kept = [self.nodes[index - 1] for index in numbers if index]
        holders = Counter(number for node in kept for _, number in node.ties)
        shared = {tie: k for k, tie in enumerate(t for t, count in holders.items() if count > 1)}
        nodes = (
            replace(
                node,
                index=numbers[node.index],
                sources=tuple(numbers[source] for source in node.sources),
                ties=tuple((name, shared[tie]) for name, tie in node.ties if tie in shared),
            )
            for node in kept
        )
        return Graph(self.input_shape, tuple(nodes))
