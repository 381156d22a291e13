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
    """Everything that a training step changes.

    Each list in `moments` is shaped like `params`. If the optimiser keeps an average, that is the
    last of them, and it goes on with the average of `statistics`.
    """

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
    - "adam": Kingma and Ba's, with their constants. With `weight_decay` it is Loshchilov and
      Hutter's AdamW, which first multiplies every trained array by 1 - lr · weight_decay.
    - "proximal": the gradient flow's step, which the two-layer kernels take themselves.

    With `grad_clip`, the whole gradient is first scaled down to at most that Euclidean norm.

    With `average`, it also keeps the mean of the weights after each step so far, in which those of
    k steps ago count `average`ᵏ. The starting weights have no part in it, however short the run.
    """

    name: Literal["sgd", "adam", "proximal"] = "sgd"
    momentum: float = 0.0
    grad_clip: float | None = None
    weight_decay: float = 0.0
    average: float = 0.0

    @property
    def moment_count(self) -> int:
        """How many arrays of state it keeps for each trained array."""
        return (2 if self.name == "adam" else int(self.momentum > 0)) + (self.average > 0)

    @property
    def is_local(self) -> bool:
        """Whether a weight's step follows from its own gradient alone, so kernels can fuse it."""
        return self.moment_count == 0 and self.grad_clip is None

    def initial_moments(self, params: list[Array], statistics: list[Array]) -> list[list[Array]]:
        """The `moments` before the first step."""
        average = [[1 * array for array in params + statistics]] if self.average else []
        zeros = [[0 * array for array in params] for _ in range(self.moment_count - len(average))]
        return zeros + average

    def update(self, state: State, grads: list[Array], lr: Any) -> State:
        """The state after one step with the gradients `grads`. It may overwrite `state`."""
        if self.grad_clip is not None:
            norm: Array = sum((g * g).sum() for g in grads) ** 0.5
            factor = self.grad_clip / norm.clip(min=self.grad_clip)
            grads = [g * factor for g in grads]
        count = state.steps_taken + 1
        if self.name == "adam":
            rule = _adam(lr, count, self.weight_decay)
        else:
            rule = _momentum(lr, self.momentum) if self.momentum else lambda w, g: (w - lr * g,)
        own = state.moments[:-1] if self.average else state.moments
        params, *moments = map(list, zip(*map(rule, state.params, grads, *own), strict=True))
        if self.average:
            share = (1 - self.average) / (1 - self.average**count)
            pairs = zip(state.moments[-1], params + state.statistics, strict=True)
            moments.append([mean + share * (latest - mean) for mean, latest in pairs])
        return state._replace(params=params, moments=moments, steps_taken=count)


def _momentum(lr: Any, momentum: float) -> _Rule:
    def rule(w: Array, g: Array, velocity: Array) -> tuple[Array, ...]:
        velocity *= momentum
        velocity += g
        w -= lr * velocity
        return w, velocity

    return rule


def _adam(lr: Any, count: Array, weight_decay: float) -> _Rule:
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
        if weight_decay:
            w *= 1 - lr * weight_decay
        w -= step
        return w, first, second

    return rule
