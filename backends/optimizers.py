"""Update rules, written once as arithmetic that works on any backend's arrays."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ibpbench.backends.layers import Array

ADAM_BETAS = 0.9, 0.999
ADAM_EPSILON = 1e-8


class State(NamedTuple):
    """All that a step changes. Each of `moments` is laid out as `params`."""

    params: list[Array]
    moments: list[list[Array]]
    steps_taken: Array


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
        """Whether a weight's step follows from its own gradient alone, so that kernels can fuse it."""
        return self.moment_count == 0 and self.grad_clip is None

    def update(self, state: State, grads: list[Array], lr: Any) -> State:
        """The state after one step along `grads`."""
        if self.grad_clip is not None:
            norm: Array = sum((g * g).sum() for g in grads) ** 0.5
            factor = self.grad_clip / norm.clip(min=self.grad_clip)
            grads = [g * factor for g in grads]
        count = state.steps_taken + 1
        if self.name == "adam":
            moments, directions = _adam(state.moments, grads, count)
        elif self.momentum > 0:
            (velocity,) = state.moments
            directions = [self.momentum * v + g for v, g in zip(velocity, grads, strict=True)]
            moments = [directions]
        else:
            moments, directions = [], grads
        params = [w - lr * d for w, d in zip(state.params, directions, strict=True)]
        return State(params, moments, count)


def _adam(
    moments: list[list[Array]], grads: list[Array], count: Array
) -> tuple[list[list[Array]], list[Array]]:
    beta1, beta2 = ADAM_BETAS
    first = [beta1 * m + (1 - beta1) * g for m, g in zip(moments[0], grads, strict=True)]
    second = [beta2 * v + (1 - beta2) * g * g for v, g in zip(moments[1], grads, strict=True)]
    bias1, bias2 = 1 - beta1**count, (1 - beta2**count) ** 0.5
    directions = [
        m / (v**0.5 * (bias1 / bias2) + ADAM_EPSILON * bias1)
        for m, v in zip(first, second, strict=True)
    ]
    return [first, second], directions
