"""No report compares the times of runs that shared the processor."""

import json

import pytest

from ibpbench.errors import InputError
from ibpbench.suite.reports.charts.errors import speed_chart
from ibpbench.suite.reports.charts.panels import styled
from ibpbench.suite.reports.query.groups import group_runs
from ibpbench.suite.reports.tables.export import json_text
from tests.suite.reports.records import record
from tests.suite.reports.test_compact import asked, cells
from tests.suite.reports.test_convergence import prose, table
from tests.suite.reports.test_figures import heights

# A load makes standard training look the slower: on one seed, and at lr 20 on all.
RUNS = [
    record(seconds=9, contended=True),
    record(seconds=1, seed=1),
    *(record(seconds=2, eps=0.1, seed=seed) for seed in (0, 1)),
    record(seconds=9, lr=20.0, contended=True),
]


@pytest.mark.parametrize(
    "figure", ["pace", "seconds", "minutes", "seconds_to@1%", "last.seconds", "seconds@1/epoch"]
)
def test_a_compact_table_leaves_them_out_and_says_so(figure):
    found = asked(RUNS, figure, rows="lr eps")
    ((alone,),) = cells(RUNS[1:2], figure)
    assert [row[2] for row in found.rows[::2]] == [f"{alone} (1 of 2 runs)", "contended"]
    assert "contended runs" in str(found)


def test_no_difference_and_no_choice_rests_on_them():
    assert cells(RUNS[:4], "pace", baseline="eps=0")[1] == ["0.1", "+1 (1 of 2 seeds)"]
    with pytest.raises(InputError, match="contended"):
        asked(RUNS, "lr", best="seconds")


def test_the_full_report_its_figure_and_its_export_leave_them_out():
    assert table(RUNS)["torch s per epoch"] == ["1 (1 of 2 runs)", "2", "contended"]
    assert "contended runs" in prose(RUNS[:1])
    chart = speed_chart(styled(group_runs(RUNS)))
    assert (heights(chart.figure.axes[0]), "contended runs" in chart.caption) == ([[1], [2]], True)
    assert speed_chart(styled(group_runs(RUNS[:1]))) is None
    (run,) = json.loads(json_text(RUNS[:1]))
    assert (run["contended"], run["seconds_per_epoch"], run["seconds"]) == (True, None, 18)


def test_a_quiet_repeat_gives_the_time():
    assert cells([RUNS[0], record(seconds=3, contended=None), record(seconds=1)], "pace") == [["1"]]


def test_a_run_that_lacks_the_record_is_shown_with_a_warning():
    runs = [record(seconds=3, contended=None)]
    assert cells(runs, "pace") == [["3"]]
    for text in (
        str(asked(runs, "pace")),
        prose(runs),
        speed_chart(styled(group_runs(runs))).caption,
    ):
        assert "not known whether" in text
