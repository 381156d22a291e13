"""Update rules, written once as arithmetic that works on any backend's arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from ibpbench.backends.network.layers import Array

ADAM_BETAS = 0.9, 0.999
ADAM_EPSILON = 1e-8

# (one trained array, its gradient, its moments) → the array and its moments after a step
_Rule: TypeAlias = Callable[..., tuple[Array, ...]]


class State(NamedTuple):
    """Everything that a training step changes. Each list in `moments` is shaped like `params`."""

    params: list[Array]
    moments: list[list[Array]]
    steps_taken: Array
    statistics: list[Array]  # of batch norms, which an optimiser leaves alone
    norms: list[Array]  # the two-layer network's |w_r|₁, cached within one call of a `Loop`


def arrays_in(nest: Any) -> list[Array]:
    """Every array in a `State`, or in a part of one."""
    if not isinstance(nest, list | tuple):
        return [nest]
    return [array for part in nest for array in arrays_in(part)]


def map_arrays(function: Callable[..., Array], *states: State) -> State:
    """Apply `function` to the matching arrays of `states`, and return a new `State` of results."""

    def mapped(*parts: Any) -> Any:
        if not isinstance(parts[0], list | tuple):
            return function(*parts)
        return [mapped(*group) for group in zip(*parts, strict=True)]

    return State(*mapped(*states))


@dataclass(frozen=True)
class Optimizer:
    """A rule that turns the gradient of a batch's mean loss into a step.

    - "sgd": v ← momentum · v + g, then w ← w - lr v.
    - "adam": Kingma and Ba's, with their constants.
    - "proximal": the gradient flow's step, which the two-layer kernels take themselves.

    With `grad_clip`, the whole gradient is first scaled down to at most that Euclidean norm.
    """

    name: Literal["sgd", "adam", "proximal"] = "sgd"
    momentum: float = 0.0
    grad_clip: float | None = None

    @property
    def moment_count(self) -> int:
        """How many arrays of state it keeps for each trained array."""
        return 2 if self.name == "adam" else int(self.momentum > 0)

    @property
    def is_local(self) -> bool:
        """Whether a weight's step follows from its own gradient alone, so kernels can fuse it."""
        return self.moment_count == 0 and self.grad_clip is None

    def update(self, state: State, grads: list[Array], lr: Any) -> State:
        """The state after one step with the gradients `grads`. It may overwrite `state`."""
        if self.grad_clip is not None:
            norm: Array = sum((g * g).sum() for g in grads) ** 0.5
            factor = self.grad_clip / norm.clip(min=self.grad_clip)
            grads = [g * factor for g in grads]
        count = state.steps_taken + 1
        if self.name == "adam":
            rule = _adam(lr, count)
        else:
            rule = _momentum(lr, self.momentum) if self.momentum else lambda w, g: (w - lr * g,)
        updated = map(rule, state.params, grads, *state.moments)
        params, *moments = map(list, zip(*updated, strict=True))
        return state._replace(params=params, moments=moments, steps_taken=count)


def _momentum(lr: Any, momentum: float) -> _Rule:
    def rule(w: Array, g: Array, velocity: Array) -> tuple[Array, ...]:
        velocity *= momentum
        velocity += g
        w -= lr * velocity
        return w, velocity

    return rule


def _adam(lr: Any, count: Array) -> _Rule:
    """Adam's rule for step number `count`, with the moments kept as sums without the 1 - β.

    Those factors and the bias corrections are gathered into two scalars, which saves passes over
    the arrays.
    """
    beta1, beta2 = ADAM_BETAS
    to_mean, to_rms = (1 - beta1) / (1 - beta1**count), ((1 - beta2) / (1 - beta2**count)) ** 0.5
    rate, floor = lr * to_mean / to_rms, ADAM_EPSILON / to_rms

    def rule(w: Array, g: Array, first: Array, second: Array) -> tuple[Array, ...]:
        first *= beta1
        first += g
        second *= beta2
        second += g * g
        size = second**0.5
        size += floor
        step = first / size
        step *= rate
        w -= step
        return w, first, second

    return rule
