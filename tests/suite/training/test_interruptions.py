"""Watching a run, stopping it, and resuming it within an epoch."""

from dataclasses import replace

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends import trainer
from ibpbench.suite.runs.weights import WeightFiles
from ibpbench.suite.sweep import progress
from ibpbench.suite.training.loop import RunInProgress
from tests.backends.cases import assert_close
from tests.suite.sweep.commands import TINY, sweep
from tests.suite.training.test_averages import CNN, IMAGES, NUMPY, TORCH, TWO_LAYER, arrays

# An epoch has four whole batches and a short one, and the radius starts to rise within the first.
RECIPE = ib.Recipe(
    eps=0.01,
    epochs=2,
    batch_size=3,
    warmup=0.7,
    ramp=1,
    optimizer="adamw",
    lr=0.01,
    weight_decay=0.1,
    average=0.8,
)


def check_resuming(net, recipe, backend, folder, monkeypatch):
    uncut = ib.train(net, IMAGES, recipe, backend=TORCH)
    monkeypatch.setattr(trainer, "_WORK_IN_A_PART", 3 * 3 * trainer._multiply_adds(net))
    unbroken = RunInProgress(net, IMAGES, recipe, backend=backend)
    checkpoints = {done: unbroken.checkpoint() for done in unbroken.epochs()}
    assert list(checkpoints) == [0.6, 1, 1.6, 2]
    expected, files = unbroken.result(), WeightFiles(folder)
    assert_close(arrays(expected.net), arrays(uncut.net), 1e-8)
    assert expected.fallback is None
    for done in 0.6, 2:
        files.write_checkpoint(checkpoints[done])
        resumed = RunInProgress(files.read_checkpoint(), IMAGES, recipe, backend=backend)
        assert list(resumed.epochs()) == [later for later in checkpoints if later > done]
        run = resumed.result()
        np.testing.assert_equal(arrays(run.net), arrays(expected.net))
        np.testing.assert_equal(run.history["loss"], expected.history["loss"])


def test_a_run_resumes_within_an_epoch_to_the_same_weights(backend, tmp_path, monkeypatch):
    check_resuming(TWO_LAYER, RECIPE, backend, tmp_path, monkeypatch)


@pytest.mark.parametrize("statistics", ["running", "population"])
def test_so_does_one_with_batch_norm(statistics, tmp_path, monkeypatch):
    check_resuming(CNN, replace(RECIPE, statistics=statistics), TORCH, tmp_path, monkeypatch)


def test_so_does_one_on_a_gpu(rehearsed, tmp_path, monkeypatch):
    check_resuming(TWO_LAYER, RECIPE, rehearsed, tmp_path, monkeypatch)


def test_a_sweep_saves_and_reports_within_an_epoch(tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr(trainer, "_WORK_IN_A_PART", 1)
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0)
    monkeypatch.setattr(WeightFiles, "write_checkpoint", lambda _, c: saved.append(c.position))
    words = f"{TINY} --limit 8 --batch-size 4 --epochs 2 --checkpoint-seconds 0"
    said = sweep(words, tmp_path / "runs").err
    assert saved == ["step 1 of epoch 1", "epoch 1", "step 1 of epoch 2"]
    assert "25.0% done" in said


def test_on_evaluation_gets_each_row_and_its_network_and_cannot_change_the_run(backend):
    rows = []

    def log(row, net):
        margins = NUMPY.margins(net, IMAGES.x, IMAGES.y, eps=0.01)
        assert row["loss"] == pytest.approx(np.logaddexp(0, -margins).mean(), rel=1e-10)
        rows.append(dict(row))
        row.clear()
        net.w[:] = 0

    recipe = replace(RECIPE, epochs=3, eval_every=2)
    run = ib.train(TWO_LAYER, IMAGES, recipe, backend=backend, held_out=IMAGES, on_evaluation=log)
    assert [row["epoch"] for row in rows] == [0, 2, 3]
    np.testing.assert_equal({name: [row[name] for row in rows] for name in rows[0]}, run.history)
    np.testing.assert_equal(run.net.w, ib.train(TWO_LAYER, IMAGES, recipe, backend=backend).net.w)


@pytest.mark.parametrize("last", [0, 1])
def test_a_true_result_ends_the_run_with_the_network_that_was_shown(last):
    shown = []

    def stop(row, net):
        shown.append(net)
        return row["epoch"] == last

    recipe = replace(RECIPE, statistics="population")
    run = ib.train(CNN, IMAGES, recipe, backend=TORCH, on_evaluation=stop)
    assert run.history["epoch"][-1] == last
    np.testing.assert_equal(arrays(run.net), arrays(shown[-1]))


def test_on_evaluation_must_be_a_function():
    with pytest.raises(ib.InputError, match="on_evaluation must be"):
        ib.train(TWO_LAYER, IMAGES, RECIPE, backend=NUMPY, on_evaluation="log.csv")
