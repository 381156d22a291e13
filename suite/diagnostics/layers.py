"""The intervals inside a network, layer by layer. They show why a run collapsed."""

from collections import Counter
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.backend import Backend
from ibpbench.backends.network.activations import Activation, ReLU
from ibpbench.backends.network.networks import Net


def layer_figures(
    net: Net, box: tuple[NDArray[Any], NDArray[Any]], backend: Backend
) -> dict[str, float]:
    """Figures for each ReLU layer k = 1, 2, …, averaged over its units and the boxes (n, d).

    `layer{k}_width` is the width of the interval that enters the ReLU, and `output_width` that of
    the outputs' intervals. The other figures are shares of the units: a unit is active if all of
    its interval is above 0, inactive if none of it is, and otherwise unstable.
    """
    totals: Counter[str] = Counter()
    for *entering, last in backend.loader.layered(net).activation_bounds(*box):
        means = {
            f"layer{number}_{name}": value
            for number, ends in enumerate(compress(entering, relu_places(net)), start=1)
            for name, value in _relu_means(*ends).items()
        }
        means["output_width"] = _mean_width(*last)
        totals.update({name: value * len(last[0]) for name, value in means.items()})
    return {name: total / len(box[0]) for name, total in totals.items()}


def relu_places(net: Net) -> list[bool]:
    """For each activation of `net`, whether it is a ReLU."""
    return [isinstance(node.layer, ReLU) for node in net.as_network().graph.of_kind(Activation)]


def _relu_means(lower: NDArray[Any], upper: NDArray[Any]) -> dict[str, float]:
    return {
        "width": _mean_width(lower, upper),
        "active": float(np.mean(lower > 0)),
        "inactive": float(np.mean(upper <= 0)),
        "unstable": float(np.mean((lower <= 0) & (upper > 0))),
    }


def _mean_width(lower: NDArray[Any], upper: NDArray[Any]) -> float:
    return float(np.mean(upper - lower, dtype=np.float64))
