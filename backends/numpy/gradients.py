"""The gradients of IBP's margins for a network's arrays, by the chain rule written out.

A backward pass takes three arrays to each value: the gradients at the centre and at the radius of
its box, and their *doubt*. That bounds how much either could change, if rounding put some units on
the other side of a kink.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.network.activations import Activation
from ibpbench.backends.network.graph import Graph, Node
from ibpbench.backends.network.head import with_head
from ibpbench.backends.network.layers import (
    Add,
    Affine,
    AvgPool,
    BatchNorm,
    Conv,
    Dense,
    Layer,
    MaxPool,
    Move,
    Normalize,
    Product,
    tracked,
    trained,
)
from ibpbench.backends.numpy import rules
from ibpbench.backends.numpy.rules import Box, Floats

# For a node's index and the name of one of its arrays: the gradient, stacked on its doubt.
_Found: TypeAlias = defaultdict[tuple[int, str], Any]

_EXACT_TIE = (
    1e-4  # of the rounding. Such values are one function of the weights, as on flat ground.
)


def margin_gradient(
    graph: Graph,
    box: Box,
    labels: NDArray[np.int64],
    weights: Floats,
    *,
    rounding: Sequence[float] | None = None,
    batch: Floats | None = None,
) -> Floats:
    """(2, parameters): the gradient of Σ weights ∘ margins for the trained arrays, and its doubt.

    `weights` is (n, rivals). `rounding` says how far each value of `graph` may be off, and without
    it there is no doubt. If `graph` is `at_statistics_of(batch, ...)`, then with that `batch` the
    gradient flows through the statistics too.
    """
    graph, found = with_head(graph), _Found(int)
    boxes = list(rules.intervals(graph, box))

    has_radius = bool((box[0] < box[1]).any())  # else the gradient at it would only breed doubt

    def on_boxes(node: Node, rows: Floats) -> Sequence[Floats]:
        source = node.sources[0]
        if node.index == graph.last:
            rows = _through_head(node, boxes[source], labels, rows, found)
            rows[1] *= has_radius
            return [rows]
        return _through(node, boxes[source], rows, rounding[source] if rounding else 0, found)

    graph.back(on_boxes, weights)
    if batch is not None:
        _through_statistics(graph, batch, found)
    totals = _Found(int)
    for place, owner in graph.owners(trained).items():
        totals[owner] += found[place].reshape(2, -1)
    return np.hstack(list(totals.values()))


def at_statistics_of(x: Floats, graph: Graph) -> Graph:
    """`graph`, with each batch norm that is not frozen at the mean and the variance of `x`."""
    changes: dict[int, Layer] = {}

    def run(node: Node, x: Floats, *others: Floats) -> Floats:
        if isinstance(layer := node.layer, BatchNorm) and not layer.frozen:
            axes = 0, *range(2, x.ndim)
            layer = changes[node.index] = replace(layer, mean=x.mean(axes), variance=x.var(axes))
        return rules.apply(layer, x, *others)

    graph.output(run, x)
    nodes = (replace(node, layer=changes.get(node.index, node.layer)) for node in graph.nodes)
    return Graph(graph.input_shape, tuple(nodes))


def _through_statistics(graph: Graph, x: Floats, found: _Found) -> None:
    """Add what reaches each array by way of the means and variances of the batch `x`."""
    values = list(rules.values(graph, x))

    def on_values(node: Node, rows: Floats) -> Sequence[Floats]:
        z = values[node.sources[0]]
        parts = _through(node, (z, z), rows, 0, found)
        if isinstance(node.layer, BatchNorm) and tracked(node.layer):
            on_mean, on_variance = (found[node.index, name][0] for name in ("mean", "variance"))
            deviations, count = z - rules.spread(node.layer.mean, z), z[:, 0].size
            on_z = rules.spread(on_mean, z) + 2 * rules.spread(on_variance, z) * deviations
            parts[0][0] += on_z / count
        return parts

    graph.back(on_values, np.zeros((3, *values[-1].shape)))


def _through_head(
    node: Node, box: Box, labels: NDArray[np.int64], weights: Floats, found: _Found
) -> Floats:
    """Each margin is a difference of two rows of the last layer, at its worst corner."""
    head = node.layer
    assert isinstance(head, Dense)
    logits = np.eye(max(2, len(head.weight)), len(head.weight))
    on_weight, on_bias, rows = np.zeros(head.weight.shape), np.zeros(len(head.weight)), []
    for lower, upper, label, pulls in zip(*box, labels, weights, strict=True):
        differences = np.delete(logits[label] - logits, label, axis=0)
        slopes = differences @ head.weight
        corners = (upper + lower - np.sign(slopes) * (upper - lower)) / 2
        on_weight += (differences.T * pulls) @ corners
        on_bias += pulls @ differences
        rows.append([pulls @ slopes, -pulls @ abs(slopes), 0 * lower])
    for name, gradient in ("weight", on_weight), ("bias", on_bias):
        found[node.index, name] += np.stack([gradient, 0 * gradient])
    return np.stack(rows, axis=1)


def _through(node: Node, box: Box, rows: Floats, rounding: float, found: _Found) -> list[Floats]:
    """The three `rows` at each source of `node`. Its arrays' gradients are added to `found`."""
    layer, (lower, upper), (on_centre, on_radius, doubt) = node.layer, box, rows
    if isinstance(layer, BatchNorm):
        gain, variance = rules.gain(layer), layer.variance + layer.epsilon
        mean = rules.spread(layer.mean, lower)
        rows, on_gain, on_bias = _through_weights(
            Affine(gain, gain), (lower - mean, upper - mean), rows
        )
        found[node.index, "weight"] += on_gain / np.sqrt(variance)
        found[node.index, "bias"] += on_bias
        found[node.index, "mean"] -= on_bias * gain
        found[node.index, "variance"] -= on_gain * gain / (2 * variance)
        return [rows]
    if isinstance(layer, Dense | Conv | Affine):
        rows, on_weight, on_bias = _through_weights(layer, box, rows)
        found[node.index, "weight"] += on_weight
        found[node.index, "bias"] += on_bias
        return [rows]
    if isinstance(layer, Product):
        return [_through_corners(box, rows, rounding)]
    if isinstance(layer, Activation) and not layer.increasing:
        return [_through_turns(layer, box, rows, rounding)]
    if not isinstance(layer, Activation | Move | Add | Normalize | AvgPool | MaxPool):
        raise layer.has_no_rule("the reference's gradient of IBP")
    # The layer maps each corner by itself, so its slopes there mix the centre and the radius.
    at_lower, at_upper = (
        np.array([rules.pulled_back(layer, end, row) for row in rows]) for end in box
    )
    mean, spread = (at_upper + at_lower) / 2, (at_upper - at_lower) / 2
    doubts = np.maximum(at_lower[2], at_upper[2])
    if rounding:
        for end, on_end in (lower, on_centre - on_radius), (upper, on_centre + on_radius):
            doubts += _at_kinks(layer, end, abs(on_end) / 2 + doubt, rounding)
    return list(np.stack([mean[0] + spread[1], mean[1] + spread[0], doubts], axis=1))


def _through_turns(layer: Activation, box: Box, rows: Floats, rounding: float) -> Floats:
    """Each end of the output comes from one end of the input, or else from a turn."""
    (on_centre, on_radius, doubt), points = rows, rules.extreme_points(layer, box)
    y, (slopes,) = rules.apply(layer, points), rules.pulled_back(layer, points[:2], np.ones(1))
    on_least, on_most = (on_centre - on_radius) / 2, (on_centre + on_radius) / 2
    on_lower, on_upper = (
        slopes[end] * (on_least * (y.argmin(0) == end) + on_most * (y.argmax(0) == end))
        for end in (0, 1)
    )
    may_swap = (slopes.prod(0) <= 0) & (abs(y[0] - y[1]) < rounding * abs(slopes).sum(0))
    is_near_kink = (abs(points[:2, ..., None] - np.array(layer.kinks)) < rounding).any((0, -1))
    doubt = doubt + 2 * (may_swap | is_near_kink) * (abs(on_least) + abs(on_most))
    return np.stack([on_upper + on_lower, on_upper - on_lower, doubt * abs(slopes).max(0)])


def _through_corners(box: Box, rows: Floats, rounding: float) -> Floats:
    """Each end of a product comes from a corner of its factors' box. Equal corners share it."""
    on_centre, on_radius, doubt = (row + rules.partners(row) for row in rows)
    others = np.array([rules.partners(end) for end in box])
    corners, on_ends = np.array(box)[:, None] * others, np.zeros_like(others)
    for sign in -1, 1:
        on_output = (on_centre + sign * on_radius) / 2
        is_chosen = sign * corners == (sign * corners).max(axis=(0, 1))
        on_ends += on_output * (is_chosen * others).sum(axis=1) / is_chosen.sum(axis=(0, 1))
        gaps = (sign * corners).max(axis=(0, 1)) - sign * corners
        is_near = (gaps > 0) & (gaps < rounding * (abs(others) + abs(np.array(box))).max(axis=0))
        doubt = doubt + 2 * abs(on_output) * is_near.any(axis=(0, 1))
    on_lower, on_upper = on_ends
    return np.stack([on_upper + on_lower, on_upper - on_lower, doubt * abs(others).max(axis=0)])


def _through_weights(
    layer: Dense | Conv | Affine, box: Box, rows: Floats
) -> tuple[Floats, Floats, Floats]:
    """The `rows` at the layer's input, and the gradient and the doubt of its weight and its bias.

    The centre c goes to W c + b, and the radius r to |W| r.
    """
    centre, radius = (box[1] + box[0]) / 2, (box[1] - box[0]) / 2
    on_centre, on_radius, doubt = rows
    on_weight = _on_weight(layer, centre, on_centre)
    on_weight += np.sign(layer.weight) * _on_weight(layer, radius, on_radius)
    weight_doubt = _on_weight(layer, abs(centre) + radius, doubt)
    axes = 1 if layer.bias is None else layer.bias.ndim
    on_bias = _summed_to(axes, on_centre), _summed_to(axes, doubt)
    sizes = replace(layer, weight=abs(layer.weight))
    at_input = [
        rules.pulled_back(k, centre, row)[0]
        for k, row in zip((layer, sizes, sizes), rows, strict=True)
    ]
    return np.stack(at_input), np.stack([on_weight, weight_doubt]), np.stack(on_bias)


def _on_weight(layer: Dense | Conv | Affine, x: Floats, gradient: Floats) -> Floats:
    """The gradient at the layer's weight, from that at its output for the input `x`."""
    if isinstance(layer, Dense):
        return gradient.T @ x
    if isinstance(layer, Affine):
        return _summed_to(layer.weight.ndim, gradient * x)
    read = rules.windows(x, layer.window(x.shape[2:]))
    read = rules.by_group(read.reshape(*x.shape[:2], -1, read.shape[-1]), layer.groups)
    grouped = rules.by_group(gradient.reshape(*gradient.shape[:2], -1), layer.groups)
    return np.einsum("ngcpk,ngop->gock", read, grouped, optimize=True).reshape(layer.weight.shape)


def _summed_to(axes: int, terms: Floats) -> Floats:
    """The transpose of `rules.spread`, for an array with this many `axes`."""
    return terms.sum((0, *range(1 + axes, terms.ndim)))


def _at_kinks(layer: Layer, x: Floats, size: Floats, rounding: float) -> Floats | float:
    """How far moving `x` by `rounding` could change its gradient, if the output's is `size`."""
    if isinstance(layer, Activation) and layer.kinks:
        left, right = (
            rules.pulled_back(layer, x + move, size)[0] for move in (-rounding, rounding)
        )
        return abs(right - left) * ~np.isin(x, layer.kinks)
    if isinstance(layer, MaxPool):
        window = layer.window(x.shape[2:])
        read = rules.windows(x, window, -math.inf)
        gaps = read.max(axis=-1, keepdims=True) - read
        near = gaps < rounding
        contested = (near & (gaps > _EXACT_TIE * rounding)).any(axis=-1)
        return rules.summed_into(x, (size * contested)[..., None] * near, window)
    return 0.0
