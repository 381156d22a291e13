"""`--scheduler`: a real scheduler and two real workers, on loopback."""

import json
import os
import platform
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from ibpbench.errors import InputError
from ibpbench.suite.executor.choice import executor_for
from ibpbench.suite.executor.interface import Task, WorkerDiedError
from ibpbench.suite.runs.store import read_records
from ibpbench.suite.sweep.progress import Progress
from ibpbench.suite.training.imported import ImportedObjective
from tests.suite.executor.tasks import add_up, die, refuse, run_all
from tests.suite.sweep.commands import (
    TINY,
    checkpoints,
    outcome,
    process,
    sweep,
    wait_until,
)

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")

LOOPBACK = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


class Cluster(NamedTuple):
    client: distributed.Client
    scheduler: subprocess.Popen
    workers: dict[str, subprocess.Popen]


@pytest.fixture
def cluster(tmp_path):
    """It works in a folder of its own, where the sweep's relative paths mean nothing."""
    home = tmp_path / "elsewhere"
    home.mkdir()
    quiet = {"cwd": home, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    contact = "--scheduler-file", home / "scheduler.json"
    with ExitStack() as stack:

        def start(*words):
            return stack.enter_context(process("dask", *words, *LOOPBACK, *contact, **quiet))

        scheduler = start("scheduler", "--port", 0)
        alone = "--no-nanny", "--nthreads", 1, "--local-directory", home
        workers = {name: start("worker", "--name", name, *alone) for name in ("one", "two")}
        address = wait_until(lambda: _address(contact[1]))
        client = stack.enter_context(distributed.Client(address, set_as_default=False))
        wait_until(lambda: len(client.nthreads()) == 2)
        known = client.scheduler_info()["workers"]
        yield Cluster(client, scheduler, {at: workers[known[at]["name"]] for at in known})


def _address(path):
    try:
        return json.loads(path.read_text())["address"]
    except (OSError, ValueError):
        return None


def test_a_cluster_equals_a_serial_sweep_whatever_dies(cluster, tmp_path, monkeypatch):
    flags, out = f"{TINY} --eps 0 0.01 --seeds 2 --epochs 6 --momentum 0.5", tmp_path / "out"
    remote = f"--checkpoint-seconds 0 --scheduler {cluster.client.scheduler.address} --out out"
    killed = []

    def kill_a_busy_worker(self, job, share):
        for address, worker in cluster.workers.items():
            if share > 0.3 and not killed:
                worker.send_signal(signal.SIGSTOP)  # or it might finish what it is seen to have
                busy = cluster.client.processing()[address]
                worker.send_signal(signal.SIGKILL if busy else signal.SIGCONT)
                killed.extend(busy)

    monkeypatch.setattr(Progress, "advance", kill_a_busy_worker)
    assert sweep(f"{flags} {remote}").status == 0
    assert killed
    assert len(cluster.client.nthreads()) == 1
    sweep(flags, tmp_path / "serial")
    assert outcome(out) == outcome(tmp_path / "serial")

    assert sweep(f"{flags} {remote} --eval-eps 0.02").status == 0
    assert all(record.settings["eval_eps"] == [0.01, 0.02] for record in read_records(out))

    # The workers cannot see this file. They would take seconds to load a framework to train by it.
    Path("ideas.py").write_text("def idea(batch): return batch + 1")
    objective = ImportedObjective.from_path("ideas.py:idea").with_settings({})
    with closing(executor_for(objective, None, cluster.client.scheduler.address)) as executor:
        assert executor.ask(lambda worker, _: worker.data(1), []) == 2

    flags += " --seeds 3 --eval-eps 0.01 0.02"
    with monkeypatch.context() as patch, dask.config.set({"distributed.comm.timeouts.connect": 1}):
        patch.setattr(Progress, "advance", lambda *_: cluster.scheduler.kill())
        status, _, said = sweep(f"{flags} {remote}")
    assert status == 2
    assert "lost the scheduler" in said
    assert checkpoints(out)
    assert "resuming after epoch" in sweep(flags, out).err
    sweep(flags, tmp_path / "serial")
    assert outcome(out) == outcome(tmp_path / "serial")
    assert not (tmp_path / "elsewhere/out").exists()


@pytest.fixture
def _with_no_second_try(monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")


@pytest.mark.usefixtures("_with_no_second_try")
def test_any_task_runs_with_its_files_and_one_that_kills_its_worker_fails_alone(cluster, tmp_path):
    def deadly(worker, context):
        wait_until(lambda: distributed.get_worker().state.ready)  # others are queued here
        die(worker, context)

    address, shares = cluster.client.scheduler.address, []
    (tmp_path / "0").mkdir()
    (tmp_path / "0/partial").write_text("1 100")
    sums = [Task(str(k), add_up, tmp_path / str(k)) for k in range(6)]
    tasks = [Task("deadly", deadly), Task("refused", refuse), *sums]
    ended = run_all(executor_for([1, 2], None, address), tasks, lambda *news: shares.append(news))
    assert isinstance(ended["deadly"].error, WorkerDiedError)
    assert isinstance(ended["refused"].error, InputError)
    assert [ended[task.key].result for task in sums] == [102, 3, 3, 3, 3, 3]
    assert [share for key, share in shares if key == "1"] == [0.5, 1]
    assert {path.name: path.read_text() for path in tmp_path.glob("0/*")} == {"total": "102"}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the threshold is glibc's")
def test_a_nannys_worker_heeds_its_limit_and_reuses_freed_memory(out):
    def page_faults(*_):
        def faults():
            return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt

        bytes(bytearray(2**20))
        before = faults()
        for _ in range(100):
            bytes(bytearray(2**20))
        return faults() - before

    resource = pytest.importorskip("resource")
    options = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": "1GB", "host": "127.0.0.1"}
    with (
        mock.patch.dict(os.environ),  # the nanny sets variables in this process too
        distributed.LocalCluster(dashboard_address=None, **options) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        by_default = client.submit(page_faults).result()
        with closing(executor_for(None, None, local.scheduler_address)) as executor:
            assert executor.ask(page_faults, []) < by_default / 10
        flags = f"{TINY} --width 2000000 --scheduler {local.scheduler_address}"
        status, _, said = sweep(flags, out)
    assert status == 2
    assert "--memory-limit" in said


def test_an_address_with_no_scheduler_is_refused(out):
    with socket.socket() as ours, dask.config.set({"distributed.comm.timeouts.connect": 0.1}):
        ours.bind(("127.0.0.1", 0))
        status, _, said = sweep(f"{TINY} --scheduler 127.0.0.1:{ours.getsockname()[1]}", out)
    assert status == 2
    assert "cannot reach a Dask scheduler" in said


def test_without_dask_the_extra_is_named(out, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    status, _, said = sweep(f"{TINY} --scheduler 127.0.0.1:0", out)
    assert status == 2
    assert "-m pip install 'dask[distributed]>=" in said
