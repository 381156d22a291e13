"""How far the two-layer network's neurons have gone from where they started."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.network.networks import TwoLayerNet
from ibpbench.suite.theory.gates import gates, neuron_blocks


def movement_figures(
    initial: TwoLayerNet,
    w: NDArray[Any],
    *,
    box: tuple[NDArray[np.float64], NDArray[np.float64]],
    y: NDArray[Any],
) -> dict[str, float]:
    """The distances |w_r - w_r(0)|₂ for `w` (m, d), and the shares of gates and signs that differ.

    A gate is A_ir = [z_ir > 0], for the worst pre-activation z_ir over example i's `box`. A weight
    that has stuck at 0 has changed its sign.
    """
    distances, gate_flips, sign_flips = np.empty(len(w)), 0, 0
    for rows in neuron_blocks(initial, box[0]):
        before, after = initial.w[rows].astype(np.float64), w[rows].astype(np.float64)
        signs = np.outer(y, initial.a[rows])
        distances[rows] = np.linalg.norm(after - before, axis=1)
        gate_flips += int(np.count_nonzero(gates(before, signs, box) != gates(after, signs, box)))
        sign_flips += int(np.count_nonzero(np.sign(before) != np.sign(after)))
    return {
        "movement_max": float(distances.max()),
        "movement_mean": float(distances.mean()),
        "activation_flips": gate_flips / (len(y) * len(w)),
        "sign_flips": sign_flips / w.size,
    }
