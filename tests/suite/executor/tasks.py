"""Tasks that are not training, in a module that workers can import."""

import os
import signal
import time
from contextlib import closing
from types import SimpleNamespace

from ibpbench.errors import InputError


def on(*devices, backend="jax"):
    return [SimpleNamespace(backend=backend, device=device, dtype="float32") for device in devices]


def run_all(executor, tasks, on_progress=lambda key, share: None):
    """How each task ended, by its key."""
    waiting, ended = list(tasks), {}
    with closing(executor):
        while len(ended) < len(tasks):
            while waiting and executor.has_room():
                executor.start(waiting.pop(0))
            ended |= {each.key: each for each in executor.collect(on_progress)}
    return ended


def add_up(worker, context):
    """The sum of the data, with a checkpoint after each number."""
    context.folder.mkdir(exist_ok=True)
    partial = context.folder / "partial"
    done, total = map(int, partial.read_text().split()) if partial.exists() else (0, 0)
    for count, number in enumerate(worker.data[done:], done + 1):
        total += number
        partial.write_text(f"{count} {total}")
        context.report(count / len(worker.data))
        context.checkpointed()
    partial.unlink()
    (context.folder / "total").write_text(str(total))
    return total


def refuse(worker, _):
    raise InputError("no")


def die(worker, _):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(worker, context):
    context.report(os.getpid())
    time.sleep(600)


def whereabouts(worker, _):
    return SimpleNamespace(rank=worker.rank, workers=worker.workers, pid=os.getpid())
