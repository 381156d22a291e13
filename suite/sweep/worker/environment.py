"""Where a run is computed, as its record says."""

import functools
import platform
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ibpbench import __version__
from ibpbench.backends.backend import Backend
from ibpbench.backends.precision import probe_precision
from ibpbench.suite.executor.worker import Worker
from ibpbench.suite.runs.record import Environment
from ibpbench.suite.sweep.spec.run_spec import RunSpec
from ibpbench.suite.sweep.worker.contention import Watch, either


class Conditions:
    """Where a run trains from now on, joined with the `earlier` progress of its checkpoint."""

    def __init__(
        self, spec: RunSpec, worker: Worker[Any], earlier: Mapping[str, Any] | None
    ) -> None:
        earlier = earlier or {"hardware": [], "contended": False}
        self._here = environment_of(spec, worker)
        self._hardware = sorted({*earlier["hardware"], self._here.hardware})
        # Workers have cores of their own, but share the caches and the way to memory.
        self._was_contended = either(earlier.get("contended"), worker.sharers(spec) > 1)
        self._watch = Watch(self._here.device)

    def progress(self) -> dict[str, Any]:
        """What a checkpoint must keep of them."""
        contended = either(self._was_contended, self._watch.contended())
        return {"hardware": self._hardware, "contended": contended}

    def environment(self, fallback: str | None) -> Environment:
        """The record of a run that has just ended. A `fallback` keeps its timings apart."""
        hardware = " + ".join(self._hardware) + ", plain path" * bool(fallback)
        contended = self.progress()["contended"]
        return replace(self._here, hardware=hardware, fallback=fallback, contended=contended)


def environment_of(spec: RunSpec, worker: Worker[Any]) -> Environment:
    """Where `worker` computes `spec`. The hardware's name says so if workers share the device."""
    backend = worker.backend(spec)
    whole = _probed(backend, backend.runtime.hardware(), spec.tf32, spec.bf16)
    if (sharers := worker.sharers(spec)) == 1:
        return whole
    return replace(whole, hardware=f"{whole.hardware}, shared by {sharers} workers")


@functools.cache
def _probed(backend: Backend, hardware: str, tf32: bool, bf16: bool) -> Environment:
    versions = {"ibpbench": __version__, "python": platform.python_version()}
    versions |= {name: str(sys.modules[name].__version__) for name in ("numpy", backend.name)}
    precision = "bf16" if bf16 else probe_precision(backend, tf32=tf32)
    return Environment(backend.device, hardware, precision, versions)
