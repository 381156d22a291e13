"""The grids and settings that the benchmarks share.

The benchmarks import this module relatively: asv takes them from the working tree, while
`ibpbench` is the commit being measured. So they use its public names, which older commits have too,
and `speed.workload` for the steps that no public function takes alone. Change a benchmark's
`version` whenever what it measures changes.
"""

import functools
import importlib
import json
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import quote

if TYPE_CHECKING:
    from ibpbench import Backend, Run

Tracker: TypeAlias = Callable[..., float]

CPU_PLACES = ["torch:cpu", "jax:cpu"]
GPU_PLACES = ["torch:cuda", "jax:cuda"]
_HAS_GPU = shutil.which("nvidia-smi") is not None  # saves importing a framework to ask
PLACES = CPU_PLACES + GPU_PLACES * _HAS_GPU  # even a skipped case costs a process
IS_FULL = os.environ.get("IBPBENCH_ASV_FULL") == "1"

# The figure of a run that diverges or misses its target: worse than any real one. asv takes NaN for
# a skipped case, leaves a failure out of its graphs, and cannot draw infinity.
MISSED = 1e9


class Once:
    """Settings for a measurement that is long enough to need no repeats."""

    version = "1"
    timeout = 900
    number = 1
    repeat = 1
    rounds = 1
    warmup_time = 0.0


class Warm(Once):
    """The same after a first call, which compiles and fills the device's caches."""

    warmup_time = 0.1


def widths(*default: int) -> list[int]:
    """The widths of a grid: IBPBENCH_ASV_WIDTHS, such as "512 80000", or else `default`."""
    return [int(width) for width in os.environ.get("IBPBENCH_ASV_WIDTHS", "").split() or default]


def require_full_size() -> None:
    """Skip a benchmark that takes minutes or gigabytes, unless IBPBENCH_ASV_FULL is 1."""
    if not IS_FULL:
        raise NotImplementedError("set IBPBENCH_ASV_FULL=1")  # how asv is told to skip


def backend_at(place: str, dtype: str = "float32") -> "Backend":
    """The backend for "name:device". A missing GPU skips the benchmark; all else fails it."""
    name, _, device = place.partition(":")
    if device not in os.environ.get("IBPBENCH_ASV_DEVICES", device).split():
        raise NotImplementedError("IBPBENCH_ASV_DEVICES leaves it out")
    if device != "cpu" and not _HAS_GPU:
        raise NotImplementedError("there is no GPU")
    import ibpbench as ib

    backend = ib.get_backend(name, device if device == "cpu" else "auto", dtype)
    if not backend.device.startswith(device):
        raise NotImplementedError(f"{name} sees no GPU")
    return backend


def deep_work(model: str, steps: int, eps: float = 0.01, **architecture: Any) -> Any:
    """`deep_workload`, with the `Architecture` that it imports, since its module has moved."""
    workload = importlib.import_module("ibpbench.suite.speed.workload")
    return workload.deep_workload(workload.Architecture(model, **architecture), steps, eps)


def final(run: "Run", column: str) -> float:
    """The last entry of a column of the history, or NaN if the run diverged."""
    return math.nan if run.status == "diverged" else float(run.history[column][-1])


def tracked(unit: str) -> Callable[[Tracker], Tracker]:
    """Give a `track_` method its unit, and make any figure that is not finite `MISSED`."""

    def decorate(method: Tracker) -> Tracker:
        @functools.wraps(method)
        def track(*arguments: Any) -> float:
            figure = method(*arguments)
            return figure if math.isfinite(figure) else MISSED

        track.unit = unit  # type: ignore[attr-defined]
        return track

    return decorate


class Trainings:
    """Trains a case when its first figure is asked for, and keeps the other figures in a file.

    asv starts a process for each figure, and does not tell `setup_cache` which cases were chosen.
    """

    version = "1"
    timeout = 900

    def train(self, place: str, *setting: Any) -> dict[str, float]:
        """The figures of one case."""
        raise NotImplementedError

    def setup_cache(self) -> Path:
        """A folder that asv makes for one commit, and then removes. All subclasses share it."""
        return Path.cwd()

    def setup(self, folder: Path, *case: Any) -> None:
        saved = folder / quote(f"{type(self).__module__}.{type(self).__name__}{case}")
        if not saved.exists():
            saved.write_text(json.dumps(self.train(*case)), encoding="utf-8")
        self.figures: dict[str, float] = json.loads(saved.read_text(encoding="utf-8"))
