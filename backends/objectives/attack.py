"""Projected gradient descent (PGD) inside a training step, on the device."""

from collections.abc import Callable, Iterator

from ibpbench.backends.compute.ops import Box, Elementwise, Ops
from ibpbench.backends.network.layers import Array


def attack(
    ops: Ops, margins_at: Elementwise, box: Box, start: Array, steps: int, step_size: float
) -> Array:
    """For each of n boxes, the point with the greatest cross-entropy that PGD finds.

    `margins_at` maps points (n, ...) to their margins (n, rivals). The other arguments are those of
    `worst_point`.
    """
    # This rises with the cross-entropy, but its gradient does not vanish on easy examples.
    effort = steps, step_size
    return worst_point(ops, lambda x: ops.logsumexp(-margins_at(x), 1), box, start, *effort)


def worst_point(
    ops: Ops, loss: Elementwise, box: Box, start: Array, steps: int, step_size: float
) -> Array:
    """Maximise `loss` in each of n boxes by PGD, and return the best iterate of each, (n, ...).

    `loss` maps points (n, ...) to one value each. PGD starts at lower + start (upper - lower). Each
    step moves by `step_size` times the box's half-width along the sign of the gradient, and is
    projected back onto the box. No gradient flows through the result.
    """
    lower, upper = map(ops.stop_gradient, box)
    stride = (upper - lower) * (step_size / 2)

    def move(x: Array, gradient: Array) -> Array:
        return (x + stride * ops.sign(gradient)).clip(lower, upper)

    iterates = _iterates(ops, loss, lower + start * (upper - lower), move, steps)
    worst, most = next(iterates)
    for x, found in iterates:
        is_worse = found > most
        worst = ops.where(is_worse.reshape(-1, *[1] * (x.ndim - 1)), x, worst)
        most = ops.where(is_worse, found, most)
    return ops.stop_gradient(worst)


def _iterates(
    ops: Ops, loss: Elementwise, x: Array, move: Callable[[Array, Array], Array], steps: int
) -> Iterator[tuple[Array, Array]]:
    """Yield the starting points and the points after each step, each time with their loss (n,)."""

    def total(points: list[Array]) -> tuple[Array, Array]:
        each = loss(points[0])
        return each.sum(), ops.stop_gradient(each)

    for _ in range(steps):
        (_, found), (gradient,) = ops.value_and_grad(total, [x])
        yield x, found
        x = move(x, gradient)
    yield x, loss(x)
