"""`ib.sweep` and `ib.load_runs`."""

import importlib
import io
import math
import re
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ibpbench as ib
from ibpbench.suite.cli.main import main
from ibpbench.suite.runs.store import read_records
from ibpbench.suite.sweep.worker import job
from tests.suite.sweep.commands import TINY, finals, sweep
from tests.suite.sweep.ideas import Blend, blend

DATA = ib.load_dataset("synthetic", limit=48)
RECIPE = {"batch_size": 16, "lr": 1, "epochs": 3}
SETTINGS = {"data": "synthetic", "limit": 48, "backend": "numpy", "width": 8, **RECIPE}
OWN = SETTINGS | {"backend": "torch", "eps": 0.01}
WEIGHT = 0.5
ARRAY = np.ones(2)


def test_keywords_a_file_and_flags_are_one_sweep(out, capsys):
    runs = ib.sweep(
        out=out, eps=np.array([0, 0.01]), seed=pd.Series([0, 1]), clip=(0, 1), **SETTINGS
    )
    assert sorted(zip(runs.eps, runs.seed, strict=True)) == [(0, 0), (0, 1), (0.01, 0), (0.01, 1)]
    assert capsys.readouterr().out == ""
    assert "4 already finished" in sweep(f"{TINY} --eps 0 0.01 --seeds 2 --clip 0 1", out).err
    Path("study.toml").write_text("eps = [0, 0.01]\nseeds = 2\nclip = [0, 1]\nwidth = 99")
    again = ib.sweep(Path("study.toml"), out=out, validation=None, **SETTINGS)
    pd.testing.assert_frame_equal(again, runs)
    pd.testing.assert_frame_equal(ib.load_runs(out), runs)
    assert len(ib.sweep(out=out, batch_size=None, data="synthetic", width=8, epochs=1)) == 1
    assert len(ib.load_runs(out)) == 5


def test_the_rows_are_those_of_the_csv_report(out, capsys):
    runs = ib.sweep(out=out, eps=[0, 0.01], **SETTINGS)
    main(["report", str(out), "--format", "csv"])
    csv = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert list(runs) == list(csv)
    assert runs.test_loss.tolist() == pytest.approx(csv.test_loss.tolist())
    for record in read_records(out):
        (score,) = [s for s in record.scores if (s.split, s.eps) == ("test", 0.01)]
        assert runs.set_index("key").loc[record.key, "test_loss@0.01"] == score.loss


def test_histories_have_a_row_for_each_evaluation(out):
    flow = {"method": ["steps", "flow"], "time": 0.1, "evaluations": 2}
    ib.sweep(out=out, eps=0.01, train_eps=0.02, ramp=2, **flow, **SETTINGS)
    curves = ib.load_runs(out, history=True)
    for record in read_records(out):
        own = curves[curves.key == record.key]
        assert {name: own[name].tolist() for name in record.history} == record.history
        assert set(own.method) == {record.settings["method"]}
    assert curves[curves.method == "steps"].train_eps.tolist()[::3] == [0, 0.02]


def test_a_failed_run_is_a_row_without_a_history(out, monkeypatch):
    monkeypatch.setattr(job, "RunInProgress", None)
    assert ib.sweep(out=out, **SETTINGS).status.tolist() == ["failed"]
    assert ib.load_runs(out, history=True).empty


def test_a_dataset_and_a_network_may_be_given_as_they_are(out):
    net, backend = ib.build_network("two-layer", DATA, width=8, seed=3), ib.get_backend("numpy")
    runs = ib.sweep(out=out, data=DATA, model=net, validation=16, backend="numpy", **RECIPE)
    expected = ib.train(net, DATA.take(slice(32)), ib.Recipe(**RECIPE), backend=backend)
    assert np.array_equal(ib.load_model(*finals(out)).w, expected.net.w)
    assert "validation_loss" in runs


def weighted(batch):
    return math.sqrt(WEIGHT) * blend(batch)


def scaled_by(factor):
    def scaled(batch):
        return factor * batch.loss(batch.margin_bounds())

    return scaled


@dataclass(slots=True)
class Slotted:
    alpha: float

    def __call__(self, batch):
        return blend(batch, self.alpha)


class Doubled(ib.objectives.SABR):
    def __call__(self, batch):
        return 2 * super().__call__(batch)


def own(name, code, **settings):
    """An own objective's saved settings. `code` is the hash that release 5efaae3 stored for it."""
    prefixed = {f"objective.{setting}": value for setting, value in settings.items()}
    return {"objective": name, "objective_code": code, **prefixed}


@pytest.mark.parametrize(
    ("objective", "settings"),
    [
        (ib.objectives.SABR(shrink=0.4), {"objective": "sabr", "objective.shrink": 0.4}),
        (Blend(0.25), own("ideas:Blend", "4c1c87be517f", alpha=0.25)),
        (partial(blend, alpha=0.25), own("ideas:blend", "d91f480ecd03", alpha=0.25)),
        (Slotted(0.25), own("test_api:Slotted", "e4553ef81ba1", alpha=0.25)),
        (weighted, own("test_api:weighted", "31e447f589f1")),
        (scaled_by(3), own("test_api:scaled", "dee94938366c")),
        (Doubled(shrink=0.3), own("test_api:Doubled", "9142bf7aef7b", shrink=0.3)),
    ],
)
def test_an_objective_object_keeps_its_key_and_trains_as_in_a_recipe(objective, settings, out):
    runs = ib.sweep(out=out, objective=objective, **OWN)
    assert runs.loc[0, list(settings)].to_dict() == settings
    recipe = ib.Recipe(eps=0.01, objective=objective, **RECIPE)
    net = ib.build_network("two-layer", DATA, width=8)
    expected = ib.train(net, DATA, recipe, backend=ib.get_backend("torch")).net
    assert np.array_equal(ib.load_model(*finals(out)).w, expected.w)


def test_a_class_takes_its_settings_as_axes():
    runs = ib.sweep(objective={"name": Blend, "alpha": np.array([0.25, 0.75])}, **OWN)
    assert runs["objective.alpha"].tolist() == [0.25, 0.75]


def test_what_a_function_reads_is_in_the_key(monkeypatch):
    def keys():
        return set(ib.sweep(objective=[weighted, scaled_by(2), scaled_by(3)], **OWN).key)

    first = keys()
    assert len(first) == 3
    assert keys() == first
    monkeypatch.setitem(globals(), "WEIGHT", 0.25)
    assert len(keys() - first) == 1


def test_a_partial_of_a_built_in_objective_is_that_objective():
    runs = ib.sweep(objective=partial(ib.objectives.SABR, shrink=0.2), **OWN)
    assert runs.loc[0, ["objective", "objective.shrink"]].tolist() == ["sabr", 0.2]


CONFIG = """
import logging
from math import cos, sin as schedule

import torch

class Options:
    factor = 1.0

shares = torch.ones(2)
WEIGHT, options, log, token = 0.5, Options(), logging.getLogger(__name__), object()
"""
CONFIGURED = """
import lab_config

def idea(batch):
    return lab_config.WEIGHT * lab_config.options.factor * batch.loss(batch.margin_bounds())
"""


def test_a_module_that_was_changed_in_memory_does_not_find_the_runs_of_its_file(monkeypatch):
    Path("lab_config.py").write_text(CONFIG)
    Path("lab_idea.py").write_text(CONFIGURED)
    monkeypatch.syspath_prepend(Path.cwd())
    idea = importlib.import_module("lab_idea").idea
    config = sys.modules["lab_config"]
    config.log.debug("This fills the logger's cache, which is no change.")
    assert len(ib.sweep(objective=idea, **OWN)) == 1
    for owner, attribute, value, named in (
        (config, "WEIGHT", 0.25, "WEIGHT"),
        (config, "shares", 2 * config.shares, "shares"),
        (config, "schedule", config.cos, "schedule"),
        (config.Options, "factor", 0.25, "Options"),
        (config.options, "factor", 0.25, "options"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, attribute, value)
            with pytest.raises(ib.InputError, match=f"lab_config.{named} is not what"):
                ib.sweep(objective=idea, **OWN)


def reads_an_array(batch):
    return ARRAY[0] * blend(batch)


class Stateful:
    def __init__(self):
        self.noise = object()

    def __call__(self, batch):
        return blend(batch)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"widht": 8}, "unknown setting 'widht': did you mean 'width'"),
        ({"worker": 2}, "did you mean 'workers'"),
        ({"workers": 2, "scheduler": "127.0.0.1:0"}, "and not both"),
        ({"experiment": {"eps": 0}}, "experiment must be a name or a path"),
        ({"data": DATA}, "limit is for loading data"),
        ({"objective": 3}, "objective must be a name, a table or a function"),
        ({"objective": lambda batch: 0}, "is not a plain def or class"),
        ({"objective": reads_an_array}, "it reads ARRAY, a ndarray and not a constant"),
        ({"objective": Stateful()}, "its attributes are not just its arguments"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(settings, message, tmp_path):
    with pytest.raises(ib.InputError, match=re.escape(message)):
        ib.sweep(**OWN | settings)
    assert not list(tmp_path.iterdir())


def test_a_radius_may_be_a_fraction(out):
    ib.sweep(out=out, eps=2 / 255, train_eps=3 / 255, eval_eps=4 / 255, **SETTINGS)
    said = sweep(f"{TINY} --eps 2/255 --train-eps 3/255 --eval-eps 4/255", out).err
    assert "1 already finished." in said
    Path("study.toml").write_text('eps = "2/255"\ntrain_eps = ["3/255"]\neval_eps = ["4/255"]')
    assert "1 already finished." in sweep(f"study.toml {TINY}", out).err
    assert "eps must be a finite number" in sweep(f"{TINY} --eps 2/0", out).err
