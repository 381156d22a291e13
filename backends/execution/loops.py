"""The plain way to repeat a training step: one call after another from Python."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.compute.optimizers import State
from ibpbench.backends.execution.interface import Examples, Settings, Step


@dataclass
class PythonLoop:
    """The `Loop` of the CPU, and of a GPU's plain path. `take` gathers a batch."""

    step: Step
    fixed: Any
    examples: Examples
    take: Callable[[Examples, NDArray[np.int64]], Examples]
    warm_up_steps: int | None = 1

    def __call__(
        self, state: State, rows: NDArray[np.int64] | None, settings: NDArray[np.float64]
    ) -> State:
        for index, scalars in enumerate(settings.tolist()):
            batch = self.examples if rows is None else self.take(self.examples, rows[index])
            state = self.step(state, self.fixed, batch, Settings(*scalars))
        # Cached norms may differ from recomputed ones in the last bit, and a resumed run has none.
        return state._replace(norms=[])
