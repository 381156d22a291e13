"""The gradient flow on a few digits: its speed, and how long it takes to certify them all."""

import math
from typing import ClassVar

EXAMPLES = 32
STEPS = 64


class Flow:
    """Standard training against IBP across widths, in float64 as `ibpbench flow` runs it."""

    version = "1"
    params: ClassVar = [["torch", "jax"], ["cpu", "cuda"], [64, 256], [0.0, 0.005]]
    param_names: ClassVar = ["backend", "device", "width", "eps"]
    timeout = 180
    number = 1
    repeat = 3
    rounds = 1
    warmup_time = 0

    def setup(self, backend: str, device: str, width: int, eps: float) -> None:
        from functools import partial

        from ibpbench.backends.networks import TwoLayerNet
        from ibpbench.backends.registry import get_backend
        from ibpbench.datasets.load import load_dataset
        from ibpbench.errors import UnavailableError
        from ibpbench.suite.training.flow import FlowRecipe, integrate
        from ibpbench.suite.training.proximal import flow_steps, flow_trainer, stable_step

        try:
            chosen = get_backend(backend, device, "float64")
        except UnavailableError as error:
            if device == "cpu":
                raise
            raise NotImplementedError(str(error)) from error  # how asv is told to skip
        data = load_dataset("mnist-2v5", limit=EXAMPLES)
        net = TwoLayerNet.random(width, data.x.shape[1])
        self.trainer = flow_trainer(net, data, chosen)
        self.steps = flow_steps(STEPS, stable_step(data.x, eps), eps, EXAMPLES)
        self.trainer.compile(self.steps)
        recipe = FlowRecipe(eps=eps, time=8, evaluations=160, stop_early=True)
        self.integrate = partial(integrate, net, data, recipe, backend=chosen)

    def time_64_steps(self, *_: object) -> None:
        self.trainer.advance(self.steps)

    def track_flow_time_to_zero_error(self, *_: object) -> float:
        return self._at_zero_error("time")

    def track_seconds_to_zero_error(self, *_: object) -> float:
        return self._at_zero_error("seconds")

    track_flow_time_to_zero_error.unit = "flow time"  # type: ignore[attr-defined]
    track_seconds_to_zero_error.unit = "seconds"  # type: ignore[attr-defined]

    def _at_zero_error(self, column: str) -> float:
        run = self.integrate()
        return float(run.history[column][-1]) if run.status == "converged" else math.nan
