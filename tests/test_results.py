"""docs/results.md says what the saved runs say, and those are the shipped experiments' runs."""

from pathlib import Path

import pytest

from ibpbench.backends.objectives.methods import METHODS
from ibpbench.suite.leaderboard.boards import gather
from ibpbench.suite.leaderboard.tables import title_of
from ibpbench.suite.reports.query.groups import differing, flattened, runs_of, split_by
from ibpbench.suite.reports.tables.tuning import best
from ibpbench.suite.runs.store import read_records
from ibpbench.suite.sweep.spec.experiment import load_experiment, shipped_names
from ibpbench.suite.sweep.spec.grid import expand
from results.page import PLACE, with_current_tables
from results.study import study

ROOT = Path(__file__).parents[1]
UNMEASURED = [name for name in shipped_names() if "unmeasured" in load_experiment(name).description]
TRACKS = [name for name in shipped_names() if load_experiment(name).option("track")]


def test_the_page_has_every_table_as_the_saved_runs_give_it():
    page = (ROOT / "docs/results.md").read_text("utf-8")
    assert with_current_tables(page) == page
    assert len(PLACE.findall(page)) == page.count("<!-- table") == page.count("<!-- end -->") > 0


def saved_and_wanted(folder, specs):
    records = read_records(ROOT / "results" / folder)
    assert not any(run.status == "failed" for run in records)
    return {run.key for run in records}, {spec.key(records[0].data.digest) for spec in specs}


@pytest.mark.parametrize(
    "name", sorted({*shipped_names()} - {"default", "methods", *UNMEASURED, *TRACKS})
)
def test_the_saved_runs_are_those_of_the_shipped_experiment(name):
    saved, wanted = saved_and_wanted(name, expand(load_experiment(name)))
    assert saved == wanted


def test_the_second_data_set_has_the_collapse_grid_at_one_width():
    specs = [
        spec for spec in expand(load_experiment("collapse")) if spec.settings()["width"] == 512
    ]
    saved, wanted = saved_and_wanted("collapse-fashion", specs)
    assert saved == wanted


def test_every_method_had_four_trials_and_only_its_best_met_the_test_set():
    specs = expand(load_experiment("methods"))
    saved, wanted = saved_and_wanted(
        "methods/tuning", [s for s in specs if s.settings()["seed"] == 0]
    )
    assert saved == wanted
    saved, wanted = saved_and_wanted("methods", specs)
    assert saved < wanted

    trials, finals = (flattened(study(folder)) for folder in ("methods/tuning", "methods"))
    assert [len(rivals) for rivals in split_by(trials, ["objective"])] == [4] * 7
    assert not any(
        score.split.startswith("test") for run in runs_of(trials) for score in run.scores
    )
    winners = best(trials, ["objective"], ["validation.crown", "validation.clean"])
    assert len(finals) == 7
    for winner, (final,) in zip(winners, split_by(finals, ["objective"]), strict=True):
        assert differing([winner, final], ["data", "chosen", "training"]) == []
        assert final.seed_count() == 3


def test_the_shipped_rows_are_whole_and_keep_to_their_tracks():
    boards, left_out = gather([])
    assert left_out == []
    assert {title_of(board): len(board.rows) for board in boards} == {
        "track-mnist-small": len(METHODS),
        "track-fashion-small": 3,
    }
    for row in (row for board in boards for row in board.rows):
        assert row.is_ranked
        assert row.proved
        assert {(run.tuning.trials, *run.tuning.edges) for run in row.group.runs} == {(12,)}
    assert sum(path.stat().st_size for path in (ROOT / "results/tracks").rglob("*")) < 16e6


def test_only_the_experiments_that_need_a_gpu_are_unmeasured():
    for name in shipped_names():
        devices = {spec.device for spec in expand(load_experiment(name))}
        assert (name in UNMEASURED) == (devices == {"cuda"}), name
    assert not any((ROOT / "results" / name).exists() for name in UNMEASURED)
