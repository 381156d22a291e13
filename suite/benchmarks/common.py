"""The grids and settings that the benchmarks share.

The benchmarks import this module relatively: asv takes them from the working tree, while
`ibpbench` is the commit being measured. So they use its public names where they can. Change a
benchmark's `version` whenever what it measures changes.
"""

import functools
import math
import os
import shutil
from collections.abc import Callable
from itertools import product
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

if TYPE_CHECKING:
    from ibpbench import Backend, Run

Tracker: TypeAlias = Callable[..., float]
Figures: TypeAlias = dict[tuple[object, ...], dict[str, float]]

CPU_PLACES = ["torch:cpu", "jax:cpu"]
GPU_PLACES = ["torch:cuda", "jax:cuda"]
PLACES = CPU_PLACES + GPU_PLACES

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
    if os.environ.get("IBPBENCH_ASV_FULL") != "1":
        raise NotImplementedError("set IBPBENCH_ASV_FULL=1")  # how asv is told to skip


def backend_at(place: str, dtype: str = "float32") -> "Backend":
    """The backend for "name:device". A missing GPU skips the benchmark; all else fails it."""
    name, _, device = place.partition(":")
    if device not in os.environ.get("IBPBENCH_ASV_DEVICES", device).split():
        raise NotImplementedError("IBPBENCH_ASV_DEVICES leaves it out")
    if device != "cpu" and not shutil.which("nvidia-smi"):  # saves importing a framework to ask
        raise NotImplementedError("there is no GPU")
    import ibpbench as ib

    backend = ib.get_backend(name, device if device == "cpu" else "auto", dtype)
    if not backend.device.startswith(device):
        raise NotImplementedError(f"{name} sees no GPU")
    return backend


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
    """Trains each setting once, for all the figures that a subclass tracks."""

    version = "1"
    timeout = 3600
    params: ClassVar[list[list[Any]]]

    def train(self, backend: "Backend", *setting: Any) -> dict[str, float]:
        """The figures of one setting, whose place is left out."""
        raise NotImplementedError

    def train_all(self) -> Figures:
        """The subclass's `setup_cache`. asv would share an inherited one among all subclasses."""
        figures: Figures = {}
        for place, *setting in product(*self.params):
            try:
                backend = backend_at(place)
            except NotImplementedError:
                continue
            figures[place, *setting] = self.train(backend, *setting)
        return figures

    def setup(self, figures: Figures, *setting: object) -> None:
        if setting not in figures:
            raise NotImplementedError("its device is missing or left out")
        self.figures = figures[setting]
