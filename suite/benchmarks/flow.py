"""The gradient flow on a few digits: its speed, and how long it takes to certify them all."""

import math
from typing import ClassVar

from .common import PLACES, Once, backend_at, unit, widths

EXAMPLES = 32
STEPS = 64


class Flow(Once):
    """Standard training against IBP across widths, in float64 as `ibpbench flow` runs it."""

    params: ClassVar = [PLACES, widths(64, 256), [0.0, 0.005]]
    param_names: ClassVar = ["backend", "width", "eps"]
    repeat = 3

    def setup(self, place: str, width: int, eps: float) -> None:
        backend = backend_at(place, "float64")
        from functools import partial

        from ibpbench.backends.networks import TwoLayerNet
        from ibpbench.datasets.load import load_dataset
        from ibpbench.suite.evaluation import inputs_of
        from ibpbench.suite.proximal import flow_steps, flow_trainer, stable_step
        from ibpbench.suite.training.flow import FlowRecipe, integrate

        data = load_dataset("mnist-2v5", limit=EXAMPLES)
        net = TwoLayerNet.random(width, data.x.shape[1])
        self.trainer = flow_trainer(net, data, backend)
        self.steps = flow_steps(STEPS, stable_step(inputs_of(data), eps), eps, EXAMPLES)
        self.trainer.compile(self.steps)
        recipe = FlowRecipe(eps=eps, time=8, evaluations=160, stop_early=True)
        self.integrate = partial(integrate, net, data, recipe, backend=backend)

    def time_64_steps(self, *_: object) -> None:
        self.trainer.advance(self.steps)

    @unit("flow time")
    def track_flow_time_to_zero_error(self, *_: object) -> float:
        return self._at_zero_error("time")

    @unit("seconds")
    def track_seconds_to_zero_error(self, *_: object) -> float:
        return self._at_zero_error("seconds")

    def _at_zero_error(self, column: str) -> float:
        run = self.integrate()
        return float(run.history[column][-1]) if run.status == "converged" else math.nan
