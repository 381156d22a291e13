"""The intervals inside a network, layer by layer. They show why a run collapsed."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.interface import Backend
from ibpbench.backends.layers import ReLU
from ibpbench.backends.networks import Net


def layer_figures(
    net: Net, box: tuple[NDArray[Any], NDArray[Any]], backend: Backend
) -> dict[str, float]:
    """Means over the boxes (n, d) and the units of the k-th ReLU layer, counted from 1.

    `layer{k}_width` is that of the interval which enters the ReLU. A unit is active if the interval
    is above 0, inactive if none of it is, and otherwise unstable. `output_width` is the outputs'.
    """
    relus = [index for index, layer in enumerate(net.as_network().layers) if type(layer) is ReLU]
    totals: Counter[str] = Counter()
    done = 0
    for outputs in backend.layered(net).layer_bounds(*box):
        rows = slice(done, done + len(outputs[0][0]))
        inputs = [(box[0][rows], box[1][rows]), *outputs]
        means = {
            f"layer{number}_{name}": value
            for number, index in enumerate(relus, start=1)
            for name, value in _relu_means(*inputs[index]).items()
        }
        means["output_width"] = _mean_width(*outputs[-1])
        totals.update({name: value * (rows.stop - done) for name, value in means.items()})
        done = rows.stop
    return {name: total / done for name, total in totals.items()}


def _relu_means(lower: NDArray[Any], upper: NDArray[Any]) -> dict[str, float]:
    return {
        "width": _mean_width(lower, upper),
        "active": float(np.mean(lower > 0)),
        "inactive": float(np.mean(upper <= 0)),
        "unstable": float(np.mean((lower <= 0) & (upper > 0))),
    }


def _mean_width(lower: NDArray[Any], upper: NDArray[Any]) -> float:
    return float(np.mean(upper - lower, dtype=np.float64))
