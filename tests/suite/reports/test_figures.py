import io
import math
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text

from ibpbench.errors import InputError
from ibpbench.suite.render.style import literal, new_figure, series_style
from ibpbench.suite.reports.charts import errors as error_charts
from ibpbench.suite.reports.charts import histories as history_charts
from ibpbench.suite.reports.charts.axes import error_axis, value_axis
from ibpbench.suite.reports.charts.figures import charts, write_overview
from ibpbench.suite.reports.charts.panels import PanelGrid, chart, styled
from ibpbench.suite.reports.charts.sizes import main_axis, size_axes
from ibpbench.suite.reports.query.groups import group_runs
from ibpbench.suite.runs.store import read_records
from tests.suite.reports.records import DATA, default_sweep, record


def drawn(chart_of, records):
    return chart_of(styled(group_runs(records))).figure.axes


def figure_named(name, records):
    return next(each for each in charts(group_runs(records)) if each.name == name).figure


def heights(axes):
    return [list(np.atleast_1d(line.get_ydata())) for line in axes.lines]


def test_the_overview_is_written_twice_over_and_leaves_matplotlib_as_it_was(tmp_path):
    before = dict(matplotlib.rcParams.copy())
    path = write_overview([record(data=replace(DATA, name=r"_$\nonsense$"))], tmp_path / "new")
    assert path.read_bytes().startswith(b"\x89PNG")
    pdf = path.with_suffix(".pdf").read_bytes()
    assert (pdf[:4], b"/CIDFontType2" in pdf, b"/Type3" in pdf) == (b"%PDF", True, False)
    assert dict(matplotlib.rcParams.copy()) == before


def test_the_overview_plots_the_tables_numbers():
    by_width, curves, by_radius = drawn(error_charts.overview_chart, default_sweep())
    assert heights(by_width)[2] == pytest.approx([0.01, 0.02, 0.03])
    assert heights(by_width).count([1.0]) == 3  # a ring on each collapsed point
    assert heights(curves)[4] == pytest.approx([1, 0.3, 0.06])
    assert heights(by_radius)[0] == pytest.approx([0.01, 0.011, 0.02, 0.05])
    assert "width 2048" in curves.get_title()


def test_every_figure_says_what_it_shows_and_one_width_is_no_axis():
    columns = {"lambda_min": [3, 2, 1], "diagnostic_examples": [256] * 3}
    runs = [record(eps=e, backend=b, columns=columns) for e in (0, 0.1) for b in ("jax", "torch")]
    for each in charts(group_runs(runs)):
        text = " ".join(found.get_text() for found in each.figure.findobj(Text))
        assert "Data: digits, classes 2, 5." in text
        assert "standard ε=0" in text or each.name == "speed"
        assert ("on 256 examples" in text) == (each.name == "gram-diagnostics")
        assert "width" not in [axes.get_xlabel() for axes in each.figure.axes]


def test_the_map_marks_what_went_wrong():
    runs = [
        record((1, 0.25)),
        record((1, 1), eps=0.04, status="collapsed"),
        record((1, 0.5), eps=0.04, seed=1),
        record((), width=256, status="failed"),
    ]
    (axes,) = error_charts.map_chart(size_axes(styled(group_runs(runs)))[0]).figure.axes
    assert {text.get_position(): text.get_text() for text in axes.texts} == {
        (0.5, 0.5): "25.00%",
        (0.5, 1.5): "75.00%\n1 collapsed",
        (1.5, 0.5): "failed",
    }


def test_curves_are_averaged_only_over_runs_of_one_setting_and_length():
    runs = [record((1, 0.2)), record((1, 0.4), seed=1), record((1, 0.8), lr=1.0)]
    runs.append(record((1, 0.6, 0), lr=1.0, seed=1, epochs=1))
    slow, fast = drawn(history_charts.curves_chart, runs)
    assert (slow.get_title(), fast.get_title()) == ("lr 1", "lr 10")
    assert heights(fast) == [pytest.approx([1, 0.3])]
    np.testing.assert_array_equal(heights(slow), [[1, 0.8, math.nan, 1, 0.6, 0, math.nan]])


def test_speed_has_a_panel_for_each_hardware():
    runs = [record(hardware="Fast", seconds=1), record(hardware="Slow", seconds=8)]
    panels = drawn(error_charts.speed_chart, runs)
    assert {a.get_title(): heights(a)[0][0] for a in panels} == {
        "hardware Fast": 1,
        "hardware Slow": 8,
    }


def test_agreement_pairs_runs_of_one_seed():
    runs = [record((1, 0.1)), record((1, 0.3), backend="jax"), record((1, 0.9), seed=1)]
    errors, losses = drawn(error_charts.agreement_chart, runs)
    np.testing.assert_allclose([heights(errors), heights(losses)], [[[0.2]], [[0.2]]])


def test_diagnostics_are_drawn_along_the_run_and_by_layer():
    columns = {"lambda_min": [5, math.nan, 4], "layer1_width": [1, 1, 2], "layer2_width": [1, 1, 6]}
    columns |= {"tightness": [0.1, 0.5, 0.9]}
    found = history_charts.recorded_charts(styled(group_runs([record(columns=columns)])))
    assert {each.name: heights(each.figure.axes[0]) for each in found} == {
        "gram-diagnostics": [[5, 4]],
        "layers": [[2, 6]],
        "tightness": [[0.1, 0.5, 0.9]],
    }


def test_depth_and_model_are_axes_as_width_is():
    runs = [record(), *(record(model="mlp", depth=depth, init="ibp") for depth in (2, 3))]
    runs.append(record(model=[{"type": "dense"}], width=None, init="ibp"))
    axes = {axis.name: axis.labels for axis in size_axes(group_runs(runs))}
    assert list(axes) == ["depth", "model"]
    assert axes["depth"] == ["2", "3"]
    assert len(set(axes["model"])) == 4
    assert len(main_axis(group_runs(runs)).groups) == 4


def test_settings_that_are_left_out_are_owned_up_to():
    groups = styled(group_runs(record(lr=float(lr)) for lr in range(1, 6)))
    figure = chart("", "", "", groups, [lambda *_: None] * 6).figure
    assert [axes.get_title() for axes in figure.axes[::6]] == ["lr 1", "lr 3", "lr 5"]
    assert "3 of 5 settings" in figure.get_suptitle()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("status", ["failed", "diverged"])
def test_a_sweep_with_no_run_that_succeeded_still_has_figures(status):
    run = record((), status=status) if status == "failed" else record((1, 1), status=status)
    names = []
    for each in charts(group_runs([run])):
        each.figure.draw_without_rendering()
        names.append(each.name)
    assert names == ["overview", "error-by-width", "map-by-width", "learning-curves"]


def test_users_text_is_not_mathtext_and_series_differ_without_colour():
    figure, (axes,) = new_figure()
    axes.plot([0, 1], label=literal(r"_$\nonsense$"))
    assert len(axes.legend().texts) == 1
    figure.savefig(io.BytesIO())
    assert len({series_style(index)["marker"] for index in range(7)}) == 7


def test_with_one_training_the_widths_share_a_panel_of_curves():
    runs = [record((1, 1 / width), width=width) for width in (4, 8)]
    runs.append(record((1, 0.5), width=8, lr=1.0))
    slow, fast = drawn(history_charts.curves_chart, runs)
    assert (heights(slow), heights(fast)) == ([[1, 0.5]], [[1, 0.25], [1, 0.125]])
    (legend,) = slow.figure.legends
    keys = zip(legend.legend_handles, legend.texts, strict=True)
    names = {line.get_color(): text.get_text() for line, text in keys}
    lines = [*slow.lines, *fast.lines]
    assert [names[line.get_color()] for line in lines] == ["width 8", "width 4", "width 8"]


def test_the_papers_width_figure_is_one_panel_with_a_line_for_each_radius():
    figure = figure_named(
        "error-by-width", read_records(Path(__file__).parents[3] / "results/paper")
    )
    (axes,) = figure.axes
    assert [len(line) for line in heights(axes) if len(line) > 1] == [4, 3, 3, 4]
    assert figure.get_suptitle() == "Final error (certified in real arithmetic)"


@pytest.mark.parametrize(
    ("shared", "changes", "titles"),
    [
        ({}, {"eval_every": 2}, [""]),
        ({}, {"diagnostics": True, "diagnostic_examples": 8}, [""]),
        ({"stop_early": True}, {"eval_every": 2}, ["eval_every 1", "eval_every 2"]),
        ({}, {"lr": 1.0}, ["lr 1", "lr 10"]),
        ({}, {"lr": 1.0, "optimizer": "adam"}, ["lr 1", "lr 10"]),
        ({}, {"clip": [0, 1], "eps": 0.1}, ["clip 0 1", ""]),
        ({}, {"nonzeros": 16}, ["nonzeros 16", "nonzeros all"]),
    ],
)
def test_only_a_setting_that_is_free_and_can_change_the_result_makes_panels(
    shared, changes, titles
):
    runs = [record(width=w, **shared | more) for w in (4, 8) for more in ({}, changes)]
    panels = figure_named("error-by-width", runs).axes
    assert [(axes.get_title(), heights(axes)) for axes in panels] == [(t, [[0, 0]]) for t in titles]


@pytest.mark.parametrize(
    ("errors", "scale", "ticks"),
    [
        ([0.14, 0.18], "linear", ["14%", "15%", "16%", "17%", "18%"]),
        ([0, 0.5, 1], "linear", ["0%", "20%", "40%", "60%", "80%", "100%"]),
        ([0.02, 0.9], "symlog", ["1%", "3%", "10%", "30%", "100%"]),
        ([0, 0.002, 1], "symlog", ["0%", "0.1%", "1%", "10%", "100%"]),
        ([0, 0], "linear", ["0%", "0.2%", "0.4%", "0.6%", "0.8%", "1%"]),
        ([0.1 + 0.2, 0.3], "linear", ["0%", "10%", "20%", "30%"]),
    ],
)
def test_an_error_axis_suits_the_errors(errors, scale, ticks):
    _, (axes,) = new_figure()
    axes.plot(errors)
    error_axis(axes, "error")
    low, high = axes.get_ylim()
    shown = [t.get_text() for t in axes.get_yticklabels() if low <= t.get_position()[1] <= high]
    assert (axes.get_yscale(), shown) == (scale, ticks)
    assert low < min(errors) <= max(errors) < high


@pytest.mark.parametrize("axis", [error_axis, value_axis])
@pytest.mark.parametrize("ends", [(0.0032, 0.9), (0.00011, 0.00013), (1e-9, 0.7), (0.0312, 0.0313)])
def test_ticks_enclose_every_curve_and_keep_clear_of_the_label(axis, ends):
    (axes,) = PanelGrid("", [""], {}, "").panels
    axes.plot(ends)
    axis(axes, "label")
    axes.figure.draw_without_rendering()
    ticks, (low, high) = axes.get_yticks(), axes.get_ylim()
    assert low < ticks[0] <= 1.000001 * ends[0] < ends[1] <= 1.000001 * ticks[-1] < high
    label = axes.yaxis.label.get_window_extent()
    assert 0 < label.x0 < label.x1 < min(t.get_window_extent().x0 for t in axes.get_yticklabels())


def test_panels_of_one_kind_share_their_error_axis_and_others_do_not():
    runs = [record((1, e), lr=lr) for lr, e in ((1.0, 0.14), (2.0, 0.18))]
    first, curves, second, _ = drawn(error_charts.overview_chart, runs)
    assert first.get_ylim() == second.get_ylim() == pytest.approx((0.14, 0.18), abs=0.01)
    assert curves.get_ylim()[1] > 1


def test_a_sweep_leaves_the_users_overview_alone(tmp_path):
    (tmp_path / "overview.pdf").write_text("mine")
    with pytest.raises(InputError, match="left alone"):
        write_overview([record()], tmp_path)
    assert [path.read_text() for path in tmp_path.glob("overview.*")] == ["mine"]
