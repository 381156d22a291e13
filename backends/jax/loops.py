"""Repeating a step on a GPU as one XLA loop: one launch a call, and no waiting for the device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.compute.optimizers import State
from ibpbench.backends.execution.interface import Examples, Settings, Step

# Otherwise XLA picks kernels by timing them, and adds in any order, so a resumed run would differ.
COMPILER_OPTIONS = {"xla_gpu_deterministic_ops": True}


@jax.jit
def take(examples: Examples, rows: jax.Array | NDArray[np.int64]) -> Examples:
    """The batch of `examples` with these indices."""
    return Examples(*(array.at[rows].get(mode="promise_in_bounds") for array in examples))


@dataclass
class ScanLoop:
    """See `interface.Loop`. It is compiled again for each new number of steps."""

    step: Step
    fixed: Any
    examples: Examples
    warm_up_steps: int | None = None

    def __call__(
        self, state: State, rows: NDArray[np.int64] | None, settings: NDArray[np.float64]
    ) -> State:
        scan = _compiled_scan(**COMPILER_OPTIONS)
        return scan(self.step, state, self.fixed, self.examples, rows, settings)


@functools.cache
def _compiled_scan(**options: Any) -> Callable[..., State]:
    return jax.jit(
        scan_steps, static_argnames="step", donate_argnames="state", compiler_options=options
    )


def scan_steps(
    step: Step,
    state: State,
    fixed: Any,
    examples: Examples,
    rows: jax.Array | None,
    settings: jax.Array,
) -> State:
    """The state after a step for each of `rows` (steps, batch) and each row of `settings`."""

    def body(state: State, inputs: tuple[jax.Array | None, jax.Array]) -> tuple[State, None]:
        batch_rows, scalars = inputs
        batch = examples if batch_rows is None else take(examples, batch_rows)
        return step(state, fixed, batch, Settings(*scalars)), None

    return jax.lax.scan(body, state, (rows, settings))[0]
