"""The estimates of `--dry-run`, on a clock that only a pretended trainer moves."""

import math

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.suite.executor.worker import Worker
from ibpbench.suite.sweep.spec.data import split_for_sweep
from ibpbench.suite.sweep.spec.run_spec import RunSpec
from ibpbench.suite.sweep.worker import stopwatch

EXAMPLES = 2048
DATA = ib.Dataset.from_labels(np.zeros((EXAMPLES, 1, 28, 28), np.uint8), np.arange(EXAMPLES) % 10)


class Timed:
    """A step takes 1 s, and 0.05 s for each example, or 0.01 s at radius 0. So does evaluation."""

    now = 0.0

    def __init__(self, spec, worker, examples, plain):
        self.examples = examples

    def compile(self, steps):
        pass

    def advance(self, steps):
        Timed.now += len(steps.eps) + self.examples * (0.05 if steps.eps.any() else 0.01)

    def margins(self, radii):
        Timed.now += 0.01 * self.examples


@pytest.mark.parametrize("batch_size", [16, 256, None])
def test_cnn7_is_estimated_from_a_few_steps(monkeypatch, batch_size):
    monkeypatch.setattr(Timed, "now", 0.0)
    monkeypatch.setattr(stopwatch, "trainer_on_sample", Timed)
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: Timed.now)
    watch = stopwatch.Stopwatch(Worker(split_for_sweep(DATA, None)))
    settings = {"model": "cnn7", "epochs": 70, "warmup": 10, "ramp": 20, "batch_size": batch_size}
    steps = math.ceil(EXAMPLES / (batch_size or EXAMPLES))
    expected = 70 * steps + EXAMPLES * (10 * 0.01 + 60 * 0.05 + 71 * 0.01)
    for seed in range(1, 9):
        spec = RunSpec.from_settings(settings | {"seed": seed, "eps": seed / 100, "lr": seed / 1e4})
        assert watch.seconds(spec) == pytest.approx(expected)
    assert Timed.now < 45
