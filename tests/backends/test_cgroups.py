"""Limits on memory and cores, in the files that the kernel's documentation describes."""

import os

import pytest

from ibpbench.backends.machine import cgroups, hardware, memory

V1_UNLIMITED = 9223372036854771712
LAYOUTS = {
    "a Slurm job in version 2, limited by its parent": (
        "0::/job/step\n",
        {
            "job/memory.max": 1000,
            "job/memory.current": 700,
            "job/memory.stat": "anon 400\nfile 300\nshmem 100\nactive_file 50\ninactive_file 150",
            "job/cpu.max": "250000 100000",
            "job/step/memory.max": "max",
            "job/step/memory.current": 10,
            "job/step/cpu.max": "max 100000",
        },
    ),
    "a container in version 1, whose group is mounted as the root": (
        "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n",
        {
            "memory/memory.limit_in_bytes": 1000,
            "memory/memory.usage_in_bytes": 700,
            "memory/memory.stat": "total_active_file 50\ntotal_inactive_file 150",
            "cpu,cpuacct/cpu.cfs_quota_us": 250000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.fixture
def confine(tmp_path, monkeypatch):
    def write(membership, files):
        for name, contents in (files | {"cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(contents))
        cgroups._memory_limits.cache_clear()

    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "_MOUNTS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    yield write
    cgroups._memory_limits.cache_clear()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limit_holds_and_cached_files_are_free(confine, layout):
    confine(*LAYOUTS[layout])
    assert (memory.free_host_bytes(), hardware.usable_cores()) == (500, 3)


def test_without_a_limit_the_machine_decides(confine):
    assert hardware.usable_cores() == 8  # with no cgroups at all
    files = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000, "memory/memory.stat": ""}
    files |= {"memory/memory.limit_in_bytes": V1_UNLIMITED, "memory/memory.usage_in_bytes": 1}
    confine("4:memory:/\n1:cpu:/\n", files)
    assert hardware.usable_cores() == 8
    assert 0 < memory.free_host_bytes() < V1_UNLIMITED // 2
