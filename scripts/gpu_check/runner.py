"""Running a stage's jobs within its time, and writing down what they print as it comes."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from scripts.gpu_check.jobs import ROOT, Job, Setup
from scripts.gpu_check.stages import STAGES

STAGE_SECONDS = 450

_CHILD = "import pickle, sys; pickle.load(sys.stdin.buffer)()"
_DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    "XLA_FLAGS": "",  # or else the tests would turn XLA's optimisation off
    "JAX_COMPILATION_CACHE_DIR": str(ROOT / "runs" / "jax-cache"),
}


class Outcome(NamedTuple):
    """How a job ended. `status` is None if it ran out of time."""

    status: int | None
    seconds: float

    @property
    def passed(self) -> bool:
        return self.status == 0

    def __str__(self) -> str:
        failure = "OUT OF TIME" if self.status is None else f"FAILED with status {self.status}"
        return f"{'ok' if self.passed else failure} after {self.seconds:.0f} s"


class Report:
    """Two files in `folder` that are only ever added to: report.txt and runs.zip."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._turn = folder, threading.Lock()

    def write(self, source: str, text: str) -> None:
        """Print a line, and save it at once."""
        line = f"[{source}] {text.rstrip()}"
        with self._turn, (self._folder / "report.txt").open("a", encoding="utf-8") as file:
            print(line, file=file)
            print(line, flush=True)

    def keep_runs(self, stage: str, scratch: Path) -> None:
        """Add the runs that were saved under `scratch`, without their weights."""
        prefix = Path(f"{stage}-{time.strftime('%Y%m%d-%H%M%S')}")
        for path in sorted(scratch.rglob("*.run.json")):
            with zipfile.ZipFile(self._folder / "runs.zip", "a", zipfile.ZIP_DEFLATED) as archive:
                archive.write(path, prefix / path.relative_to(scratch))


def run_stage(
    stage: str, backends: Sequence[str], report: Report, *, rehearsal: bool
) -> dict[str, Outcome]:
    """The outcome of each job of `stage`."""
    end = time.monotonic() + STAGE_SECONDS
    started: list[subprocess.Popen[bytes]] = []

    def run(job: Job) -> Outcome:
        start, source = time.monotonic(), f"{stage}: {job.name}"
        if (seconds := min(end - start, plan.share * STAGE_SECONDS)) <= 0:
            return Outcome(None, 0)
        started.append(process := _start(job))
        copier = threading.Thread(target=_copy_lines, args=(process, source, report), daemon=True)
        copier.start()
        status = None
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(seconds)
        _stop(process)
        copier.join(5)  # a process that has left the group may hold the pipe open
        outcome = Outcome(status, time.monotonic() - start)
        report.write(source, str(outcome))
        return outcome

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        plan = STAGES[stage](Setup(backends, Path(scratch), rehearsal))
        threads = ThreadPoolExecutor(len(plan.jobs) if plan.together else 1)
        try:
            outcomes = zip(plan.jobs, threads.map(run, plan.jobs), strict=True)
            return {f"{stage}: {job.name}": outcome for job, outcome in outcomes}
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            for process in started:
                if process.poll() is None:  # after an interruption
                    _stop(process)
            report.keep_runs(stage, Path(scratch))


def _start(job: Job) -> "subprocess.Popen[bytes]":
    with tempfile.TemporaryFile() as message:
        pickle.dump(job.run, message)
        message.seek(0)
        return subprocess.Popen(
            [sys.executable, "-c", _CHILD],
            cwd=ROOT,
            env={**_DEFAULTS, **os.environ, **job.environment},
            stdin=message,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )


def _copy_lines(process: "subprocess.Popen[bytes]", source: str, report: Report) -> None:
    for line in process.stdout or ():
        report.write(source, line.decode(errors="replace"))


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """End the job and whatever it started, so that the next has the card to itself."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
