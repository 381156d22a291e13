"""Prints the measured peak and the estimate of a few runs. `test_memory.py` runs it on Linux."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np

import ibpbench as ib
from ibpbench.suite.executor.interface import Context
from ibpbench.suite.executor.worker import Worker
from ibpbench.suite.sweep.spec.data import split_for_sweep
from ibpbench.suite.sweep.spec.run_spec import RunSpec
from ibpbench.suite.sweep.worker.job import Job, perform
from ibpbench.suite.sweep.worker.preflight import footprint
from ibpbench.suite.sweep.worker.scoring import Scoring

# Few weights and few products, but many activations.
CONV = [{"type": "conv", "channels": 8, "kernel": 1}, {"type": "batchnorm"}, {"type": "relu"}]
HEAD = [{"type": "flatten"}, {"type": "dense", "units": 8}, {"type": "relu"}, {"type": "dense"}]
DEEP, TAPS = [*CONV, *CONV, *HEAD], {"objective": ib.objectives.TAPS(steps=1)}
# The examples in the one batch, their classes, and the settings.
RUNS = {
    "ibp": (64, 10, {"model": DEEP}),
    "crown-ibp": (24, 10, {"model": DEEP, "objective": ib.objectives.CrownIBP(beta_end=1)}),
    "taps": (24, 20, {"model": [*CONV, *HEAD], **TAPS}),
    "adam": (10, 10, {"model": "mlp", "depth": 8, "width": 600, "optimizer": "adam"}),
    "two-layer": (2, 2, {"width": 16_000}),
}


def status_bytes(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(examples, classes, settings):
    x = np.random.default_rng(0).random((examples, 1, 28, 28), np.float32)
    data = ib.Dataset.from_labels(x, np.arange(examples) % classes)
    spec = RunSpec.from_settings({"eps": 0.01, "epochs": 1, "lr": 1e-3, **settings})
    job, worker = Job("run", spec, Scoring((), False), False), Worker(split_for_sweep(data, None))
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = status_bytes("VmRSS")
    with tempfile.TemporaryDirectory() as folder:
        record = perform(job, worker, Context(Path(folder), lambda _: None))
    assert record.status != "failed", record.reason
    return status_bytes("VmHWM") - before, sum(footprint(spec, data))


if __name__ == "__main__":
    measure(2, 2, {"model": DEEP, **TAPS})  # loads the framework, which is not in the estimate
    print(json.dumps({name: measure(*run) for name, run in RUNS.items()}))
