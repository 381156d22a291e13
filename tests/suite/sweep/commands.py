"""Giving `ibpbench sweep` in this process or in another, and reading what it leaves."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ibpbench.suite.cli.main import main
from ibpbench.suite.runs.folder import RunFolder
from ibpbench.suite.runs.store import read_records
from ibpbench.suite.sweep.progress import Progress

ROOT = Path(__file__).parents[3]
TINY = "--data synthetic --limit 48 --backend numpy --width 8 --batch-size 16 --lr 1 --epochs 3"
# Quick in one go, but slow enough with a checkpoint for each epoch to be caught in mid-run.
LONG = f"{TINY} --batch-size none --epochs 150 --eval-every 50"
FRAMEWORK = f"{TINY} --backend torch --eps 0.01"  # the reference trains by IBP alone
IDEAS = Path(__file__).with_name("ideas.py").read_text()
PATIENCE = 300


class Result(NamedTuple):
    status: int
    out: str
    err: str


def sweep(flags, folder=None):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(_words(flags, folder))
    return Result(status, out.getvalue(), err.getvalue())


def interrupt(flags, out, monkeypatch, *, after):
    """Press Ctrl-C once the share `after` of the first run is done."""

    def advance(self, job, share):
        if share > after:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(Progress, "advance", advance)
        assert sweep(f"{flags} --checkpoint-seconds 0", out).status == 130


@contextlib.contextmanager
def process(module, *words, **options):
    """Python's `module` in a process group of its own, which does not outlive the block."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    command = [sys.executable, "-m", module, *map(str, words)]
    with subprocess.Popen(
        command, env=environment, text=True, start_new_session=True, **options
    ) as child:
        try:
            yield child
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)


def sweep_process(flags, folder):
    return process("ibpbench", *_words(flags, folder))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return found


def results(folder):
    return sorted(folder.glob("*.run.json"))


def checkpoints(folder):
    return sorted(folder.glob("weights/*/checkpoint.safetensors"))


def finals(folder):
    return sorted(folder.glob("weights/*/final.safetensors"))


def stamps(paths):
    """What changes if a file is written again, even with the same bytes."""
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns, path.read_bytes()) for path in paths
    }


def outcome(folder):
    """All that a folder's runs found, to the last bit of their weights, less their timings."""
    found = {}
    for record in read_records(folder):
        history = {k: v for k, v in record.history.items() if not k.endswith("seconds")}
        weights = RunFolder(folder).weights(record.key).final.read_bytes()
        found[record.key] = replace(record, history=history, environment=None), weights
    return found


def _words(flags, folder):
    return ["sweep", *flags.split(), *(["--out", str(folder)] if folder else [])]
