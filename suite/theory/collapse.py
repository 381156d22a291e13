"""Predicting, before any training, that IBP at a fixed radius will lose a class.

The rule is empirical: docs/results.md gives the runs that set its threshold, and a test of it.
"""

import math

from ibpbench.backends.network.networks import TwoLayerNet
from ibpbench.backends.network.perturbation import Clip, Perturbation
from ibpbench.datasets.dataset import Dataset
from ibpbench.suite.theory.gates import helpful_share

THRESHOLD = 0.1  # of `helpful_share`, below which a run is expected to collapse
_EXAMPLES, _NEURONS = 256, 512  # enough for the share, which does not depend on the width


class CollapseRisk:
    """The risk for a random two-layer network with `nonzeros` on `data`, which has two classes."""

    def __init__(self, data: Dataset, *, nonzeros: int | None = None, clip: Clip = None) -> None:
        sample = data.take(slice(None, None, math.ceil(len(data) / _EXAMPLES)))
        self._x, self._y, self._clip = sample.x, sample.y, clip
        self._net = TwoLayerNet.random(_NEURONS, self._x.shape[1], nonzeros=nonzeros)

    def is_high(self, eps: float) -> bool:
        """Whether a collapse is likely at `eps`. If so, it is at every larger radius too."""
        return self._share(eps) < THRESHOLD

    def warning(self, eps: float) -> str:
        """The text of a warning, which gives the prediction, its evidence and the remedies."""
        return (
            f"training at a fixed radius of {eps:g} or more is likely to collapse, since only "
            f"{self._share(eps):.1%} of the helpful gates start open: "
            "give a ramp, or fewer nonzeros"
        )

    def _share(self, eps: float) -> float:
        return helpful_share(self._net, self._x, self._y, Perturbation(eps, self._clip))
