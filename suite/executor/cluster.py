"""Running tasks on a Dask cluster, whose machines need share no disk with this one.

A task is cut into legs, each of which is one Dask task that runs from one checkpoint to the next.
A leg is sent the task's files and sends back those that changed, so only one leg's work is lost
when a worker dies or the command is interrupted.
"""

import ctypes
import importlib
import os
import platform
import tempfile
import threading
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ibpbench import __version__
from ibpbench.errors import InputError, UnavailableError
from ibpbench.extras import import_extra
from ibpbench.suite.executor.interface import (
    Answer,
    Choice,
    Context,
    Ended,
    OnProgress,
    Task,
    WorkerDiedError,
)
from ibpbench.suite.executor.worker import Worker
from ibpbench.suite.files import replacing
from ibpbench.suite.progress import say

_QUEUED = 8  # tasks beyond one for each worker: a queue is what makes an adaptive cluster grow
_ONE_AT_A_TIME = threading.Lock()  # a framework's precision settings belong to its whole process
_RUNNING = "ibpbench-running"  # in the scheduler's metadata: the leg that each worker last began
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's parameters of `mallopt`


class _Pause(BaseException):
    """Ends a leg just after a checkpoint."""


class _Leg(NamedTuple):
    changes: dict[str, bytes | None]  # by the file's name, with None for one that was removed
    paused_at: float | None  # the share of the task that is done, unless all of it is
    result: Any


class ClusterExecutor:
    """An `Executor` on the Dask scheduler at `address`. It connects on first use."""

    def __init__(self, data: object, address: str) -> None:
        self._dask: Any = import_extra("distributed", "cluster", "--scheduler")
        self._data, self._address = data, address
        self._client: Any = None
        self._worker: Any = None  # a future, which holds the data
        self._legs: dict[Any, Task] = {}
        self._is_waiting = False

    def ask(
        self, question: Callable[[Worker[Any], Sequence[Choice]], Answer], choices: Sequence[Choice]
    ) -> Answer:
        future = self._submit("question", question, choices)
        try:
            return future.result()
        except InputError as error:
            raise type(error)(f"on the cluster, {error}") from None
        except Exception as error:
            raise UnavailableError(
                f"the cluster cannot do this work ({error!r}): install ibpbench {__version__} "
                "for the scheduler and every worker"
            ) from error

    def has_room(self) -> bool:
        return len(self._legs) < _QUEUED or len(self._legs) < _QUEUED + self._worker_count()

    def start(self, task: Task) -> None:
        self._legs[self._submit(task.key, _run_leg, task, _read_files(task.folder))] = task

    def collect(self, on_progress: OnProgress) -> list[Ended]:
        if not self._legs:
            return []
        with self._client.as_current(), suppress(TimeoutError, self._dask.CancelledError):
            self._dask.wait(list(self._legs), timeout=1, return_when="FIRST_COMPLETED")
        done = [future for future in self._legs if future.done()]
        if self._client.status != "running" or any(future.cancelled() for future in done):
            raise self._lost()
        if not done:
            self._say_if_waiting()
        ended = [self._receive(future, self._legs.pop(future), on_progress) for future in done]
        return list(filter(None, ended))

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
        self._client = None
        self._legs.clear()

    def _connect(self) -> None:
        try:
            self._client = self._dask.Client(self._address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UnavailableError(
                f"cannot reach a Dask scheduler at {self._address} ({error}): check the address"
            ) from error
        self._say_if_waiting()
        # As a task, and not scattered, the data outlives its workers and reaches later ones.
        self._worker = self._send("data", _make_worker, Worker(self._data), __version__)

    def _say_if_waiting(self) -> None:
        was_waiting, self._is_waiting = self._is_waiting, not self._worker_count()
        if self._is_waiting and not was_waiting:
            say(f"Waiting for a worker to join {self._address}.")

    def _worker_count(self) -> int:
        try:
            return len(self._client.nthreads())
        except (OSError, RuntimeError) as error:
            raise self._lost() from error

    def _submit(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """The future of `function(worker, *arguments)`."""
        if self._client is None:
            self._connect()
        return self._send(name, _call, function, self._worker, *arguments)

    def _send(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(function, *arguments, key=f"{name}-{uuid.uuid4().hex}")

    def _receive(self, future: Any, task: Task, on_progress: OnProgress) -> Ended | None:
        """Save what a leg sent back, and send off the next if there is one."""
        try:
            leg = future.result()
            _write_files(task.folder, leg.changes)
        except self._dask.CancelledError as error:
            raise self._lost() from error
        except self._dask.KilledWorker as error:
            if not self._was_only_queued(future, error):
                return Ended(task.key, error=WorkerDiedError("every worker that tried it died"))
        except Exception as error:  # whatever it is, the other tasks must go on
            return Ended(task.key, error=error)
        else:
            if leg.paused_at is None:
                return Ended(task.key, leg.result)
            on_progress(task.key, leg.paused_at)
        self.start(task)
        return None

    def _was_only_queued(self, future: Any, error: Any) -> bool:
        """Whether the worker died under another leg. Dask blames all that were assigned to it."""
        try:
            running = self._client.get_metadata([_RUNNING, error.last_worker.address], None)
        except (OSError, RuntimeError) as lost:
            raise self._lost() from lost
        return error.task == future.key and running not in (None, future.key)

    def _lost(self) -> UnavailableError:
        return UnavailableError(
            f"lost the scheduler at {self._address}: repeat the command to resume"
        )


def _read_files(folder: Path | None) -> dict[str, bytes]:
    return {p.name: p.read_bytes() for p in folder.glob("*") if p.is_file()} if folder else {}


def _write_files(folder: Path | None, changes: Mapping[str, bytes | None]) -> None:
    if folder is None:
        return
    for name, contents in changes.items():
        if contents is None:
            (folder / name).unlink(missing_ok=True)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name) as temporary:
                temporary.write_bytes(contents)


def _make_worker(worker: Worker[Any], version: str) -> Worker[Any]:
    if version != __version__:
        raise UnavailableError(f"a worker has ibpbench {__version__}: install {version} there")
    return worker


def _call(function: Callable[..., Answer], worker: Worker[Any], *arguments: Any) -> Answer:
    memory = importlib.import_module("distributed").get_worker().memory_manager
    share = importlib.import_module("dask").config.get("distributed.worker.memory.terminate")
    limit = int(share * memory.memory_limit) if share and memory.memory_limit else None
    _keep_freed_memory()
    with _ONE_AT_A_TIME:
        return function(replace(worker, memory_limit=limit), *arguments)


def _keep_freed_memory() -> None:
    """Undo the nanny's MALLOC_TRIM_THRESHOLD_, under which each new array costs page faults.

    These two thresholds are the ones to which glibc would otherwise rise by itself.
    """
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == "65536" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def _run_leg(worker: Worker[Any], task: Task, before: dict[str, bytes]) -> _Leg:
    dask, shares = importlib.import_module("distributed"), [0.0]
    host = dask.get_worker()
    dask.get_client().set_metadata([_RUNNING, host.address], host.get_current_task())
    # In the worker's own space, which Dask clears after a crash.
    with tempfile.TemporaryDirectory(dir=host.local_directory) as scratch:
        folder = task.folder and Path(scratch, task.folder.name)
        _write_files(folder, before)
        try:
            result, paused_at = task.function(worker, Context(folder, shares.append, _pause)), None
        except _Pause:
            result, paused_at = None, shares[-1]
        after = _read_files(folder)
    changed = [name for name in after | before if after.get(name) != before.get(name)]
    return _Leg({name: after.get(name) for name in changed}, paused_at, result)


def _pause() -> None:
    raise _Pause
