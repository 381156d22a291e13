"""What the first release stored opens whole, and its runs are never computed again."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.suite.cli.main import main
from ibpbench.suite.evaluation import labels_for
from ibpbench.suite.reports import figures
from ibpbench.suite.runs.folder import RunFolder
from ibpbench.suite.runs.store import read_records
from ibpbench.suite.sweep.experiment import load_experiment
from ibpbench.suite.sweep.grid import expand
from ibpbench.suite.sweep.plan import Survey, load_data, plan_jobs

HERE = Path(__file__).parent
MODELS = json.loads((HERE / "models.json").read_text())


def holds(found, stored):
    """Whether `found` has all that `stored` has. Its tables may have gained fields."""
    if isinstance(stored, dict):
        return all(name in found and holds(found[name], stored[name]) for name in stored)
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored or json.dumps(found) == stored  # such as "NaN"


@pytest.mark.parametrize("name", ["images", "table"])
def test_runs_open_whole(name):
    paths = sorted((HERE / name).glob("*.run.json"))
    for record, path in zip(read_records(HERE / name), paths, strict=True):
        assert holds(asdict(record), json.loads(path.read_text())["run"]), path.name


@pytest.mark.parametrize(("name", "count"), [("images", 12), ("table", 2)])
def test_a_sweep_finds_its_runs_finished(name, count):
    experiment = load_experiment(str(HERE / f"{name}.toml"))
    data = load_data(experiment)
    jobs = plan_jobs(experiment, expand(experiment), data, pool=None)
    assert sorted(job.key for job in jobs) == [run.key for run in read_records(HERE / name)]
    assert len(jobs) == count
    for job in jobs:
        task, record = Survey(RunFolder(HERE / name), data).standing(job)
        assert task == "nothing"
        # Otherwise a report would give the old run and a new seed of it a row each.
        scoring = {setting: record.settings[setting] for setting in ("eval_eps", "attack")}
        assert record.settings == job.spec.settings() | scoring


def test_final_weights_give_their_runs_scores():
    data = ib.load_dataset(HERE / "images.npz", classes=[0, 2], limit=24)
    for run in read_records(HERE / "images"):
        net = ib.load_model(HERE / "images/weights" / run.key / "final.safetensors")
        score = next(s for s in run.scores if (s.split, s.eps) == ("train", 0.02))
        margins = ib.get_backend("numpy").margins(
            net, data.x, labels_for(net, data), eps=0.02, clip=run.settings.get("clip")
        )
        assert np.logaddexp(0, -margins).mean() == pytest.approx(score.loss, rel=1e-5)


def test_checkpoints_resume_to_the_releases_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "write_overview", lambda records, folder: folder)
    old, new = RunFolder(HERE / "images"), RunFolder(tmp_path / "images")
    shutil.copytree(old.path, new.path)
    checkpoints = {path.stem: path for path in (HERE / "checkpoints").iterdir()}
    assert {old.record(key).settings["model"] for key in checkpoints} == {"two-layer", "cnn"}
    for key, path in checkpoints.items():
        new.result(key).unlink()
        new.weights(key).final.unlink()
        shutil.copy(path, new.weights(key).checkpoint)
    assert main(["sweep", str(HERE / "images.toml"), "--out", str(new.path)]) == 0
    for key in checkpoints:
        before, after = old.record(key).history, new.record(key).history
        assert after["seconds"][:3] == before["seconds"][:3]  # so it did not start afresh
        np.testing.assert_allclose(after["loss"], before["loss"], rtol=1e-10)
        trained = (folder.weights(key).read_final().parameters for folder in (new, old))
        for found, expected in zip(*trained, strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("path", MODELS)
def test_models_give_the_releases_margins(path):
    net = ib.load_model(HERE / path)
    data = ib.load_dataset(HERE / "images.npz", classes=[0, 2] if "two-layer" in path else None)
    margins = ib.get_backend("numpy").margins(net, data.x, labels_for(net, data), eps=0.01)
    np.testing.assert_allclose(margins[:6], MODELS[path]["margins"], rtol=1e-12)
    assert [list(array.shape) for array in net.parameters] == MODELS[path]["trained"]
