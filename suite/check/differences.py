"""Gradients by central differences, for a reference that has none of its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.suite.check.problems import Problem

_STEP = 1e-6


def differences(p: Problem, function: Callable[[Problem], Any]) -> NDArray[Any]:
    """(parameters, ...): the central difference of `function` along each trained number."""
    start = np.concatenate([array.ravel() for array in p.net.parameters], dtype=np.float64)
    shapes = [array.shape for array in p.net.parameters]
    cuts = np.cumsum([np.prod(shape) for shape in shapes])[:-1]

    def at(flat: NDArray[Any]) -> Any:
        net = p.net.with_parameters(list(map(np.reshape, np.split(flat, cuts), shapes)))
        return function(replace(p, net=net))

    changes = np.array([at(start + move) - at(start - move) for move in _STEP * np.eye(len(start))])
    return changes / (2 * _STEP)
