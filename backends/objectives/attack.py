"""Projected gradient descent (PGD) inside a training step, on the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from ibpbench.backends.bounds.ball import lengths
from ibpbench.backends.compute.ops import Box, Elementwise, Ops
from ibpbench.backends.network.layers import Array
from ibpbench.backends.network.perturbation import UNCLIPPED, Perturbation


def attack(
    ops: Ops,
    margins_at: Elementwise,
    box: Box,
    start: Array,
    steps: int,
    step_size: float,
    kind: Perturbation = UNCLIPPED,
) -> Array:
    """For each of n boxes, the point with the greatest cross-entropy that one run of PGD finds.

    `margins_at` maps points (n, ...) to their margins (n, rivals). See `worst_point` for the rest.
    """
    return worst_point(ops, attack_loss(ops, margins_at), box, [start], [step_size] * steps, kind)


def attack_loss(ops: Ops, margins_at: Elementwise) -> Elementwise:
    """A loss that rises with the cross-entropy, but keeps its gradient on easy examples."""
    return lambda x: ops.logsumexp(-margins_at(x), 1)


def step_sizes(steps: int, step_size: float, decay: float) -> list[float]:
    """`step_size` for the first 70% of the steps, rounded up, and `decay` times it for the rest."""
    return [step_size * (1 if 10 * step < 7 * steps else decay) for step in range(steps)]


def worst_point(
    ops: Ops,
    loss: Elementwise,
    box: Box,
    starts: Iterable[Array],
    sizes: Sequence[float],
    kind: Perturbation = UNCLIPPED,
) -> Array:
    """Maximise `loss` in each of n boxes by PGD, and return the best iterate of each, (n, ...).

    `loss` maps points (n, ...) to one value each. PGD runs from lower + start (upper - lower) for
    each of the `starts`. Each step moves by one of the `sizes` times the box's half-width along the
    sign of the gradient, and is projected back onto the box. No gradient flows through the result.

    If the `kind` of set is a ball, it is the one inscribed in the box. A step then follows the
    gradient itself, and every point is projected onto the ball and then clipped.
    """
    lower, upper = map(ops.stop_gradient, box)
    width = upper - lower

    def inside(x: Array) -> Array:
        if not kind.is_ball:
            return x
        centre, radius = (lower + upper) / 2, width / 2
        distance = lengths(ops, x - centre)
        share = ops.where(distance > radius, radius / distance, 1)
        return kind.clipped(centre + share * (x - centre))

    def move(x: Array, gradient: Array, step_size: float) -> Array:
        if kind.is_ball:
            length = lengths(ops, gradient)
            return inside(x + width * (step_size / 2) * gradient / ops.where(length > 0, length, 1))
        return (x + width * (step_size / 2) * ops.sign(gradient)).clip(lower, upper)

    iterates = (
        each
        for start in starts
        for each in _run(ops, loss, inside(lower + start * width), move, sizes)
    )
    worst, most = next(iterates)
    for x, found in iterates:
        is_worse = found > most
        worst = ops.where(is_worse.reshape(-1, *[1] * (x.ndim - 1)), x, worst)
        most = ops.where(is_worse, found, most)
    return ops.stop_gradient(worst)


def _run(
    ops: Ops, loss: Elementwise, x: Array, move: Callable[..., Array], sizes: Sequence[float]
) -> Iterator[tuple[Array, Array]]:
    """Yield the starting points and the points after each step, each time with their loss (n,)."""

    def total(points: list[Array]) -> tuple[Array, Array]:
        each = loss(points[0])
        return each.sum(), ops.stop_gradient(each)

    for size in sizes:
        (_, found), (gradient,) = ops.value_and_grad(total, [x])
        yield x, found
        x = move(x, gradient, size)
    yield x, ops.stop_gradient(loss(x))
