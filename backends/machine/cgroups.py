"""The limits that Linux's control groups set on this process, as in a container or a Slurm job."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNTS = Path("/sys/fs/cgroup")
# For each version of cgroups: the files of the limit and of the use, and the statistic of the use
# that is only cached files, which the kernel drops before it kills.
_MEMORY = [
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
]
_MemoryFiles = tuple[str, str, tuple[str, str]]
_NO_LIMIT = 2**62  # version 1 writes a number above this
_CPU = [("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")]  # a quota, and then its period


def free_bytes() -> float:
    """The memory that is left under the tightest limit, which is infinite if there is none."""
    free = math.inf
    for group, (limit_file, use_file, cached) in _memory_limits():
        with suppress(OSError, ValueError):  # the limit was lifted
            limit, used = map(int, _words(group, limit_file, use_file))
            words = _words(group, "memory.stat")
            statistics = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            free = min(free, limit - used + sum(statistics.get(name, 0) for name in cached))
    return max(0, free)


def cores() -> float:
    """The cores' worth of time that the tightest quota allows, or infinity."""
    allowed = math.inf
    for group in _groups("cpu"):
        for files in _CPU:
            with suppress(OSError, ValueError):
                quota, period = map(int, _words(group, *files))
                allowed = min(allowed, quota / period if quota > 0 else math.inf)
    return allowed


@cache
def _memory_limits() -> list[tuple[Path, _MemoryFiles]]:
    """The groups that limit memory. Looking at all of them would slow every small call."""
    found = []
    for group, files in product(_groups("memory"), _MEMORY):
        with suppress(OSError, ValueError):  # another version's files, or the limit "max"
            if int((group / files[0]).read_text()) < _NO_LIMIT:
                found.append((group, files))
    return found


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's groups and of all their parents, whose limits hold too.

    Some may not exist, since a container has its own group mounted as the root.
    """
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = PurePosixPath(name.lstrip("/"))
                yield from (_MOUNTS / controllers / each for each in (group, *group.parents))


def _words(group: Path, *files: str) -> list[str]:
    return [word for file in files for word in (group / file).read_text().split()]
