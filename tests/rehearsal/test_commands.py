"""The commands, on a rehearsed card."""

import json
import warnings

import numpy as np
import pytest
import torch

from ibpbench.suite.cli.main import main
from ibpbench.suite.runs.store import read_records
from tests.rehearsal import graphs, rehearsal

SMALL = "--device cuda --data synthetic --limit 16 --width 8 --eps 0.01"
METHODS = {"steps": "--epochs 1", "flow": "--method flow --time 0.1 --evaluations 1"}
CAUSE = "its params differ from the plain path's"


@pytest.fixture(autouse=True)
def card(monkeypatch):
    monkeypatch.setattr(
        "ibpbench.suite.reports.charts.figures.write_overview", lambda *_: None
    )  # slow
    with rehearsal():
        yield


@pytest.fixture
def broken_graphs(card, monkeypatch):
    monkeypatch.setattr(graphs.Graph, "replay", lambda self: None)


def swept(folder, flags):
    assert main(["sweep", *flags.split(), "--out", str(folder)]) == 0
    return read_records(folder)


def test_the_default_sweep_gives_the_cpus_results(tmp_path):
    def results(device):
        flags = f"default --limit 320 --width 256 --epochs 3 --eval-eps 0.01 --device {device}"
        runs = swept(tmp_path / device, flags)
        return {(r.settings["backend"], r.settings["eps"], r.settings["ramp"]): r for r in runs}

    found, expected = results("cuda"), results("cpu")
    assert len(found) == 10
    for name, run in found.items():
        assert (run.environment.device, run.environment.fallback) == ("cuda:0", None)
        assert run.status == expected[name].status
        for column in "loss", "certified_error", "clean_error":
            np.testing.assert_allclose(run.history[column], expected[name].history[column], 1e-3)
        for ours, theirs in zip(run.scores, expected[name].scores, strict=True):
            assert ours.certified_error == pytest.approx(theirs.certified_error, abs=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_a_sweep_saves_a_fallback_and_says_it_once(broken_graphs, method, tmp_path, capsys):
    with warnings.catch_warnings(record=True) as raw:
        warnings.resetwarnings()
        (run,) = swept(tmp_path, f"{SMALL} {METHODS[method]}")
    assert run.environment.fallback == CAUSE
    assert run.environment.hardware == "rehearsed card, plain path"
    (line,) = [line for line in capsys.readouterr().err.splitlines() if CAUSE in line]
    assert run.key in line
    assert not [warning for warning in raw if CAUSE in str(warning.message)]


def test_flow_says_a_fallback_once(broken_graphs, capsys):
    with warnings.catch_warnings(action="always"):
        assert main(f"flow {SMALL} --time 0.1 --evaluations 1 --format json".split()) == 0
    printed, said = capsys.readouterr()
    assert json.loads(printed)["fallback"] == CAUSE
    (line,) = [line for line in said.splitlines() if CAUSE in line]
    assert line.startswith("ibpbench flow: warning: ")


@pytest.mark.parametrize("method", METHODS)
def test_a_plain_sweep_uses_no_graph(broken_graphs, method, tmp_path):
    (run,) = swept(tmp_path, f"{SMALL} {METHODS[method]} --plain")
    assert (run.settings["plain"], run.environment.fallback) == (True, None)


def test_a_plain_flow_uses_no_graph(broken_graphs):
    assert main(f"flow {SMALL} --time 0.1 --evaluations 1 --plain --diagnostics".split()) == 0


@pytest.mark.parametrize(("flag", "warns"), [("", True), ("--plain", False)])
def test_a_plain_proof_uses_no_graph(broken_graphs, flag, warns, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("ibpbench.suite.reports.proof.save_proof_figure", lambda *_: None)  # slow
    words = f"theory --proof {SMALL} --width 4 8 --time 0.1 --tol 1 {flag}".split()
    with warnings.catch_warnings(action="always"):
        assert main([*words, "--out", str(tmp_path)]) == 0
    assert (CAUSE in capsys.readouterr().err) == warns


def test_torchs_cache_is_given_back_after_each_run(monkeypatch, tmp_path):
    graphs_alive = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: graphs_alive.append(len(graphs.ALIVE)))
    before = len(graphs.ALIVE)
    swept(tmp_path, f"{SMALL} --epochs 1 --seeds 2")
    assert len(graphs_alive) == 2
    assert max(graphs_alive) <= before
