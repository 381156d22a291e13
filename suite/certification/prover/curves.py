"""What the prover knows of each function of one value. It takes no fact from the layer's class.

Its bounds use only IEEE's basic operations, since libm promises no accuracy.
docs/proofs.md counts the roundings: change both together.
"""

import math
from collections.abc import Callable
from decimal import Context
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from ibpbench.backends.network.activations import (
    Activation,
    Clamp,
    LeakyReLU,
    ReLU,
    Sigmoid,
    Softplus,
    Tanh,
)
from ibpbench.suite.certification.prover.rounding import FLOOR, Floats, product_bound

# (x, outwards) → a bound on a function of x: from below if outwards is -1, and from above if 1
Directed: TypeAlias = Callable[[Floats, int], Floats]

_SLACK = 2.0**-47  # 64 u
_TABLE_END = 256
_TABLE_STEP = 1 / 16
_SERIES = [1 / math.factorial(power) for power in range(9, 0, -1)]


class Curve(NamedTuple):
    """An increasing function f, with |f''| ≤ `curvature` between its `kinks`.

    `cut_off` bounds the error of a runtime that replaces f by a simpler function far from 0.
    """

    bound: Directed
    kinks: tuple[float, ...] = ()
    curvature: float = 0.0
    cut_off: float = 0.0


def curve_of(layer: Activation) -> Curve:
    """The prover's account of `layer`. Each curvature exceeds the true one by far more than u."""
    match layer:
        case ReLU():
            return Curve(lambda x, _: np.maximum(x, 0), (0.0,))
        case LeakyReLU(slope):
            leaked = partial(product_bound, slope)
            return Curve(lambda x, outwards: np.maximum(x, leaked(x, outwards)), (0.0,))
        case Clamp(low, high):
            ends = tuple(end for end in (low, high) if end is not None)
            return Curve(lambda x, _: x.clip(-np.inf if low is None else low, high), ends)
        case Sigmoid():
            return Curve(sigmoid_bound, curvature=0.0963)  # 1 / (6 √3)
        case Tanh():
            return Curve(tanh_bound, curvature=0.77)  # 4 / (3 √3)
        case Softplus():
            return Curve(softplus_bound, curvature=0.251, cut_off=2**-28)  # 1 / 4, and exp(-20)
    raise layer.has_no_rule("the prover")


def sigmoid_bound(x: Floats, outwards: int) -> Floats:
    """A bound on 1 / (1 + exp(-x)), which is exact at 0."""
    growth = _expm1(np.abs(x))
    bound = _widened((growth * (x > 0) + 1) / (growth + 2), x, outwards)
    return np.minimum(bound, 1) if outwards > 0 else bound * (x >= -_TABLE_END)


def tanh_bound(x: Floats, outwards: int) -> Floats:
    """A bound on tanh(x), which is exact at 0."""
    growth = _expm1(2 * np.abs(x))
    return _widened(np.copysign(growth / (growth + 2), x), x, outwards).clip(-1, 1)


def softplus_bound(x: Floats, outwards: int) -> Floats:
    """A bound on log(1 + exp(x)), which is max(x, 0) + 2 atanh(q) for q = 1 / (2 exp|x| + 1)."""
    q, series = 1 / (2 * _expm1(np.abs(x)) + 3), np.zeros_like(x)
    for power in range(35, 0, -2):
        series = series * (q * q) + 1 / power
    bound = (np.maximum(x, 0) + 2 * q * series) * (1 + outwards * _SLACK)
    return bound if outwards > 0 else bound * (x >= -_TABLE_END)


def _widened(value: Floats, x: Floats, outwards: int) -> Floats:
    return value + (outwards * _SLACK * np.abs(value) + outwards * FLOOR) * (x != 0)


def _expm1(t: Floats) -> Floats:
    """exp(t) - 1 for t ≥ 0, with t cut to the table's end. No term is negative, so none cancels."""
    t = np.minimum(t, _TABLE_END)
    steps = np.floor(t / _TABLE_STEP)
    rest = t - steps * _TABLE_STEP
    series = np.zeros_like(rest)
    for coefficient in _SERIES:
        series += coefficient
        series *= rest
    tabled = _table().take(steps.astype(np.intp), mode="clip")  # NaN has no index
    return tabled + (tabled + 1) * series


@cache
def _table() -> Floats:
    """exp(t) - 1 at each step. `decimal` specifies that its exp is correctly rounded."""
    context = Context(prec=30)
    points = np.arange(0, _TABLE_END + _TABLE_STEP, _TABLE_STEP).tolist()
    powers = (context.exp(context.create_decimal_from_float(t)) for t in points)
    return np.array([float(context.subtract(power, 1)) for power in powers])
