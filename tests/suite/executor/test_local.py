"""Tasks in this process and in others."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest

from ibpbench.backends.machine import cards, cgroups
from ibpbench.errors import InputError
from ibpbench.suite.executor import worker as module
from ibpbench.suite.executor.choice import executor_for
from ibpbench.suite.executor.interface import Task, WorkerDiedError
from ibpbench.suite.executor.processes import core_share
from ibpbench.suite.executor.worker import Worker, jax_variables
from tests.suite.executor.tasks import add_up, die, hang, on, refuse, run_all, whereabouts
from tests.suite.sweep.commands import wait_until


@pytest.mark.parametrize("workers", [None, 2])
def test_any_task_runs_even_off_the_main_thread(workers, tmp_path):
    (tmp_path / "partial").write_text("2 100")
    tasks = [
        Task("new", add_up, tmp_path / "new"),
        Task("refused", refuse),
        Task("resumed", add_up, tmp_path),
        Task("closure", lambda worker, _: (max(worker.data), tmp_path.name)),
    ]
    executor, shares = executor_for([1, 2, 3, 4], workers, None), {"new": [], "resumed": []}
    with ThreadPoolExecutor(1) as thread:
        ended = thread.submit(run_all, executor, tasks, lambda k, s: shares[k].append(s)).result()
    assert isinstance(ended.pop("refused").error, InputError)
    results = {key: each.result for key, each in ended.items()}
    assert results == {"new": 10, "resumed": 107, "closure": (4, tmp_path.name)}
    assert shares == {"new": [0.25, 0.5, 0.75, 1], "resumed": [0.75, 1]}


def test_a_worker_that_dies_fails_its_own_task_and_is_replaced():
    with closing(executor_for(None, 2, None)) as executor:
        with pytest.raises(WorkerDiedError, match="SIGKILL"):
            executor.ask(die, on("cpu", "cpu"))
        ended = run_all(executor, [Task("dies", die), *(Task(k, whereabouts) for k in "abc")])
    assert isinstance(ended.pop("dies").error, WorkerDiedError)
    assert [each.result.workers for each in ended.values()] == [2] * 3


def test_closing_kills_a_busy_worker_and_one_that_is_still_being_sent_its_data():
    pids = []
    with closing(executor_for(np.zeros(10**6), 2, None)) as executor:
        executor.start(Task("busy", hang))
        wait_until(lambda: executor.collect(lambda _, pid: pids.append(pid)) or pids)
        before = set(psutil.Process().children())
        executor.start(Task("starting", hang))
        (starting,) = set(psutil.Process().children()) - before
    assert not psutil.pid_exists(pids[0])
    assert not starting.is_running()


def test_a_worker_that_has_grown_is_kept():
    """loky by itself restarts one that has gained 300 MB, at a check that it makes each second."""

    def grow(worker, choices):
        from joblib.externals.loky import process_executor

        process_executor._MEMORY_LEAK_CHECK_DELAY = 0
        worker.data.append(np.ones(4 * 10**7))
        return whereabouts(worker, choices)

    with closing(executor_for([], 10**6, None)) as executor:
        seen = [executor.ask(ask, on("cpu")) for ask in (whereabouts, grow, whereabouts)]
    assert seen[0] == seen[1] == seen[2]
    assert seen[0].workers == 1  # there is only one task to come


def test_cores_are_shared_out(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 5, 8, 9}, raising=False)
    assert [core_share(rank, 2) for rank in range(2)] == [[2, 3], [5, 8, 9]]
    assert [core_share(rank, 7) for rank in range(7)] == [[2], [2], [3], [5], [5], [8], [9]]


@pytest.mark.parametrize(
    ("gpus", "device", "expected"),
    [
        (2, "cuda", [("cuda", 2), ("cuda:1", 1), ("cuda", 2)]),
        (1, "cuda", [("cuda", 3)] * 3),
        (2, "cuda:1", [("cuda:1", 3)] * 3),
    ],
)
def test_gpus_are_taken_in_turn(monkeypatch, gpus, device, expected):
    monkeypatch.setattr(cards, "count", lambda: gpus)
    monkeypatch.setattr(module, "cached_backend", lambda name, device, dtype: device)
    (choice,), workers = on(device), [Worker(None, rank, 3) for rank in range(3)]
    assert [(each.backend(choice), each.sharers(choice)) for each in workers] == expected


def test_jax_opens_only_a_workers_own_gpu(monkeypatch):
    monkeypatch.setattr(cards, "count", lambda: 3)
    for devices, opened in (["cuda"], "0120"), (["auto", "cpu"], "0120"), (["cuda:2"], "2222"):
        found = [jax_variables(on(*devices), rank) for rank in range(4)]
        assert found == [{"JAX_CUDA_VISIBLE_DEVICES": gpu} for gpu in opened]
    assert jax_variables(on("cpu") + on("cuda", backend="torch"), 1) == {"JAX_PLATFORMS": "cpu"}


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
def test_a_workers_gpu_and_threads_reach_it_and_nothing_else(monkeypatch):
    def limits(worker, _):
        import jax

        worker.backend(*on("cpu"))
        return jax.config.read("jax_cuda_visible_devices"), os.environ["OMP_NUM_THREADS"]

    monkeypatch.setattr(cards, "count", lambda: 3)
    monkeypatch.setattr(cgroups, "cores", lambda: 1)
    monkeypatch.delenv("OMP_NUM_THREADS")
    before = dict(os.environ)
    with closing(executor_for(None, 2, None)) as executor:
        assert executor.ask(limits, on("cuda:2")) == ("2", "1")
    assert os.environ == before
