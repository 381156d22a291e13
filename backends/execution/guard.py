"""Checking a GPU's fast path against the plain path on a few steps, before a run relies on it."""

from collections.abc import Iterable
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.compute.optimizers import Optimizer, State, arrays_in, map_arrays
from ibpbench.backends.execution.interface import Loop, Runtime
from ibpbench.errors import error_line

_TRIAL_STEPS = 3

# The two paths may differ by this fraction of the change that the steps make. Both are measured in
# the ℓ₁ norm, so the few weights that a rounding error sends across a kink count for little.
_TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "rounded": 3e-2}
# In float32, Adam moves a weight as far for a gradient that is only rounding noise as for a real
# one, and IBP has many such gradients. `_sizes` ignores those weights, but they affect later steps.
_ADAM_IN_FLOAT32 = 3e-2

# An attack follows the signs of gradients, so one rounding error can change a whole example. A
# larger difference is therefore allowed if a tiny perturbation of the weights (a nudge) changes the
# plain path by a like amount.
_NUDGE = 0.01  # as a fraction of the tolerance: in float32, about a hundred rounding errors
_NUDGES_EXCUSED = 2
_MOST_EXCUSED = 0.25  # as a fraction of the change: past this, a fault would look like chance


class FallbackWarning(RuntimeWarning):
    """A GPU's fast path failed its trial, and the run goes on by the plain path."""


def copy_to_host(runtime: Runtime, state: State) -> State:
    """`state` as NumPy arrays that share no memory with it."""
    return map_arrays(lambda array: np.array(runtime.get(array)), state)


class Trial:
    """Runs a few training steps on both paths from the same `state`, and compares the results.

    `rows` and `settings` are those of a call of a `Loop`. The steps overwrite the device memory of
    `state`, so the caller must go on from what `restored` returns. `rounded` says that
    products are in TF32 or bfloat16.
    """

    def __init__(
        self,
        runtime: Runtime,
        state: State,
        optimizer: Optimizer,
        rows: NDArray[np.int64] | None,
        settings: NDArray[np.float64],
        *,
        rounded: bool,
    ) -> None:
        self._runtime, self._state, self._optimizer = runtime, state, optimizer
        self._rows, self._settings = rows, settings
        self._start = copy_to_host(runtime, state)
        self._tolerance = _TOLERANCES["rounded" if rounded else runtime.dtype.name]
        self._nudge = _NUDGE * self._tolerance
        if optimizer.name == "adam" and runtime.dtype == np.float32:
            self._tolerance = _ADAM_IN_FLOAT32
        # ε is almost 0 at the start of a ramp, so the trial takes steps from all over the call.
        self._trial_steps = np.linspace(
            0, len(settings) - 1, min(len(settings), _TRIAL_STEPS)
        ).astype(int)

    def restored(self) -> State:
        """The state before the trial."""
        self._state = map_arrays(self._runtime.refill, self._state, self._start)
        return self._state

    @np.errstate(over="ignore", invalid="ignore")
    def fault(self, fast: Loop, plain: Loop) -> str | None:
        """Why `fast` cannot take the steps in place of `plain`, or None if it can."""
        get = self._runtime.get
        expected = copy_to_host(
            self._runtime, self._after(plain, self.restored(), self._trial_steps)
        )
        sizes = partial(self._sizes, expected)
        try:
            self._runtime.wait(self._after(fast, self.restored(), slice(fast.warm_up_steps)).params)
            found = arrays_in(self._after(fast, self.restored(), self._trial_steps))
            if not _are_finite(arrays_in(expected)):  # the run diverges, and must on both paths
                return "only the plain path diverged" if _are_finite(map(get, found)) else None
            gaps = sizes(map(np.subtract, map(get, found), arrays_in(expected)))
        except Exception as error:  # compilers and drivers have no class of error in common
            return f"it raised {error_line(error)}"
        del found
        changes = sizes(map(np.subtract, arrays_in(expected), arrays_in(self._start)))
        rounding = _TRIAL_STEPS * np.finfo(self._runtime.dtype).eps * sizes(arrays_in(self._start))
        allowed = self._tolerance * changes + rounding
        if not (gaps <= allowed).all():
            chance = np.fmax(*(self._nudged_gaps(plain, expected, sign) for sign in (1, -1)))
            allowed += np.minimum(_NUDGES_EXCUSED * chance, _MOST_EXCUSED * changes)
        wrong = [name for name, ok in zip(State._fields, gaps <= allowed, strict=True) if not ok]
        return f"its {' and '.join(wrong)} differ from the plain path's" if wrong else None

    def _after(self, loop: Loop, state: State, steps: Any) -> State:
        return loop(state, None if self._rows is None else self._rows[steps], self._settings[steps])

    def _nudged_gaps(self, plain: Loop, expected: State, sign: int) -> NDArray[np.float64]:
        """For each field of the state, how far `plain` ends from `expected` after a nudge.

        The caller tries both values of `sign`, since one of them crosses any nearby kink.
        """

        def nudge(weights: NDArray[Any]) -> NDArray[Any]:
            directions = 2 * np.random.default_rng(0).integers(0, 2, weights.shape, np.int8) - 1
            return sign * self._nudge * weights * directions

        start, state = self._start.params, self.restored()
        nudged = (weights + nudge(weights) for weights in start)
        self._state = state._replace(params=list(map(self._runtime.refill, state.params, nudged)))
        after = self._after(plain, self._state, self._trial_steps)
        params = map(np.subtract, map(self._runtime.get, after.params), map(nudge, start))
        found = chain(params, map(self._runtime.get, arrays_in(after._replace(params=[]))))
        return self._sizes(expected, map(np.subtract, found, arrays_in(expected)))

    def _sizes(self, expected: State, arrays: Iterable[NDArray[Any]]) -> NDArray[np.float64]:
        """The ℓ₁ norm of each field of a state, whose `arrays` come in the order of `arrays_in`.

        With Adam, each weight's term is scaled by the root of its second moment in `expected`.
        """
        magnitudes = map(np.abs, arrays)
        totals = [0.0] * len(expected)
        for field, part in enumerate(expected):
            for index, array in enumerate(islice(magnitudes, len(arrays_in(part)))):
                if part is expected.params and self._optimizer.name == "adam":
                    array *= np.sqrt(expected.moments[1][index])
                totals[field] += array.sum(dtype=np.float64)
        return np.array(totals)


def _are_finite(arrays: Iterable[NDArray[Any]]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
