"""General networks from the definitions: a weight splits into its positive and negative parts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.inputs import Clip
from ibpbench.backends.layered import LayeredModel, Layers
from ibpbench.backends.layers import Dense
from ibpbench.backends.networks import Network
from ibpbench.backends.numpy.rules import Box, Floats, forward, propagate, pull_back
from ibpbench.backends.seam import Runtime


def load(runtime: Runtime, net: Network, clip: Clip) -> LayeredModel:
    """The `Model` of `net`."""
    return LayeredModel(Kernels(), runtime, net, clip)


class Kernels:
    """See `layered.LayerKernels`."""

    def outputs(self, layers: Layers, x: Floats) -> Floats:
        return forward(layers, x)

    def layer_bounds(self, layers: Layers, lower: Floats, upper: Floats) -> list[Box]:
        boxes = [(lower, upper)]
        for layer in layers:
            boxes.append(propagate([layer], boxes[-1]))
        return boxes[1:]

    def bounds(self, layers: Layers, lower: Floats, upper: Floats) -> Box:
        return propagate(layers, (lower, upper))

    def margins(
        self, layers: Layers, lower: Floats, upper: Floats, labels: NDArray[np.int64]
    ) -> Floats:
        lower, upper = self.bounds(layers[:-1], lower, upper)
        head: Any = layers[-1]
        classes = max(2, len(head.weight))
        margins = np.empty((len(labels), classes - 1))
        for label in np.unique(labels):
            identity = np.eye(classes, len(head.weight))
            differences = np.delete(identity[label] - identity, label, axis=0)
            bias = None if head.bias is None else differences @ head.bias
            folded, rows = Dense(differences @ head.weight, bias), labels == label
            margins[rows] = propagate([folded], (lower[rows], upper[rows]))[0]
        return margins

    def input_gradient(self, layers: Layers, x: Floats, weights: Floats) -> tuple[Floats, Floats]:
        return forward(layers, x), pull_back(layers, x, weights)
