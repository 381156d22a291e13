"""Each training loss from its definition, over the NumPy reference's rules for layers.

The frameworks share one formula for each loss, so agreeing with each other shows nothing about it.
The losses here share no code with it. What a loss holds constant, such as an attack's point, is
computed once at the starting weights, so that central differences give the gradient that is meant.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from string import digits
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.network.activations import ReLU
from ibpbench.backends.network.graph import Graph, Node
from ibpbench.backends.network.head import split_head
from ibpbench.backends.network.layers import Conv, Dense
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.backends.network.stacks import KINDS
from ibpbench.backends.numpy.gradients import at_statistics_of
from ibpbench.backends.numpy.linear import least_values
from ibpbench.backends.numpy.rules import Box, Floats, forward, interval, pull_back
from ibpbench.backends.objectives.loss import Loss
from ibpbench.backends.objectives.methods import (
    IBP,
    PGD,
    SABR,
    STAPS,
    TAPS,
    Attacking,
    CrownIBP,
    Expressive,
)
from ibpbench.suite.check.problems import Problem

_Function: TypeAlias = Callable[[Graph], float]


def defined_loss(p: Problem, loss: Loss, progress: float, key: int) -> Callable[[Problem], float]:
    """`loss` on all of `p`, as a function of the same problem at nearby weights.

    The network must have several outputs, and end in a dense layer with a bias.
    """
    batch = _Batch(p, loss.class_weights, key)
    objective = batch.objective(loss.objective, progress)

    def total(moved: Problem) -> float:
        graph = at_statistics_of(batch.x, moved.net.as_network().graph)
        weights = graph.arrays(lambda k: ["weight"] * isinstance(k, Dense | Conv))
        sizes = sum(np.sum(loss.l1 * abs(w) + loss.weight_decay / 2 * w**2) for w in weights)
        shi = loss.shi and loss.shi * (1 - progress) * _shi(graph, batch.regularised(graph))
        return objective(graph) + float(sizes) + shi

    return total


class _Batch:
    """The examples of a problem and their ε-boxes. Attacks are made at its weights."""

    def __init__(self, p: Problem, class_weights: Sequence[float] | None, key: int) -> None:
        self.x = p.x.reshape(-1, *p.net.input_shape)
        self._graph, self._p = at_statistics_of(self.x, p.net.as_network().graph), p
        self._box = Perturbation(p.eps, p.clip).box(self.x)
        self.regularised = partial(_boxes, self._box, 1.0)
        self._weights = np.array(class_weights)[p.y] if class_weights else 1.0
        self._key, self._draws = key, 0
        identity = np.eye(self._graph.outputs)
        # (n, rivals, classes): the weights that take the logits to each margin
        self._rows = np.stack([np.delete(identity[k] - identity, k, axis=0) for k in p.y])

    def objective(self, method: object, progress: float) -> _Function:
        boxes = partial(_boxes, self._box, 1.0)
        match method:
            case IBP():
                return self._ibp(boxes)
            case CrownIBP():
                bound = self._fused if method.loss_fusion else self._crown_ibp
                return partial(bound, 1 - progress + progress * method.beta_end)
            case PGD():
                point = self._pgd(self._graph, self._rows, self._box, method)
                return lambda graph: self._loss(_margins(graph, self._rows, point))
            case SABR():
                boxes = partial(_boxes, self._small_box(method, method.shrink), method.relu_shrink)
                self.regularised = boxes if method.shi_on_small_box else self.regularised
                return self._ibp(boxes)
            case Expressive():
                wide = Perturbation(method.attack_scale * self._p.eps, self._p.clip).box(self.x)
                return partial(
                    self._expressive, method, self._pgd(self._graph, self._rows, wide, method)
                )
            case TAPS():
                box = self._box
                if isinstance(method, STAPS):
                    placing = replace(method, step_size=method.input_step_size, decay=1)
                    box = self._small_box(placing, method.shrink)
                boxes = self.regularised = partial(_boxes, box, method.relu_shrink)
                return self._ibp(boxes) if progress < 1 else self._taps(method, boxes)
        raise AssertionError(f"{method} has no definition here")

    def _loss(self, margins: Floats) -> float:
        return float(np.mean(self._weights * np.log1p(np.exp(-margins).sum(axis=1))))

    def _ibp(self, boxes: Callable[[Graph], list[Box]]) -> _Function:
        return lambda graph: self._loss(_least(graph, self._rows, boxes(graph)))

    def _crown_ibp(self, beta: float, graph: Graph) -> float:
        count, rivals, classes = self._rows.shape
        lower, upper = np.repeat(self._box, rivals, axis=1)
        linear = least_values(graph, (lower, upper), self._rows.reshape(-1, classes))
        interval = _least(graph, self._rows, _boxes(self._box, 1.0, graph))
        return self._loss(beta * linear.reshape(count, rivals) + (1 - beta) * interval)

    def _fused(self, beta: float, graph: Graph) -> float:
        boxes = _boxes(self._box, 1.0, graph)
        low, high = _least(graph, self._rows, boxes), -_least(graph, -self._rows, boxes)
        fall = (np.exp(-low) - np.exp(-high)) / (high - low)  # each chord's slope, negated
        least = least_values(graph, self._box, np.einsum("nk,nkc->nc", fall, self._rows))
        linear = (np.exp(-low) + fall * low).sum(axis=1) - least
        total = beta * linear + (1 - beta) * np.exp(-low).sum(axis=1)
        return float(np.mean(self._weights * np.log1p(total)))

    def _expressive(self, method: Expressive, point: Floats, graph: Graph) -> float:
        attacked, alpha = _margins(graph, self._rows, point), method.alpha
        bounded = _least(graph, self._rows, _boxes(self._box, 1.0, graph))
        pgd, ibp = self._loss(attacked), self._loss(bounded)
        return {
            "mtl-ibp": pgd + alpha * (ibp - pgd),
            "exp-ibp": pgd * (ibp / pgd) ** alpha,
            "cc-ibp": self._loss(attacked + alpha * (bounded - attacked)),
        }[method.name]

    def _small_box(self, method: Attacking, shrink: float) -> Box:
        lower, upper = self._box
        point, width = (
            self._pgd(self._graph, self._rows, self._box, method),
            shrink * (upper - lower),
        )
        corner = np.clip(point - width / 2, lower, upper - width)
        return corner, corner + width

    def _taps(self, method: TAPS, boxes: Callable[[Graph], list[Box]]) -> _Function:
        dense = [node.index for node in self._graph.trunk() if isinstance(node.layer, Dense)]
        if method.split:
            kind = method.split.rstrip(digits)
            split = 1 + self._graph.of_kind(KINDS[kind])[int(method.split[len(kind) :]) - 1].index
        else:
            split = dense[-method.dense_layers]
        ibp, (count, rivals, classes) = self._ibp(boxes), self._rows.shape
        rows = self._rows.reshape(count * rivals, 1, classes)  # a search for each margin

        def hidden(graph: Graph) -> Floats:
            return np.repeat(boxes(graph)[split - 1], rivals, axis=1)

        lower, upper = faces = hidden(self._graph)
        z = self._pgd(self._graph.onwards(split), rows, (lower, upper), method, hidden=True)
        reach = method.connector * np.where(upper > lower, upper - lower, 1)
        shares = np.where(upper > lower, np.maximum(0, 1 - abs(z - faces) / reach), 0.5)

        def attacked(graph: Graph) -> float:
            moved = z + (shares * (hidden(graph) - faces)).sum(axis=0)
            return self._loss(_margins(graph.onwards(split), rows, moved).reshape(count, rivals))

        # The product rule, with the first factor's share scaled.
        first, second = method.gradient_scale * ibp(self._graph), attacked(self._graph)
        return lambda graph: first * attacked(graph) + second * ibp(graph)

    def _pgd(
        self, graph: Graph, rows: Floats, box: Box, method: Attacking, *, hidden: bool = False
    ) -> Floats:
        """For each box, the visited point at which its margins have the greatest cross-entropy."""
        (lower, upper), points = box, []
        last = -1 if hidden else 1  # a hidden box's noise is drawn with the channels last
        shape = np.moveaxis(lower, 1, last).shape
        for _ in range(method.restarts):
            self._draws += 1
            start = _noise(self._key, self._draws, lower.size).reshape(shape)
            points.append(lower + np.moveaxis(start, last, 1) * (upper - lower))
            for left in range(method.steps, 0, -1):
                pulls = np.exp(-_margins(graph, rows, points[-1]))
                gradient = pull_back(graph, points[-1], -np.einsum("nk,nkc->nc", pulls, rows))
                size = method.step_size * (method.decay if left <= 3 * method.steps // 10 else 1)
                step = size * (upper - lower) / 2 * np.sign(gradient)
                points.append(np.clip(points[-1] + step, lower, upper))
        worst = np.argmax([np.exp(-_margins(graph, rows, x)).sum(axis=1) for x in points], axis=0)
        return np.stack(points)[worst, np.arange(len(lower))]


def _boxes(box: Box, relu_shrink: float, graph: Graph) -> list[Box]:
    """IBP's box for each value, with the upper bounds of the unstable ReLUs shrunk."""

    def rule(node: Node, *boxes: Box) -> Box:
        if not isinstance(node.layer, ReLU):
            return interval(node.layer, *boxes)
        ((lower, upper),) = boxes
        unstable = (lower < 0) & (upper > 0)
        return interval(node.layer, (lower, np.where(unstable, relu_shrink * upper, upper)))

    return list(graph.walk(rule, box))


def _least(graph: Graph, rows: Floats, boxes: list[Box]) -> Floats:
    """IBP's margins: each is least at a corner of the box that enters the last layer."""
    (lower, upper), head = boxes[-2], split_head(graph)[1]
    weights = rows @ head.weight
    corners = np.where(weights > 0, lower[:, None], upper[:, None])
    return (weights * corners).sum(axis=2) + rows @ head.bias


def _noise(key: int, draw: int, count: int) -> Floats:
    """The values of an objective's first, second or later `draw` in the step with this `key`."""

    def hashed(x: NDArray[Any]) -> NDArray[Any]:
        for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1):
            x = (x ^ (x >> shift)) * np.uint32(factor)
        return x

    start = hashed(hashed(np.array([key], np.uint32)) ^ draw)
    return (hashed(start + np.arange(count, dtype=np.uint32)) >> 8) / 2**24


def _margins(graph: Graph, rows: Floats, x: Floats) -> Floats:
    return (rows * forward(graph, x)[:, None]).sum(axis=2)


def _shi(graph: Graph, boxes: list[Box]) -> float:
    """Tightness and balance at τ = 1/2, averaged over the ReLU layers."""
    terms = []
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
