"""The flow at one fixed step, advanced only as far as it is asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from ibpbench.backends.interface import Backend
from ibpbench.backends.networks import Net
from ibpbench.datasets.dataset import Dataset
from ibpbench.errors import InputError
from ibpbench.suite.diagnostics.probe import Probe
from ibpbench.suite.evaluation import mean_loss
from ibpbench.suite.proximal import flow_steps, flow_trainer
from ibpbench.suite.training.history import History
from ibpbench.suite.training.run import Run
from ibpbench.suite.training.status import LATE, LossTrend, judge

# Is told the flow time that has been reached, and the step.
Progress: TypeAlias = Callable[[float, float], None]

_LONGEST_BURST = 64
_MOST_STEPS = 1e12  # weeks of work, even at a microsecond each


@dataclass(frozen=True)
class Grid:
    """`time` cut into `intervals` between evaluations, each of `bursts` calls of `burst` steps.

    Halving keeps `burst`, because a GPU compiles again for each new number of steps in a call.
    """

    time: float
    intervals: int
    bursts: int
    burst: int

    @classmethod
    def within(cls, largest_step: float, time: float, intervals: int) -> Self:
        """A grid whose step is `largest_step`, or a little less to land on each evaluation."""
        if time / largest_step > _MOST_STEPS:
            raise InputError(
                f"time {time:g} takes over {_MOST_STEPS:g} stable steps of {largest_step:.3g}: "
                "lower time or eps, or rescale the data"
            )
        steps = max(1, math.ceil(time / intervals / largest_step))
        bursts = math.ceil(steps / _LONGEST_BURST)
        return cls(time, intervals, bursts, math.ceil(steps / bursts))

    @property
    def step(self) -> float:
        """h."""
        return self.time / (self.intervals * self.bursts * self.burst)

    def halved(self) -> Self:
        """The same evaluations at half the step."""
        return replace(self, bursts=2 * self.bursts)


class Trajectory:
    """The proximal scheme on one `grid`. Its `history` has a row for each evaluation so far."""

    def __init__(
        self,
        net: Net,
        data: Dataset,
        eps: float,
        grid: Grid,
        *,
        backend: Backend,
        progress: Progress | None = None,
        plain: bool = False,
    ) -> None:
        self.grid, self.history, self.progress = grid, History(), progress
        self._trainer = flow_trainer(net, data, backend, plain=plain)
        self._labels, self._eps = data.labels, eps
        self._steps = flow_steps(grid.burst, grid.step, eps, len(data))
        self._bursts_done, self._late_loss = 0, math.nan
        with self.history.timing("compile_seconds"):
            self._trainer.compile(self._steps)
        self.fallback = self._trainer.fallback
        self._evaluate()

    def row(self, index: int) -> dict[str, float]:
        """Evaluation `index`, where 0 is the start."""
        while len(self.history.rows) <= index:
            for _ in range(self.grid.bursts):
                self._advance()
            self._evaluate()
        return self.history.rows[index]

    def measure(self, probe: Probe) -> None:
        """Add the figures of `probe` to the latest row."""
        row = self.history.rows[-1]
        with self.history.timing("eval_seconds"):
            if net := self._trainer.network():
                row.update(probe(net))
        row.update(self.history.clocks)

    def result(self) -> Run:
        """The run as far as it has gone."""
        net, trend = self._trainer.network(), LossTrend(self.row(0)["loss"], self._late_loss)
        status = "diverged" if net is None else judge(self._margins, self._labels, trend)
        return Run(net, status, self.history.arrays())

    def _advance(self) -> None:
        with self.history.timing("seconds"):
            self._trainer.advance(self._steps)
        self._bursts_done += 1
        if self._bursts_done == int(LATE * self.grid.intervals * self.grid.bursts):
            with self.history.timing("eval_seconds"):
                self._late_loss = mean_loss(self._trainer.margins([self._eps])[0])
        if self.progress:
            self.progress(self._time(), self.grid.step)

    def _evaluate(self) -> None:
        with self.history.timing("eval_seconds"):
            margins = self._trainer.margins(sorted({0.0, self._eps}))
        self._margins = margins[-1]
        self.history.record({"time": self._time()}, margins[-1], margins[0])

    def _time(self) -> float:
        return self.grid.time * (self._bursts_done / (self.grid.intervals * self.grid.bursts))
