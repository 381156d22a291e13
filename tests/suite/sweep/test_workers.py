"""`--workers`: a sweep in local processes."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from ibpbench.backends.machine import memory
from ibpbench.datasets.load import load_splits
from ibpbench.errors import UnavailableError
from ibpbench.suite.executor.worker import Worker
from ibpbench.suite.runs.store import read_records
from ibpbench.suite.sweep import driver
from ibpbench.suite.sweep.spec.data import split_for_sweep
from ibpbench.suite.sweep.spec.run_spec import RunSpec
from ibpbench.suite.sweep.worker import preflight
from ibpbench.suite.sweep.worker.job import perform
from ibpbench.suite.sweep.worker.preflight import footprint, require_feasible
from tests.suite.executor.tasks import die
from tests.suite.sweep.commands import (
    LONG,
    PATIENCE,
    TINY,
    checkpoints,
    outcome,
    sweep,
    sweep_process,
    wait_until,
)


def workers_of(pid=None):
    """Those that are alive, and not the libraries' own helper processes."""
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.NoSuchProcess):
            found += [child] * ("--process-name" in child.cmdline())
    return found


def test_a_killed_worker_fails_one_run_and_the_results_equal_a_serial_sweeps(out, monkeypatch):
    def deadly(job, worker, context):
        return perform(job, worker, context) if job.spec.seed else die(worker, context)

    flags = f"{TINY} --seeds 3"
    with monkeypatch.context() as patch:
        patch.setattr(driver, "perform", deadly)
        status, printed, _ = sweep(f"{flags} --workers 2", out)
    assert status == 1
    assert "SIGKILL" in printed
    succeeded = [record for record in read_records(out) if record.status != "failed"]
    assert len(succeeded) == 2
    assert all("shared by 2 workers" in record.environment.hardware for record in succeeded)
    assert all(record.environment.contended for record in succeeded)
    assert not workers_of()
    assert sweep(flags, out).status == sweep(flags, out.with_name("serial")).status == 0
    assert outcome(out) == outcome(out.with_name("serial"))


@pytest.mark.parametrize(("send", "fault"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)])
def test_workers_end_with_their_sweep(out, send, fault):
    flags = f"{LONG} --epochs 1000000 --seeds 2 --workers 2 --checkpoint-seconds 0.1"
    with sweep_process(flags, out) as child:
        wait_until(lambda: checkpoints(out))  # the second worker may still be starting
        assert len(workers_of(child.pid)) == 2
        send(child.pid, fault)
        printed, said = child.communicate(timeout=PATIENCE)  # once no worker holds the pipes
    assert "Traceback" not in printed + said
    assert child.returncode == (130 if fault == signal.SIGINT else -fault)


def test_each_further_worker_needs_room_for_its_run_and_for_itself(monkeypatch):
    data = split_for_sweep(*load_splits("synthetic", limit=8))
    specs = [RunSpec.from_settings({"backend": "numpy", "seed": seed}) for seed in range(3)]
    needed = 3 * sum(footprint(specs[0], data.train)) + 2 * 10**8
    monkeypatch.setattr(preflight, "own_host_bytes", lambda: 10**8)
    monkeypatch.setattr(memory, "free_host_bytes", lambda: needed)
    require_feasible(Worker(data, workers=3), specs)
    monkeypatch.setattr(memory, "free_host_bytes", lambda: needed - 1)
    with pytest.raises(UnavailableError, match="use fewer --workers"):
        require_feasible(Worker(data, workers=3), specs)


def test_workers_that_cannot_fit_are_refused_before_they_start(out, monkeypatch):
    monkeypatch.setattr("ibpbench.suite.executor.processes.ProcessExecutor.start", None)
    too_many = psutil.virtual_memory().total // (4 * 10**8) + 1  # no run's estimate is smaller
    status, _, said = sweep(f"{TINY} --seeds {too_many} --workers 1000000", out)
    assert status == 2
    assert f"in {too_many:,} processes at once needs" in said
    assert not workers_of()
