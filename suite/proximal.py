"""The proximal gradient scheme that integrates the two-layer network's gradient flow.

A step of size h is W ← soft_threshold(W + h b, h μ), with b and μ as in `backends.two_layer`.
"""

import math
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.backend import Backend
from ibpbench.backends.compute.optimizers import Optimizer
from ibpbench.backends.execution.steps import Steps
from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.inputs import Inputs
from ibpbench.backends.network.networks import Net
from ibpbench.backends.trainer import Trainer
from ibpbench.datasets.dataset import Dataset
from ibpbench.errors import InputError
from ibpbench.suite.evaluation import inputs_of, labels_for

_EXTREME = 1e100
_ROWS_AT_A_TIME = 4096


def pulls(margins: NDArray[Any]) -> NDArray[np.float64]:
    """p = sigmoid(-u) for the `margins` u: the weight of each example's gradient in the flow."""
    return np.exp(-np.logaddexp(0, margins.astype(np.float64)))


def stable_step(x: Inputs, eps: float) -> float:
    """A step at which the scheme is stable on the examples `x` (n, d), whatever the weights.

    Between kinks the loss has curvature at most λ_max(H) / 4, and an explicit step is stable up to
    2 / curvature. Each neuron's gradients are rows of ±X, shifted by ε sign(w) or zeroed, so
    λ_max(H) ≤ (‖X‖₂ + ε √(nd))².
    """
    if (size := max(eps, np.abs(x.extremes()).max())) >= _EXTREME:
        raise InputError(f"the flow overflows at values near {size:g}: rescale the data and eps")
    # ‖X‖₂ is that of the transpose. Bytes become floats one block of the longer side at a time.
    tall = Inputs(max(x.stored, x.stored.T, key=len), x.divisor)
    parts = (tall.block(rows).floats() for rows in blocks(len(tall.stored), _ROWS_AT_A_TIME))
    products = reduce(np.add, (part.T @ part for part in parts))
    bound = (math.sqrt(np.linalg.eigvalsh(products)[-1]) + eps * math.sqrt(x.stored.size)) ** 2
    return 8 / bound if bound else math.inf


def flow_trainer(net: Net, data: Dataset, backend: Backend, *, plain: bool = False) -> Trainer:
    """A copy of `net` on the device, ready for `flow_steps`."""
    return Trainer(
        backend, net, inputs_of(data), labels_for(net, data), Optimizer("proximal"), plain=plain
    )


def flow_steps(
    count: int, step: float, eps: float, examples: int, rows: NDArray[np.int64] | None = None
) -> Steps:
    """`count` steps of size `step` in flow time, on all `examples` or on those indexed by `rows`.

    The flow descends the summed loss and a trainer the mean, so the learning rate is `step` times
    the number of examples in the batch.
    """
    if rows is None:
        return Steps.constant(count, eps=eps, lr=step * examples)
    return Steps.constant(count, eps=eps, lr=step * len(rows), order=np.tile(rows, count))
