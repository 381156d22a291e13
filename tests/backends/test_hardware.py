import os

import psutil
import pytest
import torch

import ibpbench as ib
from ibpbench.backends.machine import hardware

VARIABLES = ["NPROC", "PJRT_NPROC"] + [f"{x}_NUM_THREADS" for x in ("OMP", "GOTO", "OPENBLAS")]


@pytest.fixture
def described(monkeypatch):
    """What a backend says of a processor with 8 cores, of which `usable` are allowed."""

    def describe(name, usable, **variables):
        monkeypatch.setattr(hardware, "_processor", lambda: {"arch": "Chip"})
        monkeypatch.setattr(psutil, "cpu_count", lambda: 8)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(usable)), raising=False)
        for variable in VARIABLES:
            monkeypatch.setenv(variable, variables.get(variable, ""))
        return ib.get_backend(name).runtime.hardware()

    return describe


@pytest.mark.parametrize(
    ("name", "usable", "variables", "expected"),
    [
        ("jax", 8, {"OMP_NUM_THREADS": "1"}, "8 cores"),
        ("jax", 1, {}, "1 of 8 cores"),
        ("jax", 2, {"NPROC": "3"}, "3 threads on 2 of 8 cores"),
        ("numpy", 8, {"OMP_NUM_THREADS": "1"}, "1 thread on 8 cores"),
        ("numpy", 8, {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "4"}, "4 threads on 8 cores"),
        ("numpy", 8, {"OMP_NUM_THREADS": "2,1"}, "2 threads on 8 cores"),
        ("numpy", 2, {"OMP_NUM_THREADS": "4"}, "2 of 8 cores"),
        ("numpy", 8, {"OMP_NUM_THREADS": "many"}, "8 cores"),
    ],
)
def test_each_library_has_its_own_limits(described, name, usable, variables, expected, monkeypatch):
    built = {"Build Dependencies": {"blas": {"name": "scipy-openblas"}}}
    monkeypatch.setattr("numpy.show_config", lambda mode: built)
    assert described(name, usable, **variables) == f"Chip, {expected}"


def test_torch_is_asked_each_time(described):
    before = torch.get_num_threads()
    try:
        for threads, expected in (2, "2 threads on 8 cores"), (1, "1 thread on 8 cores"):
            torch.set_num_threads(threads)
            assert described("torch", 8) == f"Chip, {expected}"
    finally:
        torch.set_num_threads(before)
