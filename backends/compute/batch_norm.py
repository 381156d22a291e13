"""Batch norm as an affine map, which is all that the forward pass and the bounds see of it.

With a mean μ and a variance σ², it is x → s x + (bias - s μ), where s = weight / √(σ² + epsilon).
That map is folded into a dense or convolution layer that feeds it alone. This changes no bound,
since |s W| = |s| |W|, and it spares a pass over the activations. Every node keeps its index.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ibpbench.backends.compute.forward import apply
from ibpbench.backends.compute.ops import Ops
from ibpbench.backends.network.graph import Graph, Node
from ibpbench.backends.network.layers import (
    Affine,
    Array,
    BatchNorm,
    Conv,
    Dense,
    Identity,
    Layer,
    tracked,
)


class CleanPass(NamedTuple):
    """The results of a training step's forward pass on its unperturbed batch."""

    graph: Graph  # with each batch norm folded at the statistics of this batch
    outputs: Array
    statistics: list[Array]  # the stored means and variances, moved towards those of this batch


def folded(graph: Graph) -> Graph:
    """`graph` with each batch norm folded at its stored statistics."""
    norms = {node.index: node.layer for node in graph.nodes if isinstance(node.layer, BatchNorm)}
    return _fold(graph, {i: _as_affine(k, k.mean, k.variance) for i, k in norms.items()})


def clean_pass(ops: Ops, graph: Graph, x: Array) -> CleanPass:
    """Run the batch `x` (channels last) forward, with batch norms in training mode.

    Each batch norm that is not frozen uses the mean and variance of the batch, and the gradient
    flows through those into the folded layers. A batch of one example uses the stored statistics
    instead, and leaves them as they are.
    """
    graph = _without_cancelled_biases(ops, graph) if len(x) > 1 else graph
    maps: dict[int, Affine] = {}
    statistics: list[Array] = []

    def rule(node: Node, *inputs: Array) -> Array:
        if isinstance(layer := node.layer, BatchNorm):
            mean, variance, moved = _statistics(ops, layer, *inputs)
            statistics.extend(moved)
            layer = maps[node.index] = _as_affine(layer, mean, variance)
        return apply(ops, layer, *inputs)

    outputs = graph.output(rule, x)
    return CleanPass(_fold(graph, maps), outputs, statistics)


def _feeder(graph: Graph, node: Node) -> Dense | Conv | None:
    """The dense or convolution layer whose output only `node` reads, if there is one."""
    source = node.sources[0]
    layer = graph.node(source).layer if source and graph.uses[source] == 1 else None
    return layer if isinstance(layer, Dense | Conv) else None


def _without_cancelled_biases(ops: Ops, graph: Graph) -> Graph:
    """`graph`, with the gradient stopped at each bias that only feeds a batch norm.

    Subtracting the batch mean cancels such a bias, so its true gradient is 0. The computed one
    would be rounding noise, which Adam scales up to full steps.
    """
    changes = {}
    for node in graph.nodes:
        if tracked(node.layer) and (layer := _feeder(graph, node)) and layer.bias is not None:
            changes[node.sources[0]] = replace(layer, bias=ops.stop_gradient(layer.bias))
    return graph.with_layers(changes)


def _statistics(ops: Ops, layer: BatchNorm, x: Array) -> tuple[Array, Array, list[Array]]:
    """The mean and the variance to normalise `x` by, and the statistics to store afterwards."""
    stored = [layer.mean, layer.variance]
    if layer.frozen or len(x) == 1:
        return layer.mean, layer.variance, [] if layer.frozen else stored
    count = math.prod(x.shape[:-1])
    values = x.reshape(count, -1)
    mean = values.mean(0)
    deviations = values - mean[None]
    variance = (deviations * deviations).mean(0)
    unbiased = mean, variance * (count / (count - 1))
    pairs = zip(stored, map(ops.stop_gradient, unbiased), strict=True)
    return mean, variance, [old + layer.momentum * (new - old) for old, new in pairs]


def _as_affine(layer: BatchNorm, mean: Array, variance: Array) -> Affine:
    scale = (1 if layer.weight is None else layer.weight) / (variance + layer.epsilon) ** 0.5
    return Affine(scale, (0 if layer.bias is None else layer.bias) - scale * mean)


def _fold(graph: Graph, maps: Mapping[int, Affine]) -> Graph:
    """`graph` with `maps` in the place of its batch norms, each merged into its `_feeder`."""
    changes: dict[int, Layer] = dict(maps)
    for index, affine in maps.items():
        if last := _feeder(graph, node := graph.node(index)):
            weight = last.weight * affine.weight.reshape(-1, *[1] * (last.weight.ndim - 1))
            bias = affine.bias if last.bias is None else affine.bias + affine.weight * last.bias
            changes |= {node.sources[0]: replace(last, weight=weight, bias=bias), index: Identity()}
    return graph.with_layers(changes) if changes else graph
