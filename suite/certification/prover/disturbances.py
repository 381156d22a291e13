"""How far running a network in its stored precision can move each value from the exact one.

A run is the real network with a *disturbance* added to each node's output. There is one bound on it
for each kind of operation, which holds for any order of sums, fused or not, and with scalings
folded into the sum before them or not. docs/proofs.md derives the bounds: change both together.
"""

import math
from typing import NamedTuple

import numpy as np

from ibpbench.backends.network.activations import Abs, Activation, ReLU, Square
from ibpbench.backends.network.graph import Node
from ibpbench.backends.network.layers import (
    Add,
    Affine,
    AvgPool,
    BatchNorm,
    Cancellation,
    Conv,
    Dense,
    MaxPool,
    Move,
    Normalize,
    Product,
    held,
)
from ibpbench.backends.network.networks import Network
from ibpbench.suite.certification.prover.curves import curve_of, sigmoid_bound
from ibpbench.suite.certification.prover.outward import Rule, bias_of, by_unit, magnitude, partners
from ibpbench.suite.certification.prover.rounding import Box, Floats, limits_of

SPARE_ROUNDINGS = 20
ACTIVATION_ERROR = 32  # a runtime's activation y is assumed to be within this times u (1 + |y|)
SOFTMAX_ERROR = 256  # a final softmax is assumed to tell logits y apart beyond this u (K + |y|)

_SCALINGS = Affine | Normalize | BatchNorm


class _Sums(NamedTuple):
    """An affine node y = A z + c, each of whose terms passes through at most `roundings`."""

    roundings: float
    constant: Floats | float  # at least |c|, and the size of any terms that cancel in it
    largest: float  # of its arrays and factors


class Disturbances:
    """Bounds on the disturbances of `net`, for boxes (n, units) that hold the values of any run."""

    def __init__(self, net: Network) -> None:
        self._graph, self._squashing = net.graph, net.squashing
        limits = limits_of(net.precision)
        self._u, self._tiny, self._most = map(float, (limits.eps / 2, limits.tiny, limits.max))
        # Each scaling or sum that is folded into a layer rounds its terms once more.
        self._spare = SPARE_ROUNDINGS + len(net.graph.of_kind(_SCALINGS | Add))
        self._sums: dict[int, _Sums | None] = {}
        with np.errstate(all="ignore"):
            net.graph.output(self._add_node, 0)

    def enclose(self, node: Node, rule: Rule, *boxes: Box) -> Box:
        """The node's interval `rule`, widened to hold its output in any run."""
        if (sums := self._sums[node.index]) is None:
            box = rule(*boxes)
            return box if _is_exact(node) else _widened(box, self._of_nonlinear(node, *boxes, box))
        sizes, share = list(map(magnitude, boxes)), self._share(sums)
        rest = share * sums.constant + self._beyond_range(sums, sizes)
        # Moving the inputs outwards by share |z| moves the outputs by share |A| |z|.
        inputs = (_widened(box, share * size) for box, size in zip(boxes, sizes, strict=True))
        return _widened(rule(*inputs), rest)

    def bound(self, node: Node, rule: Rule, *boxes: Box) -> Floats | None:
        """(n, units): the most that a run can disturb the node's output, or None if not at all."""
        if (sums := self._sums[node.index]) is None:
            return None if _is_exact(node) else self._of_nonlinear(node, *boxes, rule(*boxes))
        sizes = list(map(magnitude, boxes))
        lower, upper = rule(*((-size, size) for size in sizes))
        terms = (upper - lower) / 2 + sums.constant
        return self._share(sums) * terms + self._beyond_range(sums, sizes)

    def at_outputs(self, box: Box) -> Box:
        """How far to move outputs in `box` down, and how far up, before they are compared.

        One that still beats another then does so in the run, also after any final squashing.
        """
        size = magnitude(box)
        if self._squashing == "Sigmoid":
            if self._graph.outputs == 1:  # it is compared with 0, however far its box reaches
                box = np.zeros_like(size), np.zeros_like(size)
            return self._to_part_sigmoids(-box[0]), self._to_part_sigmoids(box[1])
        if self._squashing:
            size = SOFTMAX_ERROR * (size + self._graph.outputs)
        return (2 * (self._u * size + self._tiny),) * 2

    def _add_node(self, node: Node, *fused: int) -> int:
        """Note the node's facts, and return the length of the longest sum that it may join."""
        terms, layer = max(fused), node.layer
        arrays = [getattr(layer, name) for name in held(layer)]
        factors: list[float] = [max(array.max(), -array.min()) for array in arrays]
        constant: Floats | float = 0.0
        extra = 0.0
        match layer:
            case Dense(weight) | Conv(weight):
                terms, constant = weight[0].size, np.abs(by_unit(bias_of(layer), node.shape))
            case AvgPool(kernel):
                terms = math.prod(kernel)
            case Cancellation() | Product():
                self._sums[node.index] = None
                return 0
            case Affine(_, bias):
                constant = 0.0 if bias is None else np.abs(by_unit(bias, node.shape))
            case Normalize(mean, std):
                constant = np.abs(by_unit(mean, node.shape)) / by_unit(std, node.shape)
                factors.append(1 / np.float64(std.min()))
            case BatchNorm(weight, bias, mean, variance, epsilon):
                square = variance.astype(np.float64) + epsilon
                gain = np.abs(1 if weight is None else weight) / np.sqrt(square)
                shifts = gain * np.abs(mean) + np.abs(0 if bias is None else bias)
                constant = by_unit(shifts, node.shape)
                factors += [gain.max(), square.min() ** -0.5, square.max()]
                extra = 2 * self._tiny / self._u / square.min()  # either addend may be flushed to 0
            case Add():
                pass
            case Move() | MaxPool() | Activation():
                self._sums[node.index] = None
                return terms if isinstance(layer, Move) else 0
            case _:
                raise layer.has_no_rule("its rounding when it is run")
        largest = float(max(factors, default=1))
        self._sums[node.index] = _Sums(terms + self._spare + extra, constant, largest)
        return terms

    def _share(self, sums: _Sums) -> float:
        """γ, the most relative error of that many roundings."""
        total = sums.roundings * self._u
        return total / (1 - total) if total < 1 else math.inf

    def _beyond_range(self, sums: _Sums, sizes: list[Floats]) -> Floats:
        """(n, 1): what underflow can lose, or ∞ where an intermediate result may overflow."""
        given = np.maximum.reduce([size.max(axis=1, keepdims=True) for size in sizes])
        extent = (1 + sums.largest) * (1 + sums.largest + given)
        extent *= sums.roundings * (1 + self._share(sums))
        return np.where(extent < self._most, 4 * self._tiny * extent, np.inf)

    def _of_nonlinear(self, node: Node, *boxes: Box) -> Floats:
        layer, (z, y) = node.layer, map(magnitude, boxes)
        if isinstance(layer, Cancellation):
            sums, squares = _Sums(5 * layer.terms + 2 * self._spare, 0.0, 1.0), z * z
            return self._share(sums) * squares + self._beyond_range(sums, [squares])
        curve = curve_of(layer if isinstance(layer, Activation) else Square())  # as for a product
        size = 1 + y + (curve.run_size(z, y) if curve.run_size else 0)
        error = ACTIVATION_ERROR * self._u * size + curve.cut_off
        if isinstance(layer, Product):  # either factor may be flushed to 0
            error += self._tiny * (z + partners(z))
        # A reciprocal of less than this has an input that is too large to be flushed to 0.
        in_range = np.maximum(z, y + error) < self._most / 8
        return np.where(in_range, error, np.inf) if curve.may_overflow else error

    def _to_part_sigmoids(self, depth: Floats) -> Floats:
        """A gap between two logits that parts their sigmoids, if it comes within `depth` of 0."""
        tail = sigmoid_bound(-np.maximum(depth, 0) - 1, -1)
        gap = 4 * ACTIVATION_ERROR * self._u * (1 / tail + 3)
        return np.where(gap <= 1, gap, np.inf)


def _is_exact(node: Node) -> bool:
    """Whether each of the node's outputs is one of its inputs, up to its sign, or 0."""
    return isinstance(node.layer, ReLU | Abs | MaxPool | Move)


def _widened(box: Box, error: Floats) -> Box:
    return box[0] - error, box[1] + error
