"""Trying a GPU's fast path against the plain one, before a run relies on it."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.optimizers import State, arrays_in, map_arrays
from ibpbench.backends.seam import Loop, Runtime

_TRIAL_STEPS = 3

# The two paths may differ by this share of what the steps change. Both are sums of magnitudes, so
# the few weights that a rounding error sends across a kink, or that Adam moves by noise, count for
# little.
_TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "tf32": 3e-2}


class FallbackWarning(RuntimeWarning):
    """A GPU's fast path failed its trial, and the run goes on by the plain path."""


def copy_to_host(runtime: Runtime, state: State) -> State:
    """`state` as NumPy arrays that share no memory with it."""
    return map_arrays(lambda array: np.array(runtime.get(array)), state)


class Trial:
    """Takes steps from `state` in its own memory, and then gives it back as it was."""

    def __init__(self, runtime: Runtime, state: State, *, tf32: bool) -> None:
        self._runtime, self._state = runtime, state
        self._start = copy_to_host(runtime, state)
        self._tolerance = _TOLERANCES["tf32" if tf32 else runtime.dtype.name]

    def restored(self) -> State:
        """The state before the trial."""
        self._state = map_arrays(self._runtime.refill, self._state, self._start)
        return self._state

    def fault(
        self, fast: Loop, plain: Loop, rows: NDArray[np.int64] | None, settings: NDArray[np.float64]
    ) -> str | None:
        """Why `fast` cannot take these steps in place of `plain`, or None if it can."""
        # The first steps of a ramp have almost no ε, so the trial's are spread over the call.
        few = np.linspace(0, len(settings) - 1, min(len(settings), _TRIAL_STEPS)).astype(int)
        expected = copy_to_host(self._runtime, self._after(plain, rows, settings, few))
        try:
            warm_up = slice(fast.warm_up_steps)
            self._runtime.wait(self._after(fast, rows, settings, warm_up).params)
            found = self._after(fast, rows, settings, few)
            wrong = [
                name
                for name, *parts in zip(State._fields, found, expected, self._start, strict=True)
                if not self._agree(*map(arrays_in, parts))
            ]
        except Exception as error:  # compilers and drivers have no class of error in common
            return f"it raised {type(error).__name__}: {_first_line(error)}"
        return f"its {' and '.join(wrong)} differ from the plain path's" if wrong else None

    def _after(
        self, loop: Loop, rows: NDArray[np.int64] | None, settings: NDArray[np.float64], steps: Any
    ) -> State:
        return loop(self.restored(), None if rows is None else rows[steps], settings[steps])

    def _agree(
        self, found: list[Any], expected: list[NDArray[Any]], start: list[NDArray[Any]]
    ) -> bool:
        with np.errstate(over="ignore", invalid="ignore"):
            gap = sum(map(_distance, map(self._runtime.get, found), expected))
            change = sum(map(_distance, expected, start))
            size = sum(map(partial(_distance, 0.0), start))
        if not np.isfinite(change):  # the run diverges, and must do so on both paths
            return not all(np.isfinite(self._runtime.get(array)).all() for array in found)
        rounding = _TRIAL_STEPS * float(np.finfo(self._runtime.dtype).eps) * size
        return gap <= self._tolerance * change + rounding


def _distance(first: Any, second: NDArray[Any]) -> float:
    return float(np.abs(first - second).sum(dtype=np.float64))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
