"""Cutting work into blocks, and refusing work that cannot fit."""

import ctypes
import gc
import sys

import psutil

from ibpbench.backends.machine import cgroups
from ibpbench.errors import UnavailableError
from ibpbench.text import grouped


def blocks(total: int, size: int) -> list[slice]:
    """Consecutive slices of at most `size` that cover range(total)."""
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def free_host_bytes() -> int:
    """The main memory that can be taken without swapping, and within any cgroup's limit."""
    return int(min(psutil.virtual_memory().available, cgroups.free_bytes()))


def resident_bytes() -> int:
    """The main memory that this process holds, as Dask counts it."""
    return psutil.Process().memory_info().rss


def own_host_bytes() -> int:
    """The main memory that this process holds and shares with no other."""
    return psutil.Process().memory_full_info().uss


def return_freed_memory() -> None:
    """Give the system what glibc's malloc keeps of freed arrays. Larger ones cannot reuse it."""
    gc.collect(0)  # JAX lets go of NumPy's arrays only at a collection
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def require_memory(needed: float, task: str, remedy: str, *, free: int | None = None) -> None:
    """Refuse `task` if it needs more bytes than are `free` (by default, in main memory)."""
    free = free_host_bytes() if free is None else free
    if needed > free:
        raise UnavailableError(
            f"{task} needs {format_bytes(needed)} of memory, and {format_bytes(free)} is free: "
            f"{remedy}"
        )


def format_bytes(count: float) -> str:
    """A number of bytes, however large, in decimal megabytes or gigabytes."""
    if count >= 1e18:  # it may be too large for a float
        return f"{grouped(int(count) // 10**9)} GB"
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
