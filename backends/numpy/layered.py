"""The reference's kernels for general networks. It has no gradients for their weights."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.bounds.propagation import Bound
from ibpbench.backends.head import as_logits, head_of
from ibpbench.backends.layers import Dense, Layers
from ibpbench.backends.numpy.linear import least_values
from ibpbench.backends.numpy.rules import Box, Floats, forward, propagate, pull_back


@dataclass(frozen=True)
class Kernels:
    """See `layered.LayerKernels`."""

    bound: Bound = "ibp"

    def outputs(self, layers: Layers, x: Floats) -> Floats:
        return forward(layers, x)

    def activation_bounds(self, layers: Layers, lower: Floats, upper: Floats) -> list[Box]:
        entering: list[Box] = []
        last = propagate(layers, (lower, upper), entering)
        return [*entering, last]

    def bounds(self, layers: Layers, lower: Floats, upper: Floats) -> Box:
        if self.bound == "ibp":
            return propagate(layers, (lower, upper))
        box, identity = (lower, upper), np.eye(len(head_of(layers).weight))
        return _linear_bounds(layers, box, identity), -_linear_bounds(layers, box, -identity)

    def margins(
        self, layers: Layers, lower: Floats, upper: Floats, labels: NDArray[np.int64]
    ) -> Floats:
        head = as_logits(head_of(layers))
        identity = np.eye(len(head.weight))
        margins = np.empty((len(labels), len(identity) - 1))
        for label in np.unique(labels):
            differences = np.delete(identity[label] - identity, label, axis=0)
            bias = None if head.bias is None else differences @ head.bias
            folded, rows = Dense(differences @ head.weight, bias), labels == label
            margins[rows] = self.bounds((*layers[:-1], folded), lower[rows], upper[rows])[0]
        return margins

    def input_gradient(self, layers: Layers, x: Floats, weights: Floats) -> tuple[Floats, Floats]:
        return forward(layers, x), pull_back(layers, x, weights)


def _linear_bounds(layers: Layers, box: Box, rows: Floats) -> Floats:
    """(n, k): a lower bound on the product of each of `rows` (k, outputs) with the outputs."""
    return np.stack([least_values(layers, box, np.tile(row, (len(box[0]), 1))) for row in rows], 1)
