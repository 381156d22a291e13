"""The update rules against PyTorch's own."""

import numpy as np
import pytest
import torch

from ibpbench.backends.compute.optimizers import Optimizer, State
from tests.backends.cases import assert_close


@pytest.mark.parametrize(
    "optimizer",
    [
        Optimizer(),
        Optimizer(momentum=0.9),
        Optimizer("adam"),
        Optimizer("adam", grad_clip=3.0),
        Optimizer("adam", weight_decay=0.3),
    ],
    ids=repr,
)
def test_twenty_steps(optimizer):
    rng = np.random.default_rng(0)
    params = [rng.normal(size=(3, 2)), rng.normal(size=4)]
    theirs = [torch.tensor(array) for array in params]
    if optimizer.name == "adam":
        rule = torch.optim.AdamW(theirs, lr=0.1, weight_decay=optimizer.weight_decay)
    else:
        rule = torch.optim.SGD(theirs, lr=0.1, momentum=optimizer.momentum)
    moments = optimizer.initial_moments(params, [])
    state = State(params, moments, np.zeros(()), [], [])

    for _ in range(20):
        grads = [rng.normal(size=array.shape) * [1e-8, 1.0][array.ndim - 1] * 2 for array in params]
        norm = np.sqrt(sum(np.vdot(grad, grad) for grad in grads))
        for tensor, grad in zip(theirs, grads, strict=True):
            tensor.grad = torch.tensor(grad * min(1, (optimizer.grad_clip or np.inf) / norm))
        rule.step()
        state = optimizer.update(state, grads, 0.1)

    for found, expected in zip(state.params, theirs, strict=True):
        assert_close(found, expected.numpy(), 1e-12)
