"""Whether other processes used a run's cores or its GPU, in which case its times mean little."""

import ctypes
import math
import os
import time
from contextlib import suppress
from ctypes import byref, c_int, c_uint, c_void_p
from typing import NamedTuple

import psutil

from ibpbench.backends.machine.hardware import allowed_cores

# Others may take this share of a run's cores, but no more than half a core, since a parallel step
# waits for its slowest thread. A run on a GPU needs few cores, and can spare half of them.
_SPARE_SHARE, _MOST_SPARE_CORES = 0.05, 0.5
_TICK_SECONDS = 0.01  # the system counts each core's idle time in these


class Clocks(NamedTuple):
    """Running totals in seconds: of the wall, of this process's work, and of its cores' rest."""

    wall: float
    own: float
    idle: float


class Watch:
    """Watches a device, such as "cpu" or "cuda:1", from the moment that it is made."""

    def __init__(self, device: str) -> None:
        self._cores = allowed_cores()
        self._gpu = None if device == "cpu" else int(device.partition(":")[2] or 0)
        self._card_was_shared, self._start = self._card_is_shared(), read_clocks(self._cores)

    def contended(self) -> bool | None:
        """Whether others have used it since, or None if the time is too short or hides them."""
        return either(self._cores_were_shared(), self._card_was_shared, self._card_is_shared())

    def _cores_were_shared(self) -> bool | None:
        now, count = read_clocks(self._cores), len(self._cores)
        wall, own, idle = (end - start for start, end in zip(self._start, now, strict=True))
        # What is neither ours nor idle went to others, or to another guest of the same host.
        others = abs(count * wall - own - idle)
        spare = min(_SPARE_SHARE * count, _MOST_SPARE_CORES) if self._gpu is None else count / 2
        if abs(others - spare * wall) <= _TICK_SECONDS * math.sqrt(count):
            return None
        return others > spare * wall

    def _card_is_shared(self) -> bool | None:
        if self._gpu is None:
            return False
        count = _processes_on(self._gpu)
        return count > 1 if count else None  # a list that lacks even this process says nothing


def either(*verdicts: bool | None) -> bool | None:
    """True if any of `verdicts` is, and otherwise None if any is not known."""
    return True if any(verdicts) else None if None in verdicts else False


def read_clocks(cores: list[int]) -> Clocks:
    """The clocks now. Children that have ended, such as a compiler, count as our own work."""
    ended, each = os.times(), psutil.cpu_times(percpu=True)
    own = time.process_time() + ended.children_user + ended.children_system
    idle = sum(t.idle + getattr(t, "iowait", 0) for core, t in enumerate(each) if core in cores)
    return Clocks(time.perf_counter(), own, idle)


def _processes_on(gpu: int) -> int:
    """How many processes compute on a card, or 0 if the driver will not say."""
    card, bus, handle, count = c_int(), ctypes.create_string_buffer(32), c_void_p(), c_uint()
    with suppress(OSError, AttributeError):  # there is no such library, or it is too old
        cuda, nvml = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvidia-ml.so.1")
        # The two libraries number the cards differently, so one is found by its place on the bus.
        if not (
            cuda.cuDeviceGet(byref(card), gpu)
            or cuda.cuDeviceGetPCIBusId(bus, len(bus), card)
            or nvml.nvmlInit_v2()
            or nvml.nvmlDeviceGetHandleByPciBusId_v2(bus, byref(handle))
        ):
            nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle, byref(count), None)  # only counts
    return count.value
