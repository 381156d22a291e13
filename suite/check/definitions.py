"""Each training loss from its definition, over the NumPy reference's rules for layers.

The frameworks share one formula for each loss, so agreeing with each other shows nothing about it.
The losses here share no code with it. What a loss holds constant, such as an attack's point, is
computed once at the starting weights, so that central differences give the gradient that is meant.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.network.activations import ReLU
from ibpbench.backends.network.graph import Graph, Node
from ibpbench.backends.network.head import split_head
from ibpbench.backends.network.layers import BatchNorm, Conv, Dense, Layer
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.backends.numpy.linear import least_values
from ibpbench.backends.numpy.rules import (
    Box,
    Floats,
    apply,
    forward,
    intervals,
    propagate,
    pull_back,
)
from ibpbench.backends.objectives.loss import Loss
from ibpbench.backends.objectives.methods import IBP, PGD, SABR, TAPS, CrownIBP, MtlIBP
from ibpbench.suite.check.problems import Problem

_Function: TypeAlias = Callable[[Graph], float]
_Attacking: TypeAlias = PGD | SABR | MtlIBP | TAPS


def defined_loss(p: Problem, loss: Loss, progress: float, key: int) -> Callable[[Problem], float]:
    """`loss` on all of `p`, as a function of the same problem at nearby weights.

    The network must have several outputs, and end in a dense layer with a bias.
    """
    x = p.x.reshape(-1, *p.net.input_shape)
    box, start = Perturbation(p.eps, p.clip).box(x), _at_statistics_of(x, p.net.as_network().graph)
    objective = _Batch(start, box, p.y, key).objective(loss.objective, progress)

    def total(moved: Problem) -> float:
        graph = _at_statistics_of(x, moved.net.as_network().graph)
        weights = graph.arrays(lambda k: ["weight"] * isinstance(k, Dense | Conv))
        sizes = sum(np.sum(loss.l1 * abs(w) + loss.weight_decay / 2 * w**2) for w in weights)
        shi = loss.shi and loss.shi * (1 - progress) * _shi(graph, box)
        return objective(graph) + float(sizes) + shi

    return total


class _Batch:
    """The ε-boxes of examples with labels `y`, and the `graph` that attacks are made on."""

    def __init__(self, graph: Graph, box: Box, y: NDArray[np.int64], key: int) -> None:
        self._graph, self._box, self._key = graph, box, key
        identity = np.eye(graph.outputs)
        # (n, rivals, classes): the weights that take the logits to each margin
        self._rows = np.stack([np.delete(identity[k] - identity, k, axis=0) for k in y])

    def objective(self, method: object, progress: float) -> _Function:
        match method:
            case IBP():
                return lambda graph: _mean_loss(self._bounds(graph, self._box))
            case CrownIBP():
                return self._crown_ibp(1 - progress + progress * method.beta_end)
            case PGD():
                point = self._attacked(method)
                return lambda graph: _mean_loss(_margins(graph, self._rows, point))
            case SABR():
                lower, upper = self._box
                width = method.shrink * (upper - lower)
                corner = np.clip(self._attacked(method) - width / 2, lower, upper - width)
                return lambda graph: _mean_loss(self._bounds(graph, (corner, corner + width)))
            case MtlIBP():
                pgd = self.objective(PGD(steps=method.steps, step_size=method.step_size), progress)
                ibp, alpha = self.objective(IBP(), progress), method.alpha
                return lambda graph: (1 - alpha) * pgd(graph) + alpha * ibp(graph)
            case TAPS():
                ibp = self.objective(IBP(), progress)
                return ibp if progress < 1 else self._taps(method, ibp)
        raise AssertionError(f"{method} has no definition here")

    def _bounds(self, graph: Graph, box: Box) -> Floats:
        """IBP's margins: each is least at a corner of the box that enters the last layer."""
        body, head = split_head(graph)
        lower, upper = propagate(body, box)
        weights = self._rows @ head.weight
        corners = np.where(weights > 0, lower[:, None], upper[:, None])
        return (weights * corners).sum(axis=2) + self._rows @ head.bias

    def _crown_ibp(self, beta: float) -> _Function:
        count, rivals, classes = self._rows.shape
        lower, upper = np.repeat(self._box, rivals, axis=1)
        rows = self._rows.reshape(-1, classes)

        def loss(graph: Graph) -> float:
            linear = least_values(graph, (lower, upper), rows).reshape(count, rivals)
            return _mean_loss(beta * linear + (1 - beta) * self._bounds(graph, self._box))

        return loss

    def _attacked(self, method: _Attacking) -> Floats:
        return _pgd(self._graph, self._rows, self._box, method, self._key)

    def _taps(self, method: TAPS, ibp: _Function) -> _Function:
        dense = [node.index for node in self._graph.trunk() if isinstance(node.layer, Dense)]
        split, (count, rivals, classes) = dense[-method.dense_layers], self._rows.shape
        rows = self._rows.reshape(count * rivals, 1, classes)  # a search for each margin

        def hidden(graph: Graph) -> Floats:
            return np.repeat(propagate(graph.before(split), self._box), rivals, axis=1)

        lower, upper = faces = hidden(self._graph)
        z = _pgd(self._graph.onwards(split), rows, (lower, upper), method, self._key)
        reach = method.connector * np.where(upper > lower, upper - lower, 1)
        shares = np.where(upper > lower, np.maximum(0, 1 - abs(z - faces) / reach), 0.5)

        def attacked(graph: Graph) -> float:
            moved = z + (shares * (hidden(graph) - faces)).sum(axis=0)
            return _mean_loss(_margins(graph.onwards(split), rows, moved).reshape(count, rivals))

        # The product rule, with the first factor's share scaled.
        first, second = method.gradient_scale * ibp(self._graph), attacked(self._graph)
        return lambda graph: first * attacked(graph) + second * ibp(graph)


def _pgd(graph: Graph, rows: Floats, box: Box, method: _Attacking, key: int) -> Floats:
    """For each box, the visited point at which its margins have the greatest cross-entropy."""
    lower, upper = box
    points = [lower + _noise(key, lower.size).reshape(lower.shape) * (upper - lower)]
    for _ in range(method.steps):
        pulls = np.exp(-_margins(graph, rows, points[-1]))
        gradient = pull_back(graph, points[-1], -np.einsum("nk,nkc->nc", pulls, rows))
        step = method.step_size * (upper - lower) / 2 * np.sign(gradient)
        points.append(np.clip(points[-1] + step, lower, upper))
    worst = np.argmax([np.exp(-_margins(graph, rows, x)).sum(axis=1) for x in points], axis=0)
    return np.stack(points)[worst, np.arange(len(lower))]


def _noise(key: int, count: int) -> Floats:
    """The first values that an objective draws in the step with this `key`."""

    def hashed(x: NDArray[Any]) -> NDArray[Any]:
        for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1):
            x = (x ^ (x >> shift)) * np.uint32(factor)
        return x

    start = hashed(hashed(np.array([key], np.uint32)) ^ 1)
    return (hashed(start + np.arange(count, dtype=np.uint32)) >> 8) / 2**24


def _margins(graph: Graph, rows: Floats, x: Floats) -> Floats:
    return (rows * forward(graph, x)[:, None]).sum(axis=2)


def _mean_loss(margins: Floats) -> float:
    return float(np.log1p(np.exp(-margins).sum(axis=1)).mean())


def _at_statistics_of(x: Floats, graph: Graph) -> Graph:
    """`graph`, with each batch norm storing the mean and the variance that `x` gives it."""
    changes: dict[int, Layer] = {}

    def run(node: Node, x: Floats, *others: Floats) -> Floats:
        if isinstance(layer := node.layer, BatchNorm):
            axes = 0, *range(2, x.ndim)
            layer = changes[node.index] = replace(layer, mean=x.mean(axes), variance=x.var(axes))
        return apply(layer, x, *others)

    graph.output(run, x)
    return graph.with_layers(changes)


def _shi(graph: Graph, box: Box) -> float:
    """Tightness and balance at τ = 1/2, averaged over the ReLU layers."""
    boxes, terms = list(intervals(graph, box)), []
    low, high = boxes[graph.of_kind(Dense | Conv)[0].sources[0]]
    for lower, upper in (boxes[node.sources[0]] for node in graph.of_kind(ReLU)):
        ratios = [np.mean(high - low) / np.mean(upper - lower)]
        centre, active, inactive = (lower + upper) / 2, lower > 0, upper < 0
        if active.any() and inactive.any():
            for size in abs(centre), (centre - centre.mean()) ** 2:
                ratio = size[active].sum() / size[inactive].sum()
                ratios.append(min(ratio, 1 / ratio))
        terms.append(sum(max(0, 1 - 2 * ratio) for ratio in ratios))
    return float(np.mean(terms))
