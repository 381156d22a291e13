"""A network that was read without the Softmax, LogSoftmax or Sigmoid at the end of its file."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_softmax, softmax

from ibpbench.backends.network.activations import Sigmoid
from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.networks import Network
from ibpbench.suite.evaluation import SIGMOID_CLASSES

_SQUASHINGS = {"Softmax": softmax, "LogSoftmax": log_softmax, "Sigmoid": expit}


class Logits(Network):
    """The layers before a final `squashing`: "Softmax", "LogSoftmax" or "Sigmoid".

    Each of these keeps the order of the outputs, so the class is the file's. A single logit is
    positive where its sigmoid is above one half, which by default is the label 1 and not 0.
    """

    squashing: str

    def __init__(self, graph: Graph, squashing: str) -> None:
        is_probability = graph.shapes[-1] == (1,) and squashing == "Sigmoid"
        classes = SIGMOID_CLASSES if is_probability else None
        super().__init__(graph.input_shape, [graph], classes=classes)
        self.squashing = squashing

    @property
    def notice(self) -> str:
        """The warning that tells the user what was dropped."""
        return (
            f"the final {self.squashing} is dropped: the network gives the logits before it, "
            "which give the same class"
        )

    def squashed(self, logits: NDArray[np.float64]) -> NDArray[np.float64]:
        """The file's outputs for one example, from its `logits` (outputs,)."""
        return _SQUASHINGS[self.squashing](logits)


def with_final_sigmoid(net: Network) -> Network:
    """`net` with the Sigmoid that was dropped on reading, and still in its stated precision."""
    whole = Network(net.input_shape, [net.graph, Sigmoid()])
    whole.stated_precision = net.stated_precision
    return whole
