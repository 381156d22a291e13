"""Sweeps whose held-out error is proved by `certify`."""

import pytest

import ibpbench as ib
from ibpbench.suite.certification.search.verifier import Outcome, Verifier
from ibpbench.suite.runs.store import read_records
from ibpbench.suite.sweep.worker import job, scoring
from tests.suite.sweep.commands import TINY, finals, sweep

RUN = f"{TINY} --validation 16 --eps 0 --eval-eps 0.1"
HELD_OUT = ib.load_dataset("synthetic", limit=48).take(slice(32, None))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IBPBENCH_CACHE", str(tmp_path / "cache"))


def answer(monkeypatch, result, *, interrupt_at=None):
    """Make the verifier give `result` for every example, and list its calls."""
    calls = []

    def decide(*_, **__):
        calls.append(result)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return Outcome(result, "branching", None)

    monkeypatch.setattr(Verifier, "decide", decide)
    return calls


def test_the_error_is_that_of_certify_and_is_labelled(out, monkeypatch):
    first = sweep(RUN, out)
    (before,) = read_records(out)
    monkeypatch.setattr(job, "RunInProgress", None)
    status, printed, _ = sweep(f"{RUN} --bound crown", out)
    assert status == 0
    assert "CROWN-certified (rigorous)" in printed
    (after,) = read_records(out)
    assert [score for score in after.scores if score.bound == "ibp"] == before.scores
    score, by_ibp = after.scores[-1], before.scores[-1]
    expected = ib.certify(ib.load_model(*finals(out)), HELD_OUT, eps=0.1, bound="crown")
    assert (score.split, score.eps, score.certifier) == ("validation", 0.1, "crown rigorous")
    assert score.certified_error == expected.certified_error < by_ibp.certified_error
    assert score.certified_error - score.undecided == expected.attack_error
    assert "to be scored" not in sweep(f"{RUN} --bound crown", out).err
    assert sweep(RUN, out).out == first.out


def test_torch_searches_for_a_run_of_jax_on_the_cpu(out, monkeypatch):
    searchers, certifications = [], scoring.certifications

    def spy(problem, effort, limits=None, **named):
        searchers.extend([problem.backend.name] if limits else [])
        return certifications(problem, effort, limits, **named)

    monkeypatch.setattr(scoring, "certifications", spy)
    assert sweep(f"{RUN} --bound crown --backend jax", out).status == 0
    assert searchers == ["torch"]


def test_two_time_limits_are_two_figures(out, monkeypatch):
    answer(monkeypatch, "timeout")
    sweep(f"{RUN} --bound complete --timeout 0.5", out)
    calls = answer(monkeypatch, "proved")
    printed = sweep(f"{RUN} --bound complete", out).out
    assert "complete-certified (rigorous, 30s)" in printed
    assert "0.5s" not in printed
    (row,) = ib.load_runs(out).to_dict("records")
    plain, brief, long = (
        row[f"validation_{by}certified_error@0.1"]
        for by in ("", "complete_rigorous_0.5s_", "complete_rigorous_30s_")
    )
    assert plain == brief == long + len(calls) / 16 > long
    assert row["validation_complete_rigorous_0.5s_undecided@0.1"] == len(calls) / 16


def test_an_interrupted_search_repeats_no_epoch_and_no_example(out, monkeypatch):
    answer(monkeypatch, "proved", interrupt_at=2)
    assert sweep(f"{RUN} --bound complete", out).status == 130
    calls = answer(monkeypatch, "unknown")
    assert "resuming after epoch 3" in sweep(f"{RUN} --bound complete", out).err
    *_, by_ibp, score = read_records(out)[0].scores
    assert score.certified_error == by_ibp.certified_error - 1 / 16
    assert score.undecided == len(calls) / 16


def test_an_interrupted_search_repeats_no_epoch_of_a_run_that_stopped_early(out, monkeypatch):
    flags = f"{RUN} --bound complete --stop-early --epochs 500"
    answer(monkeypatch, "proved", interrupt_at=1)
    assert sweep(flags, out).status == 130
    answer(monkeypatch, "proved")
    said = sweep(flags, out).err
    last = read_records(out)[0].history["epoch"][-1]
    assert last < 500
    assert f"resuming after epoch {last:g}" in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--timeout 5", "timeout needs a bound among"),
        ("--bound crown-ibp --timeout 5", "timeout needs a bound among"),
        ("--bound complete --timeout 0", "timeout must be"),
        ("--bound compete", "did you mean 'complete'"),
    ],
)
def test_mistakes_are_found_before_any_run(out, flags, message):
    status, _, said = sweep(f"{RUN} {flags}", out)
    assert (status, out.exists()) == (2, False)
    assert message in said
