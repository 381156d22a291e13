"""Describing the processor and the part of it that a backend uses, to label timings with."""

import functools
import math
import os
from collections.abc import Iterable
from typing import Any

import psutil

from ibpbench.backends.machine import cgroups
from ibpbench.text import counted


def describe_processor(threads: int) -> str:
    """Such as "Brand, 8 cores", "Brand, 2 of 8 cores" or "Brand, 1 thread on 8 cores"."""
    usable, total = usable_cores(), psutil.cpu_count() or 1
    share = counted(total, "core") if usable == total else f"{usable} of {total} cores"
    if threads != usable:
        share = f"{counted(threads, 'thread')} on {share}"
    return f"{_processor().get('brand_raw', _processor()['arch'])}, {share}"


def allowed_cores() -> list[int]:
    """The logical cores that this process may run on."""
    can_pin = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0) if can_pin else range(psutil.cpu_count() or 1))


def usable_cores() -> int:
    """How many cores this process can keep busy: those allowed, or fewer under a cgroup's quota."""
    return math.ceil(min(len(allowed_cores()), cgroups.cores()))


def threads_asked(variables: Iterable[str]) -> int:
    """The thread count in the first of the environment `variables` that sets one.

    If none does, it is the number of allowed cores, since the libraries know of no quota.
    """
    for name in variables:
        count = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP takes a list
        if count.isdecimal() and int(count):
            return int(count)
    return len(allowed_cores())


def processor_has_bfloat16() -> bool:
    """Whether it has x86's or Arm's instructions for products in bfloat16."""
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(_processor().get("flags", ()))


@functools.cache
def _processor() -> dict[str, Any]:
    import cpuinfo  # slow to import and to ask

    return dict(cpuinfo.get_cpu_info())
