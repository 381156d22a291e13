"""What training returns, and what it needs in order to go on after an interruption."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.network.networks import Net
from ibpbench.suite.training.status import Status


@dataclass(frozen=True, eq=False)
class Run:
    """A finished run.

    Attributes:
        net: the trained network; None if it diverged so far that a weight is not finite.
        status: "converged", "unfinished", "collapsed" or "diverged".
        history: arrays of one length, with an entry for the start and for each evaluation.
            `loss` (the mean), `certified_error` (both at the target ε) and `clean_error` are on the
            training set. `seconds`, `compile_seconds` and `eval_seconds` are running totals that do
            not overlap: `seconds` is the training steps alone.
        fallback: why a GPU's fast path was given up for the plain one; None if it was not.
        lost_classes: the classes of which the network gets no training example right.
    """

    net: Net | None
    status: Status
    history: dict[str, NDArray[np.float64]]
    fallback: str | None = field(default=None, kw_only=True)
    lost_classes: tuple[str, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The state of a run between two steps, or of a gradient flow between two legs of steps.

    `progress` is plain lists, dictionaries and numbers. A flow's `optimizer_state` holds the
    weights of its coarser trajectory.
    """

    net: Net
    optimizer_state: dict[str, NDArray[Any]]
    progress: dict[str, Any]

    @property
    def position(self) -> str:
        """Such as "epoch 3", "step 56 of epoch 4" or "flow time 0.25"."""
        if step := self.progress.get("step"):
            return f"step {step} of epoch {self.progress['epoch'] + 1}"
        if "epoch" in self.progress:
            return f"epoch {self.progress['epoch']}"
        return f"flow time {self.progress['course']['time']:.3g}"
