"""The gradient flow: its speed, and how long it takes to certify a few digits or all of them."""

import math
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from .common import PLACES, Once, Trainings, backend_at, final, require_full_size, tracked, widths

EXAMPLES = 32
END = 8.0  # of the flow's time
STEPS = 64
FULL_BATCH_STEPS = 10


def _few_digits(width: int) -> tuple[Any, Any]:
    import ibpbench as ib

    data = ib.load_dataset("mnist-2v5", limit=EXAMPLES)
    return ib.TwoLayerNet.random(width, data.x.shape[1]), data


class Flow(Once):
    """Standard training against IBP across widths, in float64 as `ibpbench flow` runs it."""

    params: ClassVar = [PLACES, widths(64, 256), [0.0, 0.005]]
    param_names: ClassVar = ["backend", "width", "eps"]
    repeat = 3

    def setup(self, place: str, width: int, eps: float) -> None:
        backend = backend_at(place, "float64")
        self.steps = _compiled_steps(*_few_digits(width), backend, eps, STEPS)

    def time_64_steps(self, *_: object) -> None:
        self.steps()


class Convergence(Trainings):
    """When each of `Flow`'s cases first certifies all its digits."""

    params: ClassVar = Flow.params
    param_names: ClassVar = Flow.param_names

    def train(self, place: str, *setting: Any) -> dict[str, float]:
        (width, eps), backend = setting, backend_at(place, "float64")
        import ibpbench as ib

        net, data = _few_digits(width)
        run = ib.gradient_flow(
            net, data, eps=eps, time=END, evaluations=160, stop_early=True, backend=backend
        )
        return {
            name: final(run, name) if run.status == "converged" else math.inf
            for name in ("time", "seconds")
        }

    @tracked("flow time")
    def track_flow_time_to_zero_error(self, *_: object) -> float:
        return self.figures["time"]

    @tracked("seconds")
    def track_seconds_to_zero_error(self, *_: object) -> float:
        return self.figures["seconds"]


class FullFlow(Once):
    """All 11,379 digits at width 512 and ε = 0.001, until time 2 at tol 0.01, in float32."""

    params: ClassVar = [PLACES]
    param_names: ClassVar = ["backend"]

    def setup(self, place: str) -> None:
        require_full_size()
        import ibpbench as ib

        self.backend, self.data = backend_at(place), ib.load_dataset("mnist-2v5")
        self.net, self.eps = ib.TwoLayerNet.random(512, self.data.x.shape[1]), 0.001

    @tracked("full-batch steps")
    def track_cost(self, place: str) -> float:
        """The whole call, with its error estimate, if it certifies every example within tol."""
        import ibpbench as ib

        before, start = self._step_seconds(), time.perf_counter()
        run = ib.gradient_flow(
            self.net, self.data, eps=self.eps, time=2, tol=0.01, backend=self.backend
        )
        seconds, step = time.perf_counter() - start, (before + self._step_seconds()) / 2
        return seconds / step if run.status == "converged" and run.tol_reached else math.inf

    def _step_seconds(self) -> float:
        """One step on all the examples, from the initial weights and without compilation."""
        steps = _compiled_steps(self.net, self.data, self.backend, self.eps, FULL_BATCH_STEPS)
        return timeit.timeit(steps, number=1) / FULL_BATCH_STEPS


def _compiled_steps(
    net: Any, data: Any, backend: Any, eps: float, count: int
) -> Callable[[], None]:
    """`count` of the flow's steps, which no public function takes alone."""
    from ibpbench.suite.evaluation import inputs_of
    from ibpbench.suite.proximal import flow_steps, flow_trainer, stable_step

    trainer = flow_trainer(net, data, backend)
    steps = flow_steps(count, stable_step(inputs_of(data), eps), eps, len(data))
    trainer.compile(steps)
    return partial(trainer.advance, steps)
