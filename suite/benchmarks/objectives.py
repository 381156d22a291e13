"""The step and the convergence of each training objective, on the small CNN."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from .common import IS_FULL, PLACES, Trainings, Warm, backend_at, deep_work, final, tracked

OBJECTIVES = {
    "pgd": "PGD",
    "ibp": "IBP",
    "crown-ibp": "CrownIBP",
    "sabr": "SABR",
    "mtl-ibp": "MtlIBP",
    "taps": "TAPS",
}
STEPS = 2


@functools.cache  # asv sets up again before every sample
def _steps(place: str, objective: str) -> Callable[[], object]:
    backend = backend_at(place)
    import ibpbench as ib
    from ibpbench.suite.speed.workload import our_steps

    work = deep_work("cnn", STEPS, batch_norm=True)
    method = getattr(ib.objectives, OBJECTIVES[objective])()
    progress = 0.5 if objective == "crown-ibp" else 1.0  # after its ramp, CROWN-IBP is only IBP
    return our_steps(replace(work, objective=method, progress=progress), backend).run


class Step(Warm):
    """Two Adam steps at batch 256, with batch norm."""

    params: ClassVar = [PLACES, list(OBJECTIVES)]
    param_names: ClassVar = ["backend", "objective"]
    repeat = 5

    def setup(self, place: str, objective: str) -> None:
        self.steps = _steps(place, objective)

    def time_2_steps(self, *_: object) -> None:
        self.steps()


class Convergence(Trainings):
    """Where six epochs on 2,048 of the 2s and 5s end, at ε = 0.1.

    The backends take the same steps, so only the full suite repeats these long runs on each.
    """

    params: ClassVar = [PLACES if IS_FULL else ["torch:cpu"], list(OBJECTIVES)]
    param_names: ClassVar = Step.param_names

    def train(self, place: str, *setting: Any) -> dict[str, float]:
        backend = backend_at(place)
        import ibpbench as ib

        (objective,), data = setting, ib.load_dataset("mnist-2v5", limit=2048)
        net = ib.build_network("cnn", data, batch_norm=True)
        recipe = ib.Recipe(
            eps=0.1, clip=(0, 1), optimizer="adam", lr=0.002, epochs=6, ramp=3, eval_every=6
        )
        run = ib.train(net, data, replace(recipe, objective=objective), backend=backend)
        return {name: final(run, name) for name in run.history}

    @tracked("share of examples")
    def track_certified_error(self, *_: object) -> float:
        return self.figures["certified_error"]

    @tracked("mean loss")
    def track_own_loss(self, *_: object) -> float:
        """At the margins that the objective is judged by: IBP's, or an attack's."""
        return self.figures.get("own_loss", self.figures["loss"])
