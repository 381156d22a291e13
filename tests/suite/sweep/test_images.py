"""Sweeps on images that are stored as bytes, and the shipped experiments for CNN7."""

from pathlib import Path

import numpy as np
import pytest

from ibpbench.datasets.dataset import Dataset
from ibpbench.suite.runs.store import read_records
from ibpbench.suite.sweep.spec.experiment import load_experiment
from ibpbench.suite.sweep.spec.grid import expand
from ibpbench.suite.sweep.worker import scoring
from ibpbench.suite.theory import collapse
from tests.suite.sweep.commands import TINY, sweep


@pytest.fixture(autouse=True)
def _cifar():
    """40 training and 24 test images of noise, in CIFAR-10's binary files."""
    rng, sizes = np.random.default_rng(0), {f"data_batch_{n}": 8 for n in range(1, 6)}
    Path("cifar").mkdir()
    for index, (name, count) in enumerate((sizes | {"test_batch": 24}).items()):
        records = rng.integers(256, size=(count, 3073), dtype=np.uint8)
        records[:, 0] = (np.arange(count) + 8 * index) % 10
        records.tofile(f"cifar/{name}.bin")


@pytest.mark.parametrize(
    "flags",
    [
        "--model mlp --lr 0.1 --epochs 1 --follow-held-out --bound crown-ibp --attack",
        "--model mlp --lr 0.1 --epochs 1 --objective pgd --dry-run",
        "--classes cat dog --epochs 1 --diagnostics --diagnostic-examples 4",
        "--classes cat dog --method flow --time 0.001 --evaluations 1",
    ],
)
def test_no_whole_split_is_turned_into_float64(flags, out, monkeypatch):
    def watched(data):
        assert len(data) <= 4
        return floats(data)

    floats = Dataset.x.func
    monkeypatch.setattr(Dataset, "x", property(watched))
    monkeypatch.setattr(scoring, "_PROVED_AT_A_TIME", 4 * 3072)
    monkeypatch.setattr(collapse, "_EXAMPLES", 4)
    assert sweep(f"--data cifar --width 4 --eps 1e-6 {flags}", out).status == 0


def test_the_attack_counts_every_block(out, monkeypatch):
    """In a tiny box the attack finds the clean errors, and in a huge one every example."""
    monkeypatch.setattr(scoring, "_PROVED_AT_A_TIME", 20 * 16)
    sweep(f"{TINY} --eval-eps 1e-9 100 --attack --lr 0.01", out)
    *_, tiny, huge = read_records(out)[0].scores
    assert 0 < tiny.attack_error == tiny.clean_error < huge.attack_error == 1


@pytest.mark.parametrize(
    ("name", "data"), [("cnn7-mnist", "mnist-2v5 --limit 16"), ("cnn7-cifar10", "cifar")]
)
def test_a_cnn7_experiment_takes_steps(name, data, out):
    brief = "--device cpu --width 4 --epochs 3 --ramp 1 --milestones 2 --validation 8"
    brief += " --only objective=mtl-ibp"
    assert sweep(f"{name} --data {data} {brief}", out).status == 0
    for record in read_records(out):
        settings, history = record.settings, record.history
        assert history["train_eps"] == [0, settings["train_eps"] or settings["eps"]]
        assert 0 < abs(history["loss"][1] - history["loss"][0]) < np.inf


@pytest.mark.parametrize(("name", "shape"), [("mnist", (1, 28, 28)), ("cifar10", (3, 32, 32))])
def test_a_cnn7_experiment_has_one_run_for_each_method_and_radius(name, shape):
    specs = expand(load_experiment(f"cnn7-{name}"))
    assert len({(spec.trained_by, spec.recipe.eps) for spec in specs}) == len(specs)
    graph = specs[0].architecture.blank_network(shape, 10).graph
    # CTBench counts the layers before a split.
    split = [s.recipe.objective for s in specs if s.trained_by in ("taps", "staps")]
    before = [method.first_attacked(graph) - 1 for method in split]
    assert before == {"mnist": [10, 17, 13, 17], "cifar10": [4, 17, 17, 17]}[name]
