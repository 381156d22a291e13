"""`scripts/check-gpu`: every stage runs on the CPU, and a job that fails loses nothing."""

import os
import sys
import zipfile
from functools import partial

import psutil
import pytest

from ibpbench.suite.models.architectures import Architecture
from scripts.gpu_check import correctness, runner
from scripts.gpu_check.__main__ import main
from scripts.gpu_check.jobs import Job, Plan, Setup
from scripts.gpu_check.stages import STAGES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="as is the script")


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_is_rehearsed(stage, tmp_path, monkeypatch):
    """In this process and on one backend, to be quick. `--rehearse` does the whole."""
    if stage == "asv":
        pytest.importorskip("asv")
    monkeypatch.setattr(
        "ibpbench.suite.reports.charts.figures.write_overview", lambda *_: None
    )  # slow
    monkeypatch.setattr("ibpbench.suite.speed.timing._PAUSE_SECONDS", 0)
    monkeypatch.delitem(correctness.RESUMED_MODELS, "cnn")
    if stage == "cnn7_step":  # JAX would take a minute to compile CNN7 eight times
        small = Architecture("mlp", 4, 1)
        monkeypatch.setattr("ibpbench.suite.speed.races.Architecture", lambda *_: small)
    backends = ["torch", "jax"] if stage == "variants" else ["torch"]
    jobs = STAGES[stage](Setup(backends, tmp_path, rehearsal=True)).jobs
    assert len({job.name for job in jobs}) == len(jobs) > 0
    for job in jobs:
        job.run()  # which fails by raising


def test_a_sweep_whose_errors_are_not_the_cpus_fails(tmp_path, monkeypatch):
    import pandas as pd

    def swept(folder, flags):
        errors = [0.10, 0.11, 0.12] if "--seeds" in flags else [0.15]
        figures = dict.fromkeys(correctness._FIGURES, errors)
        return pd.DataFrame({"width": 8, "eps": 0.1, "ramp": 0} | figures)

    monkeypatch.setattr(correctness, "swept", swept)
    with pytest.raises(SystemExit, match="not the CPU's"):
        correctness.default_sweep(Setup(["torch"], tmp_path, rehearsal=True), "torch")


def reported(folder, monkeypatch, stage):
    """The lines of the report after a `stage` that must fail."""
    monkeypatch.setitem(STAGES, "check", stage)
    assert main([str(folder), "--stage", "check"]) == 1
    return (folder / "report.txt").read_text().splitlines()


def test_a_job_that_is_killed_loses_nothing(tmp_path, monkeypatch):
    def stage(setup):
        dies = Job("dies", partial(os.system, "echo found; kill -9 $PPID"))
        return Plan([dies, Job("saves", (setup.scratch / "a.run.json").touch)])

    (tmp_path / "report.txt").write_text("[earlier] kept\n")
    lines = reported(tmp_path, monkeypatch, stage)
    assert lines[:2] == ["[earlier] kept", "[check: dies] found"]
    assert [line.split()[3] for line in lines[-2:]] == ["FAILED", "ok"]
    with zipfile.ZipFile(tmp_path / "runs.zip") as archive:
        assert [name.rpartition("/")[2] for name in archive.namelist()] == ["a.run.json"]


def test_a_job_that_overruns_is_stopped_with_all_that_it_started(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "STAGE_SECONDS", 1)
    job = Job("overruns", partial(os.system, "echo $$; exec sleep 600"))
    lines = reported(tmp_path, monkeypatch, lambda setup: Plan([job]))
    assert "OUT OF TIME" in lines[-1]
    started = {int(word) for line in lines if (word := line.split()[-1]).isdecimal()}
    running = {p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"}
    assert not started & running
