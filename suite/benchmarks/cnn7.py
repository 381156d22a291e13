"""A step of CNN7, the field's network, beside auto_LiRPA's. See `ibpbench speed cnn7`."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from .common import IS_FULL, PLACES, Warm, backend_at

WIDTH, BATCH = 128, 128
OBJECTIVES = {"ibp": "IBP", "mtl-ibp": "MtlIBP"}
PRODUCTS = ["float32"] + ["bf16"] * IS_FULL  # each step in bfloat16 compiles for a minute


@functools.cache  # asv sets up again before every sample
def _step(place: str, objective: str, products: str, *, ours: bool) -> Callable[[], object]:
    backend = backend_at(place)
    import ibpbench as ib
    from ibpbench.suite.speed import workload

    if not hasattr(workload.Workload, "bf16"):
        raise NotImplementedError("this commit has no race of CNN7")
    if products == "bf16" and not backend.runtime.has_bfloat16():
        raise NotImplementedError("the device has no bfloat16")
    from ibpbench.suite.models.architectures import Architecture

    work = workload.deep_workload(Architecture("cnn7", WIDTH), 1, batch=BATCH)
    method = getattr(ib.objectives, OBJECTIVES[objective])()
    work = replace(work, objective=method, bf16=products == "bf16")
    if ours:
        return workload.our_steps(work, backend).run
    from ibpbench.suite.speed.torch_baselines import auto_lirpa_steps

    return auto_lirpa_steps(work, backend.runtime).run


class Step(Warm):
    """One Adam step at width 128 and batch 128."""

    params: ClassVar = [PLACES, list(OBJECTIVES), PRODUCTS]
    param_names: ClassVar = ["backend", "objective", "products"]
    repeat = 5

    def setup(self, place: str, objective: str, products: str) -> None:
        self.step = _step(place, objective, products, ours=True)

    def time_step(self, *_: object) -> None:
        self.step()


class AutoLirpaStep(Step):
    """The same step by auto_LiRPA, if that can be imported. Its bf16 is autocast."""

    params: ClassVar = [[place for place in PLACES if "torch" in place], *Step.params[1:]]

    def setup(self, place: str, objective: str, products: str) -> None:
        if importlib.util.find_spec("auto_LiRPA") is None:
            raise NotImplementedError("auto_LiRPA is not on the path")
        self.step = _step(place, objective, products, ours=False)
