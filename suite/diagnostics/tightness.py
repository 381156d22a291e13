"""Propagation tightness (Mao, Müller, Fischer and Vechev, 2024): how much IBP overstates a box.

Fix every gate at its value for the clean input, which makes the network linear. A margin with the
row c then varies over a box of radii r by exactly |c W_L D ⋯ D W₁| r, while IBP allows for
|c W_L| D ⋯ D |W₁| r. The tightness is the first over the second, and lies in [0, 1].
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.graph import Graph, Node
from ibpbench.backends.network.head import as_logits, split_head
from ibpbench.backends.network.layers import Conv, Dense
from ibpbench.backends.network.networks import Net
from ibpbench.backends.numpy.rules import pull_back, pulled_back, values

_BLOCK_VALUES = 2**22  # in the widest layer, for one block of examples


def tightness(net: Net, x: NDArray[Any], classes: NDArray[np.int64], radii: NDArray[Any]) -> float:
    """The mean over the examples `x` (n, d) and their rival classes, for boxes of `radii` (n, d).

    `classes` (n,) are indices of logits. Margins that IBP finds constant are left out, and if all
    are, as in a dead network, the result is NaN.
    """
    network = net.as_network()
    body, head = split_head(network.graph)
    dtype = np.result_type(np.float32, *network.parameters)  # so that no weights are converted
    x, logits = x.astype(dtype), as_logits(head).weight.astype(dtype)
    rivals, widest = len(logits) - 1, max(map(math.prod, network.graph.shapes))
    ratios = []
    for block in blocks(len(x), max(1, _BLOCK_VALUES // (rivals * widest))):
        own = classes[block, None]
        rows = logits[own] - logits[(own + np.arange(1, len(logits))) % len(logits)]
        rows = rows.reshape(-1, logits.shape[1])
        points = np.repeat(x[block], rivals, axis=0).reshape(-1, *network.input_shape)
        exact, by_ibp = (
            (slopes.reshape(len(rows), -1) * np.repeat(radii[block], rivals, axis=0)).sum(axis=1)
            for slopes in (np.abs(pull_back(body, points, rows)), _ibp_slopes(body, points, rows))
        )
        ratios.append(exact[by_ibp > 0] / by_ibp[by_ibp > 0])
    found = np.concatenate(ratios)
    return float(found.mean()) if len(found) else np.nan


def _ibp_slopes(graph: Graph, x: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
    """|rows| |J_k| ⋯ |J_1|, for the Jacobians J of the layers at `x`: nothing in it can cancel."""
    at = list(values(graph, x))

    def through(node: Node, slopes: NDArray[Any]) -> list[NDArray[Any]]:
        # In any other layer, each input reaches each output by one path at most.
        if isinstance(layer := node.layer, Dense | Conv):
            layer = replace(layer, weight=np.abs(layer.weight))
        return [np.abs(part) for part in pulled_back(layer, at[node.sources[0]], slopes)]

    return graph.back(through, np.abs(rows))
