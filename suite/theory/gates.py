"""The two-layer network's gates, and how many of those that help an example survive its box.

The gate A_ir of example i and neuron r is open if the neuron fires at the point of the box
that is worst for the margin. It is helpful if y_i a_r = 1. Only open helpful gates pull a neuron
towards an example, and the other open gates push it away, so with too few the neurons stop firing.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.networks import TwoLayerNet
from ibpbench.backends.network.perturbation import Perturbation

_BLOCK_VALUES = 2**21  # in each temporary, whatever the width


def neuron_blocks(net: TwoLayerNet, x: NDArray[Any]) -> list[slice]:
    """Groups of neurons whose gates on the examples `x` (n, d) take little memory."""
    return blocks(net.width, max(1, _BLOCK_VALUES // max(x.shape)))


def gates(
    w: NDArray[Any], signs: NDArray[Any], box: tuple[NDArray[Any], NDArray[Any]]
) -> NDArray[np.bool_]:
    """(n, m): the gates of the neurons `w` (m, d), for the `signs` y_i a_r (n, m) and n boxes."""
    centre, radius = (box[1] + box[0]) / 2, (box[1] - box[0]) / 2
    return centre @ w.T > signs * (radius @ np.abs(w).T)


def helpful_share(
    net: TwoLayerNet, x: NDArray[Any], y: NDArray[Any], perturbation: Perturbation
) -> float:
    """Of the helpful gates that are open at the examples `x` (n, d), the share open on their boxes.

    It is 1 at ε = 0, and 0 if none is open. It depends on neither scale nor width.
    """
    box, at_eps, at_zero = perturbation.box(x), 0, 0
    for rows in neuron_blocks(net, x):
        w, signs = net.w[rows].astype(np.float64), np.outer(y, net.a[rows])
        firing = (signs > 0) & (x @ w.T > 0)
        at_zero += int(np.count_nonzero(firing))
        at_eps += int(np.count_nonzero(firing & gates(w, signs, box)))
    return at_eps / max(at_zero, 1)
