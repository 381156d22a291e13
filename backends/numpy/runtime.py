"""NumPy on the CPU."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.execution.interface import (
    CPU_WORKSPACE,
    Examples,
    Loop,
    Step,
    Tiling,
    device_dtype,
)
from ibpbench.backends.execution.loops import PythonLoop
from ibpbench.backends.machine.hardware import describe_processor, threads_asked, usable_cores
from ibpbench.backends.machine.memory import free_host_bytes

# What limits each library that NumPy's products may come from, in the order that it looks.
_THREAD_VARIABLES = {
    "openblas": ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "OMP_NUM_THREADS"),
    "mkl": ("MKL_NUM_THREADS", "OMP_NUM_THREADS"),
    "accelerate": ("VECLIB_MAXIMUM_THREADS",),
}


class Runtime:
    """See `interface.Runtime`."""

    def __init__(self, gpu: int | None, dtype: np.dtype[Any]) -> None:
        self.device, self.dtype = "cpu", dtype

    def scope(self, *, tf32: bool = False) -> AbstractContextManager[Any]:
        # A run that overflows is reported as diverged, as on the other backends.
        return np.errstate(over="ignore", invalid="ignore")

    def put(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.array(array, device_dtype(array, self.dtype, np.int64))

    def refill(self, array: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
        return self.put(values)

    def get(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(array)

    def wait(self, arrays: Sequence[NDArray[Any]]) -> None:
        """NumPy computes at once."""

    def loop(self, step: Step, fixed: Any, examples: Examples, *, plain: bool) -> Loop:
        return PythonLoop(step, fixed, examples, _take, warm_up_steps=0)

    def tiling(self, dim: int) -> Tiling:
        return Tiling(CPU_WORKSPACE)

    def hardware(self) -> str:
        blas = np.show_config("dicts")["Build Dependencies"]["blas"]["name"].lower()
        known = (names for library, names in _THREAD_VARIABLES.items() if library in blas)
        threads = threads_asked(next(known, _THREAD_VARIABLES["openblas"]))
        return describe_processor(min(threads, usable_cores()))

    def has_bfloat16(self) -> bool:
        return False

    def free_bytes(self) -> int:
        return free_host_bytes()

    def release_memory(self) -> None:
        """NumPy caches none."""

    def peak_bytes(self) -> None:
        return None


def _take(examples: Examples, rows: NDArray[np.int64]) -> Examples:
    return Examples(examples.x[rows], examples.y[rows])
