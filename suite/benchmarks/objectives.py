"""The step and the convergence of each training objective, on the small CNN."""

import functools
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any, ClassVar, TypeAlias

from .common import PLACES, Once, backend_at, unit

OBJECTIVES = ["pgd", "ibp", "crown-ibp", "sabr", "mtl-ibp", "taps"]
STEPS = 2

Figures: TypeAlias = dict[tuple[object, ...], dict[str, float]]


@functools.cache  # asv sets up again before every sample
def _steps(place: str, objective: str) -> Callable[[], object]:
    backend = backend_at(place)
    from ibpbench.backends.objectives.methods import METHODS
    from ibpbench.suite.architectures import Architecture
    from ibpbench.suite.speed.workload import deep_workload, our_steps

    work = deep_workload(Architecture("cnn", batch_norm=True), STEPS)
    progress = 0.5 if objective == "crown-ibp" else 1.0  # after its ramp, CROWN-IBP is only IBP
    return our_steps(replace(work, objective=METHODS[objective](), progress=progress), backend).run


class Step(Once):
    """Two Adam steps at batch 256, with batch norm."""

    params: ClassVar = [PLACES, OBJECTIVES]
    param_names: ClassVar = ["backend", "objective"]
    repeat = 5
    warmup_time = 0.1

    def setup(self, place: str, objective: str) -> None:
        self.steps = _steps(place, objective)

    def time_2_steps(self, *_: object) -> None:
        self.steps()


class Convergence:
    """Where six epochs on 2,048 of the 2s and 5s end, at ε = 0.1. One run gives every figure."""

    version = "1"
    params: ClassVar[list[list[Any]]] = Step.params
    param_names: ClassVar = Step.param_names
    timeout = 3600

    def setup_cache(self) -> Figures:
        import ibpbench as ib

        data, figures = ib.load_dataset("mnist-2v5", limit=2048), {}
        net = ib.build_network("cnn", data, batch_norm=True)
        recipe = ib.Recipe(
            eps=0.1, clip=(0, 1), optimizer="adam", lr=0.002, epochs=6, ramp=3, eval_every=6
        )
        for setting in product(*self.params):
            place, objective = setting
            try:
                backend = backend_at(place)
            except NotImplementedError:
                continue
            run = ib.train(net, data, replace(recipe, objective=objective), backend=backend)
            figures[setting] = {name: float(column[-1]) for name, column in run.history.items()}
        return figures

    def setup(self, figures: Figures, *setting: object) -> None:
        if setting not in figures:
            raise NotImplementedError("there is no GPU")
        self.last = figures[setting]

    @unit("share of examples")
    def track_certified_error(self, *_: object) -> float:
        return self.last["certified_error"]

    @unit("mean loss")
    def track_own_loss(self, *_: object) -> float:
        """At the margins that the objective is judged by: IBP's, or an attack's."""
        return self.last.get("own_loss", self.last["loss"])
