"""Penalties, which are added to any objective."""

from ibpbench.backends.compute.ops import Box, Ops
from ibpbench.backends.network.activations import ReLU
from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.layers import Array, Conv, Dense, Layer
from ibpbench.backends.objectives.batch import Batch

_TOLERANCE = 0.5  # Shi's τ: a ratio is penalised once it falls below this


def penalised_weights(graph: Graph) -> list[Array]:
    """The trained weights of dense and convolution layers. Biases and batch norms are left out."""

    def weight(layer: Layer) -> list[str]:
        return ["weight"] if isinstance(layer, Dense | Conv) and not layer.frozen else []

    return graph.arrays(weight)


def shi_penalty(batch: Batch) -> Array:
    """The warm-up regulariser of Shi et al. (2021), averaged over the ReLU layers.

    Its tightness term is positive where the mean width of a ReLU's input box is more than twice
    that of the first dense or convolution layer's. Its balance term is positive where the active
    units outweigh the inactive ones by more than a factor of two, or the other way round.
    """
    ops, graph, boxes = batch.ops, batch.graph, (batch.regularised or batch.propagation).boxes
    entering = [boxes[node.sources[0]] for node in graph.of_kind(ReLU)]
    if not entering:
        return 0.0
    first = _mean_width(boxes[graph.of_kind(Dense | Conv)[0].sources[0]])
    terms = [_shortfall(ops, first, _mean_width(box)) + _imbalance(ops, box) for box in entering]
    return sum(terms) / len(terms)


def _mean_width(box: Box) -> Array:
    return (box[1] - box[0]).mean()


def _imbalance(ops: Ops, box: Box) -> Array:
    """The balance term of one ReLU layer, or 0 unless it has both active and inactive units.

    With c the centres of `box`, it compares the two groups by Σ|c| and by Σ(c - mean c)².
    """
    centre = box[1] + box[0]  # twice the centre, which changes no ratio
    active, inactive = ops.cast(box[0] > 0, centre), ops.cast(box[1] < 0, centre)
    deviation = centre - centre.mean()
    squares = deviation * deviation
    sums = (active * centre).sum(), -(inactive * centre).sum()
    spreads = (active * squares).sum(), (inactive * squares).sum()
    total = sum(_shortfall(ops, a, b) + _shortfall(ops, b, a) for a, b in (sums, spreads))
    return ops.where((sums[0] > 0) & (sums[1] > 0), total, 0)


def _shortfall(ops: Ops, numerator: Array, denominator: Array) -> Array:
    """max(0, τ - numerator / denominator) / τ, and 0 where both are 0."""
    is_short = numerator < _TOLERANCE * denominator
    ratio = numerator / ops.where(is_short, denominator, 1)
    return ops.where(is_short, 1 - ratio / _TOLERANCE, 0)
