"""Runs that will be compared are interleaved, and each records whether it had its device."""

import itertools
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from ibpbench.suite.runs.store import read_records
from ibpbench.suite.sweep.progress import Progress
from ibpbench.suite.sweep.worker import contention
from ibpbench.suite.sweep.worker.contention import Clocks, Watch
from tests.suite.sweep.commands import TINY, interrupt, sweep


@pytest.fixture
def machine(monkeypatch):
    """A machine on which `seconds` pass between readings, and we and `others` keep cores busy."""

    def pretend(*, others, cores=2, seconds=10):
        times = itertools.count(0, seconds)
        readings = (Clocks(t, own=t, idle=(cores - 1 - others) * t) for t in times)
        monkeypatch.setattr(contention, "allowed_cores", lambda: list(range(cores)))
        monkeypatch.setattr(contention, "read_clocks", lambda _: next(readings))

    return pretend


@pytest.mark.parametrize(
    ("state", "verdict"),
    [
        ({"others": 0.02}, False),
        ({"others": 0.2}, True),
        ({"others": 0.2, "cores": 64}, False),
        ({"others": 1, "cores": 64}, True),
        ({"others": 0, "seconds": 0.01}, None),
        ({"others": 1, "seconds": 0.05}, True),
    ],
)
def test_the_verdict_follows_what_others_took(machine, state, verdict):
    machine(**state)
    assert Watch("cpu").contended() is verdict


def test_a_real_load_is_seen(monkeypatch):
    monkeypatch.setattr(contention, "_MOST_SPARE_CORES", 0.01)  # it may get little of a core
    code = "print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as load:
        try:
            load.stdout.readline()
            watch = Watch("cpu")
            time.sleep(0.5)
            assert watch.contended()
        finally:
            load.kill()


@pytest.mark.parametrize(("counts", "verdict"), [((1, 1), False), ((1, 2), True), ((0, 0), None)])
def test_a_gpu_is_contended_if_another_process_holds_it(machine, monkeypatch, counts, verdict):
    def count_processes(handle, count, _):
        count._obj.value = next(left) if handle.value == 1 else 9

    driver = SimpleNamespace(
        cuDeviceGet=lambda card, gpu: setattr(card._obj, "value", gpu),
        cuDeviceGetPCIBusId=lambda bus, _, card: setattr(bus, "value", b"%d" % card.value),
        nvmlInit_v2=lambda: 0,
        nvmlDeviceGetHandleByPciBusId_v2=lambda bus, h: setattr(h._obj, "value", int(bus.value)),
        nvmlDeviceGetComputeRunningProcesses_v3=count_processes,
    )
    left = iter(counts)
    monkeypatch.setattr(contention.ctypes, "CDLL", lambda _: driver)
    machine(others=3, cores=16)
    assert Watch("cuda:1").contended() is verdict


@pytest.mark.parametrize(("before", "after"), [(0, 0), (1, 0), (0, 1)])
def test_a_resumed_run_is_contended_if_any_part_was(machine, out, monkeypatch, before, after):
    machine(others=before)
    interrupt(TINY, out, monkeypatch, after=0.5)
    machine(others=after)
    assert "resuming" in sweep(TINY, out).err
    assert read_records(out)[0].environment.contended is bool(before or after)


def test_a_load_for_half_of_a_sweep_falls_on_every_method_alike(machine, out, monkeypatch):
    finished = []

    def finish(self, job, record):
        finished.append((record.settings["width"], record.settings["eps"]))
        machine(others=len(finished) < 4)

    machine(others=1)
    monkeypatch.setattr(Progress, "finish", finish)
    sweep(f"{TINY} --width 8 4 --eps 0 0.01 --seeds 2", out)
    assert finished == [(8, 0), (8, 0.01), (4, 0), (4, 0.01)] * 2
    assert all(r.environment.contended is (r.settings["seed"] == 0) for r in read_records(out))
