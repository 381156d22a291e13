"""Objectives in experiment files and flags: the field's, and a user's own."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.datasets.load import load_splits
from ibpbench.suite.cli.main import main
from ibpbench.suite.runs.settings import without_defaults
from ibpbench.suite.runs.store import read_records
from ibpbench.suite.sweep.progress import Progress
from ibpbench.suite.sweep.spec.experiment import load_experiment
from ibpbench.suite.sweep.spec.grid import expand
from tests.suite.sweep.commands import (
    FRAMEWORK,
    IDEAS,
    checkpoints,
    finals,
    interrupt,
    outcome,
    results,
    stamps,
    sweep,
)
from tests.suite.sweep.ideas import Blend

TRAIN, _ = load_splits("synthetic", limit=48)
OWN = f"{FRAMEWORK} --objective ideas.py:Blend"


@pytest.fixture(autouse=True)
def ideas(tmp_path):
    path = tmp_path / "ideas.py"
    path.write_text(IDEAS)
    return path


def specs_of(objective, folder="."):
    path = Path(folder, "study.toml")
    path.write_text(f"eps = 0.1\nobjective = {objective}")
    return expand(load_experiment(str(path)))


def keys_of(objective, folder="."):
    return [spec.key("digest") for spec in specs_of(objective, folder)]


def objective_of(settings):
    return {name: value for name, value in settings.items() if name.startswith("objective")}


def test_each_list_in_a_table_is_an_axis():
    specs = specs_of('["pgd", {name = "sabr", shrink = [0.4, 0.6], steps = 2}, "ideas.py:Blend"]')
    *ours, own = (objective_of(without_defaults(spec.settings())) for spec in specs)
    sabr = {"objective": "sabr", "objective.steps": 2, "objective.step_size": 0.4}
    assert ours == [
        {"objective": "pgd", "objective.steps": 5, "objective.step_size": 0.4},
        sabr | {"objective.shrink": 0.4},
        sabr | {"objective.shrink": 0.6},
    ]
    assert len(own.pop("objective_code")) == 12
    assert own == {"objective": "ideas:Blend", "objective.alpha": 0.5}


def test_a_default_written_out_is_the_same_run():
    assert keys_of('"sabr"') == keys_of('{name = "sabr", shrink = 0.6}')
    assert keys_of('"ideas.py:blend"') == keys_of('{name = "ideas.py:blend", alpha = 0.5}')


def test_flags_and_files_give_the_same_runs_and_name_their_methods(out):
    flags = f"{FRAMEWORK} --epochs 1"
    status, _, said = sweep(f"{flags} --objective ibp sabr shrink=0.4,0.6 ideas.py:Blend", out)
    assert status == 0
    names = [line.split()[1] for line in said.splitlines() if line.startswith("[")]
    assert names == ["ibp", "sabr", "sabr", "ideas:Blend"]
    specs_of('["ibp", {name = "sabr", shrink = [0.4, 0.6]}, "ideas.py:Blend"]')
    assert "4 already finished" in sweep(f"study.toml {flags}", out).err


def test_a_dry_run_gives_no_column_to_an_objectives_own_settings():
    printed = sweep(f"{OWN} alpha=0.25,0.75 pgd mtl-ibp --dry-run").out
    header, _, *rows = printed.splitlines()
    assert "alpha" not in header
    assert printed.count("=") == 2  # `steps` differs only from one objective to another
    assert "ideas:Blend alpha=0.25" in rows[0]
    assert "ideas:Blend alpha=0.75" in rows[1]


def test_a_dry_run_names_and_times_the_method():
    status, printed, _ = sweep(f"{OWN} --warmup 1 --ramp 1 --dry-run")
    assert status == 0
    assert "ideas:Blend" in printed
    assert "unknown" not in printed


@pytest.mark.parametrize(
    ("name", "words", "objective"),
    [
        ("torch", "sabr shrink=0.4 steps=2", ib.objectives.SABR(shrink=0.4, steps=2)),
        ("jax", "ideas.py:Blend alpha=0.25", Blend(0.25)),
        ("torch", "ideas:blend alpha=0.25", Blend(0.25)),
    ],
)
def test_a_run_is_what_the_library_computes(name, words, objective, out):
    flags = f"{FRAMEWORK} --backend {name} --epochs 1"
    assert sweep(f"{flags} --objective {words}", out).status == 0
    recipe = ib.Recipe(eps=0.01, objective=objective, batch_size=16, lr=1, epochs=1)
    net = ib.build_network("two-layer", TRAIN, width=8)
    expected = ib.train(net, TRAIN, recipe, backend=ib.get_backend(name)).net
    assert np.array_equal(ib.load_model(*finals(out)).w, expected.w)


def test_an_own_objective_resumes_to_the_same_weights(out, monkeypatch):
    interrupt(OWN, out, monkeypatch, after=0.5)
    assert "resuming after epoch 1" in sweep(OWN, out).err
    sweep(OWN, out.with_name("whole"))
    assert outcome(out) == outcome(out.with_name("whole"))


def test_an_edit_reuses_neither_a_result_nor_a_checkpoint(ideas, out, monkeypatch):
    sweep(f"{OWN} --seed 0", out)
    interrupt(f"{OWN} --seed 1", out, monkeypatch, after=0.5)
    (first,), before = read_records(out), stamps(results(out) + checkpoints(out))
    ideas.write_text(IDEAS.replace("steps=1", "steps=2"))  # of the same size
    said = sweep(f"{OWN} --seeds 2", out).err
    assert "0 already finished" in said
    assert "resuming" not in said
    assert stamps(before) == before
    (again,) = [r for r in read_records(out) if r.settings["seed"] == 0 and r.key != first.key]
    assert again.history["loss"] != first.history["loss"]


def test_the_key_holds_the_code_and_its_imports_and_not_their_place(tmp_path):
    Path("one/lab").mkdir(parents=True)
    Path("one/lab/parts.py").write_text(IDEAS)
    Path("one/lab/tricks.py").write_text("from .parts import blend")
    Path("one/mine.py").write_text("import lab.tricks\nblend = lab.tricks.blend\n")
    objectives = '["mine.py:blend", "lab.tricks:blend"]'
    keys = keys_of(objectives, "one")
    shutil.move("one", "two")
    Path("two/lab/parts.py").write_bytes(IDEAS.replace("\n", "\r\n").encode("utf-8-sig"))
    assert keys_of(objectives, "two") == keys
    Path("two/lab/parts.py").write_text(IDEAS.replace("steps=1", "steps=2"))
    assert not set(keys_of(objectives, "two")) & set(keys)


READERS = """
from pathlib import Path

class Taught:
    def __init__(self, teacher="teacher.txt"):
        self.input_files = [Path(teacher)]
        self.weight = float(Path(teacher).read_text())

    def __call__(self, batch):
        return self.weight * batch.loss(batch.margin_bounds())

WEIGHT = float(Path("teacher.txt").read_text())

def on_import(batch):
    return WEIGHT * batch.loss(batch.margin_bounds())

on_import.input_files = "teacher.txt"
"""


@pytest.mark.parametrize("name", ["Taught", "on_import"])
def test_a_declared_file_is_in_the_key_and_is_the_one_trained_on(name, out):
    def final_loss(weight, objective=f"readers.py:{name}", lr=1):
        Path("teacher.txt").write_text(weight)
        settings = {"data": TRAIN, "width": 8, "eps": 0.01, "epochs": 1, "lr": lr}
        return ib.sweep(objective=objective, out=out, **settings).train_loss.item()

    Path("readers.py").write_text(READERS)
    first, before = final_loss("1"), stamps(results(out))
    assert first != final_loss("2") == pytest.approx(final_loss("0", "ibp", lr=2), rel=1e-5)
    assert final_loss("1") == first
    assert stamps(before) == before


def test_a_run_whose_declared_file_changes_fails_and_saves_nothing(out, monkeypatch):
    Path("readers.py").write_text(READERS)
    Path("teacher.txt").write_text("1")
    monkeypatch.setattr(Progress, "advance", lambda *_: Path("teacher.txt").write_text("2"))
    flags = f"{FRAMEWORK} --objective readers.py:Taught --seeds 2 --checkpoint-seconds 0"
    assert sweep(flags, out).status == 1
    assert ["teacher.txt" in record.reason for record in read_records(out)] == [True, True]
    assert not checkpoints(out) + finals(out)


def test_a_module_is_found_where_python_would_import_it(monkeypatch):
    beside = keys_of('"ideas:Blend"')
    Path("elsewhere").mkdir()
    shutil.move("ideas.py", "elsewhere")
    monkeypatch.syspath_prepend("elsewhere")
    assert keys_of('"ideas:Blend"') == beside


def test_an_import_that_the_key_cannot_hold_is_warned_of(ideas, out, monkeypatch):
    Path("elsewhere").mkdir()
    Path("elsewhere/far_away.py").touch()
    Path("near_by.py").touch()
    monkeypatch.syspath_prepend(Path("elsewhere").absolute())
    ideas.write_text(f"import os, sys, numpy, ibpbench, near_by, far_away\n{IDEAS}")
    said = sweep(f"{OWN} --epochs 1", out).err
    assert said.count("warning") == 1
    assert "ideas:Blend imports far_away from another folder" in said


def test_workers_run_the_code_as_it_was_when_the_sweep_began(ideas, out):
    ideas.write_text(f"{IDEAS}\nimport pathlib\npathlib.Path('ideas.py').write_text('broken(')")
    source = ideas.read_text()
    assert sweep(f"{OWN} --workers 2", out).status == 0
    assert ideas.read_text() == "broken("
    ideas.write_text(source)
    sweep(OWN, out.with_name("serial"))
    assert outcome(out) == outcome(out.with_name("serial"))


def test_opening_a_saved_run_runs_no_code(ideas, out):
    sweep(OWN, out)
    ideas.write_text(f"{IDEAS}\nopen('it ran', 'w').close()")
    shutil.copy(ideas, out)
    assert main(["report", str(out)]) == 0
    assert len(ib.load_runs(out)) == 1
    ib.load_model(*finals(out))
    assert not Path("it ran").exists()
    sweep(f"{OWN} --dry-run")
    assert Path("it ran").exists()


FAULTY = """
def raises(batch):
    return 1 / 0

def late(batch):
    assert batch.ramping, "not yet written"
    return batch.loss(batch.clean_margins)

def many(batch):
    return batch.losses(batch.clean_margins)

def needy(batch, weight):
    pass

def fussy(batch):
    assert len(batch.x) == 16, "a short batch"
    return batch.loss(batch.clean_margins)

def reader(batch):
    pass

reader.input_files = ["absent.bin"]
"""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("saber", "unknown objective 'saber': did you mean 'sabr'"),
        ("sabr shrnk=0.4", "did you mean 'shrink'"),
        ("sabr shrink=2", "shrink must"),
        ("sabr shrink=0.4,", "give each setting once"),
        ("sabr shrink=0.4 shrink=0.6", "give each setting once"),
        ("ibp steps=2", "has no settings"),
        ("shrink=0.4", "name the objective before its settings"),
        ("missing.py:Blend", "missing.py is not a file"),
        ("ideas.py", "must be file.py:name or package.module:name"),
        ("ideas.py:Bland", "ideas.py has no class or function called Bland"),
        ("no_such.module:Blend", "there is no module no_such.module"),
        ("ideas.py:Blend beta=1", "unexpected keyword argument 'beta'"),
        ("ideas.py:blend beta=1", "unexpected keyword argument 'beta'"),
        ("ideas.py:blend alpha=nan", "alpha must be a finite number"),
        ("broken.py:f", "SyntaxError: '(' was never closed (broken.py, line 1)"),
        ("leaves.py:f", "SystemExit: 3 (leaves.py, line 1)"),
        ("faulty.py:raises", "ZeroDivisionError: division by zero (faulty.py, line 3)"),
        ("faulty.py:late --ramp 2", "AssertionError: not yet written (faulty.py, line 6)"),
        ("faulty.py:many", "must return one loss"),
        ("faulty.py:needy", "missing a required argument: 'weight'"),
        ("faulty.py:reader", "absent.bin does not exist"),
        ("pgd --backend numpy", "the numpy backend does not offer"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(words, message, out):
    Path("faulty.py").write_text(FAULTY)
    Path("broken.py").write_text("f(")
    Path("leaves.py").write_text("raise SystemExit(3)")
    status, printed, said = sweep(f"{FRAMEWORK} --objective {words}", out)
    assert (status, printed) == (2, "")
    assert message in said.splitlines()[-1]
    assert not out.exists()


def test_an_objective_that_raises_in_mid_run_fails_that_run_alone(out):
    Path("faulty.py").write_text(FAULTY)
    assert sweep(f"{FRAMEWORK} --limit 40 --objective faulty.py:fussy ibp", out).status == 1
    reasons = {r.settings["objective"]: r.reason for r in read_records(out)}
    assert reasons["ibp"] is None
    assert reasons["faulty:fussy"] == (
        "objective faulty:fussy: AssertionError: a short batch (faulty.py, line 16)"
    )


def test_a_diverged_run_quotes_the_loss_that_it_was_judged_by(out):
    Path("uphill.py").write_text("def f(batch): return -batch.loss(batch.clean_margins)")
    flags = "--objective uphill.py:f --model mlp --eps 0.2 --epochs 2"  # a third would overflow
    assert sweep(f"{FRAMEWORK} {flags}", out).status == 1
    (run,) = read_records(out)
    own, by_ibp = (
        f"the loss rose from {losses[0]:.3g} to {losses[-1]:.3g}"
        for losses in (run.history["own_loss"], run.history["loss"])
    )
    assert run.reason == own != by_ibp
