"""Where a run is computed, as its record says."""

import functools
import platform
import sys
from dataclasses import replace
from typing import Any

from ibpbench import __version__
from ibpbench.backends.backend import Backend
from ibpbench.backends.precision import probe_precision
from ibpbench.suite.executor.worker import Worker
from ibpbench.suite.runs.record import Environment
from ibpbench.suite.sweep.spec.run_spec import RunSpec


def environment_of(spec: RunSpec, worker: Worker[Any]) -> Environment:
    """Where `worker` computes `spec`. The hardware's name says so if workers share the device."""
    backend = worker.backend(spec)
    whole = _probed(backend, backend.runtime.hardware(), spec.tf32)
    if (sharers := worker.sharers(spec)) == 1:
        return whole
    return replace(whole, hardware=f"{whole.hardware}, shared by {sharers} workers")


@functools.cache
def _probed(backend: Backend, hardware: str, tf32: bool) -> Environment:
    versions = {"ibpbench": __version__, "python": platform.python_version()}
    versions |= {name: str(sys.modules[name].__version__) for name in ("numpy", backend.name)}
    precision = probe_precision(backend, tf32=tf32)
    return Environment(backend.device, hardware, precision, versions)
