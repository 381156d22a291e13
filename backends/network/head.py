"""A network's last layer, in the form that margins need."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.layers import Array, Dense


def has_head(graph: Graph) -> bool:
    """Whether `graph` ends in a `Dense` of its own."""
    return isinstance(graph.nodes[-1].layer, Dense)


def with_head(graph: Graph) -> Graph:
    """`graph` ending in a `Dense`, into which margins are folded: its own, or else the identity."""
    if has_head(graph):
        return graph
    return graph.then(Dense(np.eye(graph.outputs), frozen=True), graph.shapes[-1])


def split_head(graph: Graph) -> tuple[Graph, Dense]:
    """The graph before the last layer of `with_head(graph)`, and that layer."""
    graph = with_head(graph)
    head = graph.nodes[-1].layer
    assert isinstance(head, Dense)
    return graph.before(graph.last), head


def as_logits(head: Dense, concatenate: Callable[[Any], Array] = np.concatenate) -> Dense:
    """`head` with a row for each class. A single output f stands for the two logits (f, 0)."""
    if len(head.weight) > 1:
        return head
    bias = None if head.bias is None else concatenate([head.bias, 0 * head.bias])
    return Dense(concatenate([head.weight, 0 * head.weight]), bias, head.frozen)


def with_logits(graph: Graph, concatenate: Callable[[Any], Array] = np.concatenate) -> Graph:
    """`graph` with an output for each class, as in `as_logits`."""
    if graph.shapes[-1] != (1,):
        return graph
    body, head = split_head(graph)
    return body.then(as_logits(head, concatenate), (2,))
