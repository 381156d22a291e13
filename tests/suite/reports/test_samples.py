"""The sample that `sweep --sample` scores is never confused with the whole."""

import csv
import io
import json
import math
from dataclasses import replace

import pytest

from ibpbench.errors import InputError
from ibpbench.suite.reports.charts import errors as error_charts
from ibpbench.suite.reports.tables.export import csv_text, json_text
from ibpbench.suite.runs.record import Score
from tests.suite.reports.records import record
from tests.suite.reports.test_compact import asked, cells
from tests.suite.reports.test_convergence import TEST, table
from tests.suite.reports.test_figures import drawn, heights


def sampled(split="test50", timeout=5.0, **settings):
    """A run with 11% clean and 21% IBP (real) test error, and other errors on a sample."""
    run = record((1, 0.2), eps=0.1, eval_eps=[0.3], attack=True, **settings)
    scores = list(run.scores)
    for eps, more in (0.1, 0), (0.3, 0.5):
        search = {"bound": "complete", "rigorous": True, "timeout": timeout}
        scores += [
            Score(split, eps, 0.02, 0.4 + more, 0.1, 0.06 + more),
            Score(split, eps, 0.02, 0.1 + more, math.nan, undecided=0.04 + more / 5, **search),
        ]
    return replace(run, scores=scores)


@pytest.mark.parametrize("whole", ["train", "test"])
@pytest.mark.parametrize(
    ("figure", "header", "text"),
    [
        ("clean", "clean {} error (sample of 50)", "2.00%"),
        ("ibp", "IBP (real) {} error (sample of 50)", "40.00%"),
        ("attack@0.3", "PGD {} error (sample of 50) at ε=0.3", "56.00%"),
        ("complete", "complete (real, 5s) {} error (sample of 50)", "10.00%"),
        ("undecided", "complete (real, 5s) {} undecided (sample of 50)", "4.00%"),
        ("undecided@0.3", "complete (real, 5s) {} undecided (sample of 50) at ε=0.3", "14.00%"),
    ],
)
def test_each_figure_of_a_sample(whole, figure, header, text):
    found = asked([sampled(f"{whole}50")], f"{whole}50.{figure} train.ibp test.ibp")
    assert found.headers[0].replace("\n", " ").removesuffix(" at ε=0.1") == header.format(whole)
    assert found.rows == [[text, "20.00%", "21.00%"]]


def test_the_whole_split_and_other_samples_do_not_stand_in_for_a_sample():
    with pytest.raises(InputError, match=r"test50\.complete"):
        asked([sampled()], "test.complete")
    runs = [sampled(), sampled("test100", seed=1)]
    assert cells(runs, "test50.ibp test100.ibp") == [["40.00% (1 of 2 runs)"] * 2]


def test_undecided_is_no_accuracy_and_belongs_to_one_time_limit():
    assert cells([sampled()], "test50.complete test50.undecided", accuracy=True) == [
        ["90.00%", "4.00%"]
    ]
    runs = [sampled(), sampled(timeout=30.0, seed=1)]
    with pytest.raises(InputError, match="undecided-complete"):
        asked(runs, "test50.undecided")
    assert cells(runs, "test50.undecided-complete-5s") == [["4.00% (1 of 2 runs)"]]


def test_only_a_sample_of_the_test_set_may_not_choose_settings():
    with pytest.raises(InputError, match="on the test set"):
        asked([sampled()], "lr", best="test50.complete")
    assert cells([sampled("validation50")], "lr", best="validation50.complete") == [["10"]]


def test_the_convergence_table_has_columns_for_the_sample():
    found = table([sampled()])
    assert {
        name: cells for name, (cells,) in found.items() if "IBP (real) test" in name or "5s" in name
    } == {
        TEST: "21.00%",
        "IBP (real) test error ε=0.3": "51.00%",
        "IBP (real) test error (sample of 50) own ε": "40.00%",
        "IBP (real) test error (sample of 50) ε=0.3": "90.00%",
        "complete (real, 5s) test error (sample of 50) own ε": "10.00%",
        "complete (real, 5s) test error (sample of 50) ε=0.3": "60.00%",
    }


def test_csv_and_json_name_the_sample():
    (row,) = csv.DictReader(io.StringIO(csv_text([sampled()])))
    assert float(row["test_certified_error"]) == pytest.approx(0.21)
    assert row["test50_certified_error"] == "0.4"
    assert row["test50_complete_rigorous_5s_undecided"] == "0.04"
    (run,) = json.loads(json_text([sampled()]))
    assert {score["split"] for score in run["scores"]} == {"train", "test", "test50"}


def test_a_panel_holds_errors_of_the_same_examples():
    panels = drawn(error_charts.methods_chart, [sampled()])
    assert {(axes.get_title(), axes.get_ylabel()): heights(axes)[0] for axes in panels} == {
        ("IBP-certified", "test error"): pytest.approx([0.11, 0.51]),
        ("IBP-certified", "test error (sample of 50)"): [0.02, 0.9],
        ("complete-certified (rigorous, 5s)", "test error (sample of 50)"): [0.02, 0.6],
        ("PGD attack", "test error"): pytest.approx([0.11, 0.3825]),
        ("PGD attack", "test error (sample of 50)"): [0.02, 0.56],
    }
    radii = drawn(error_charts.overview_chart, [sampled()])[2]
    assert radii.get_ylabel().endswith("test error (sample of 50)")
    assert heights(radii) == [[0.02, 0.6]]
