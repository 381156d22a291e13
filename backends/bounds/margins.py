"""Margins: logit[label] - logit[k] for each other class k, at points and over boxes.

The other classes are an example's *rivals*. Margins are (n, classes - 1), with the rivals in the
order of the classes. The `head` is the last dense layer, with a row for each class. Bounds are
taken on the differences of its rows (last-layer elision), which is tighter than subtracting bounds
on the logits.
"""

from ibpbench.backends.compute.forward import apply, channels_last, forward
from ibpbench.backends.compute.ops import Box, Ops
from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.head import with_logits
from ibpbench.backends.network.layers import Array, Dense


def differences(ops: Ops, by_class: Array, labels: Array) -> Array:
    """(n, rivals): the margins of the logits `by_class` (n, classes)."""
    return _own(ops, by_class, labels)[:, None] - _rivals(ops, by_class, labels)


def point_margins(ops: Ops, graph: Graph, x: Array, labels: Array) -> Array:
    """(n, rivals): the margins at the points `x`, for a `graph` whose batch norms are folded."""
    logits = with_logits(graph, ops.concatenate)
    return differences(ops, forward(ops, logits, channels_last(ops, x)), labels)


def difference_rows(ops: Ops, head: Dense, labels: Array) -> Array:
    """(n, rivals, features): the weights that take the head's input to each margin."""
    return head.weight[labels][:, None] - _rivals(ops, head.weight[None], labels)


def centre_margins(ops: Ops, head: Dense, box: Box, labels: Array) -> Array:
    """The margins at the centre of the `box` that enters the head."""
    return differences(ops, apply(ops, head, (box[1] + box[0]) / 2), labels)


def interval_margins(ops: Ops, head: Dense, box: Box, labels: Array) -> Array:
    """(n, rivals): the least value of each margin over the `box` that enters the head."""
    radius, classes = (box[1] - box[0]) / 2, len(head.weight)
    if classes**2 <= len(labels):  # fewer rows for all class pairs than for all examples
        table = ops.abs(head.weight[:, None] - head.weight[None]).reshape(classes**2, -1)
        by_pair = ops.product(radius, table).reshape(-1, classes, classes)
        spread = _rivals(ops, _own(ops, by_pair, labels), labels)
    else:
        spread = (ops.abs(difference_rows(ops, head, labels)) * radius[:, None]).sum(2)
    return centre_margins(ops, head, box, labels) - spread


def cross_entropy(ops: Ops, margins: Array) -> Array:
    """(n,): log(1 + Σ_k exp(-margin_k)), which at a point is the usual cross-entropy."""
    return ops.logsumexp(ops.pad(-margins, ((0, 0), (1, 0))), 1)


def _own(ops: Ops, by_class: Array, labels: Array) -> Array:
    """by_class[i, labels[i]] for each example i."""
    is_own = ops.arange(by_class.shape[1], labels)[None] == labels[:, None]
    return ops.where(_like(is_own, by_class), by_class, 0).sum(1)


def _rivals(ops: Ops, by_class: Array, labels: Array) -> Array:
    """`by_class` (n or 1, classes, ...) without each example's own class."""
    is_earlier = ops.arange(by_class.shape[1] - 1, labels)[None] < labels[:, None]
    return ops.where(_like(is_earlier, by_class), by_class[:, :-1], by_class[:, 1:])


def _like(mask: Array, array: Array) -> Array:
    return mask.reshape(*mask.shape, *[1] * (array.ndim - 2))
