"""The reference's kernels for general networks. It has no gradients for their weights."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.bounds.propagation import Bound
from ibpbench.backends.network.activations import Activation
from ibpbench.backends.network.ellipsoids import first_sums
from ibpbench.backends.network.graph import Graph, Node
from ibpbench.backends.network.head import as_logits, split_head
from ibpbench.backends.network.layers import Dense
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.backends.numpy.linear import least_values
from ibpbench.backends.numpy.rules import (
    Box,
    Floats,
    apply,
    forward,
    interval,
    intervals,
    propagate,
    pull_back,
)
from ibpbench.errors import InputError


@dataclass(frozen=True)
class Kernels:
    """See `layered.LayerKernels`."""

    bound: Bound = "ibp"
    is_ball: bool = False

    def on_balls(self, _: Perturbation) -> Self:
        if self.bound != "ibp":
            raise InputError("the numpy backend has only IBP in the norm 2: use torch or jax")
        return replace(self, is_ball=True)

    def box(self, perturbation: Perturbation, x: Floats) -> Box:
        return perturbation.box(x)

    def outputs(self, graph: Graph, x: Floats) -> Floats:
        return forward(graph, x)

    def activation_bounds(self, graph: Graph, lower: Floats, upper: Floats) -> list[Box]:
        boxes = list(intervals(graph, (lower, upper)))
        return [*(boxes[node.sources[0]] for node in graph.of_kind(Activation)), boxes[-1]]

    def bounds(self, graph: Graph, lower: Floats, upper: Floats) -> Box:
        if self.is_ball:
            return _over_balls(graph, (lower, upper))
        if self.bound == "ibp":
            return propagate(graph, (lower, upper))
        box, identity = (lower, upper), np.eye(graph.outputs)
        return _linear_bounds(graph, box, identity), -_linear_bounds(graph, box, -identity)

    def margins(
        self, graph: Graph, lower: Floats, upper: Floats, labels: NDArray[np.int64]
    ) -> Floats:
        body, head = split_head(graph)
        head = as_logits(head)
        identity = np.eye(len(head.weight))
        margins = np.empty((len(labels), len(identity) - 1))
        for label in np.unique(labels):
            differences = np.delete(identity[label] - identity, label, axis=0)
            bias = None if head.bias is None else differences @ head.bias
            folded = body.then(Dense(differences @ head.weight, bias), (len(differences),))
            rows = labels == label
            margins[rows] = self.bounds(folded, lower[rows], upper[rows])[0]
        return margins

    def input_gradient(self, graph: Graph, x: Floats, weights: Floats) -> tuple[Floats, Floats]:
        return forward(graph, x), pull_back(graph, x, weights)


def _over_balls(graph: Graph, box: Box) -> Box:
    """IBP from the balls inscribed in `box`, on which w·z moves by ‖w ∘ half-widths‖₂."""
    first = first_sums(graph.before(graph.last))

    def rule(node: Node, *boxes: Box) -> Box:
        if (layer := first.get(node.index)) is None:
            return interval(node.layer, *boxes)
        ((lower, upper),) = boxes
        squares = apply(replace(layer, weight=layer.weight**2, bias=None), (upper - lower) ** 2)
        centre = apply(layer, (lower + upper) / 2)
        return centre - np.sqrt(squares) / 2, centre + np.sqrt(squares) / 2

    return graph.output(rule, box)


def _linear_bounds(graph: Graph, box: Box, rows: Floats) -> Floats:
    """(n, k): a lower bound on the product of each of `rows` (k, outputs) with the outputs."""
    return np.stack([least_values(graph, box, np.tile(row, (len(box[0]), 1))) for row in rows], 1)
