"""Reports name each run's objective and bound, and judge it by what it was trained for."""

import csv
import io
import json
from dataclasses import replace

import pytest

from ibpbench.backends.objectives.loss import Loss
from ibpbench.backends.objectives.methods import METHODS, CrownIBP
from ibpbench.suite.reports.charts import errors as error_charts
from ibpbench.suite.reports.charts import histories as history_charts
from ibpbench.suite.reports.charts.figures import charts
from ibpbench.suite.reports.query.groups import group_runs
from ibpbench.suite.reports.query.selection import select
from ibpbench.suite.reports.query.trainings import criterion
from ibpbench.suite.reports.tables.export import csv_text, json_text
from ibpbench.suite.reports.tables.summary import convergence_text
from ibpbench.suite.sweep.spec.objectives import objective_settings
from tests.suite.reports.records import record, trained, validated
from tests.suite.reports.test_convergence import TEST, TRAIN, prose, table
from tests.suite.reports.test_figures import drawn, figure_named, heights

MARKUP = r"=<script>_x *$\nonsense$*"


def also_by_crown_ibp(run):
    """With a second score beside each, whose certified error is half of IBP's."""
    tighter = [
        replace(s, bound="crown-ibp", certified_error=s.certified_error / 2, attack_error=None)
        for s in run.scores
    ]
    return replace(run, scores=[*tighter, *run.scores])


def study(**shared):
    return [
        record((1, 0, 0), **shared),
        record((1, 0.4, 0.2), eps=0.1, l1=1e-5, **shared),
        trained("pgd", (1, 0.5, 0), using={"steps": 5}, **shared),
        *(trained("sabr", using={"shrink": s, "steps": 3}, **shared) for s in (0.6, 0.2)),
        trained("ideas:CCIBP", code="c" * 16, using={"alpha": 0.5}, **shared),
    ]


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].texts]


@pytest.mark.parametrize("method", [*(kind() for kind in METHODS.values()), CrownIBP(beta_end=0.5)])
def test_the_criterion_is_the_one_that_training_used(method):
    assert criterion(objective_settings(method)).lower() == Loss(method).criterion


def test_rows_are_named_for_their_methods_whose_settings_are_no_columns():
    runs = [run for run in study() if not run.settings["l1"]]
    found = table(runs[::-1])
    assert list(found)[:3] == ["width", "training", "status"]
    assert found["training"] == [
        "standard ε=0",
        "PGD ε=0.1",
        "SABR shrink=0.2 ε=0.1",
        "SABR shrink=0.6 ε=0.1",
        "ideas:CCIBP ε=0.1",
    ]
    assert (
        "Objective PGD: steps 5 Objective SABR: steps 3 Objective ideas:CCIBP: alpha 0.5, "
        "code #cccccccc"
    ) in prose(runs)


def test_a_pgd_run_that_ibp_cannot_certify_has_converged():
    runs = [trained("pgd", (1, 0, 0)), record((1, 1, 0))]
    found = table(runs)
    assert found[TRAIN] == ["0%", "100%"]
    assert found["judged train error"] == ["0%", "0% by attack"]
    assert found["epochs to 0%"] == ["2", "1 by attack"]
    _, pgd = json.loads(json_text(runs))
    assert (pgd["objective"], pgd["judged_by"], pgd["epochs_to_zero"]) == ("pgd", "attack", 1)


@pytest.mark.parametrize(
    ("changes", "labels"),
    [
        ([{"code": "a" * 16}, {"code": "b" * 16}], ["m:f #aaaaaaaa", "m:f #bbbbbbbb"]),
        ([{"using": {"k": 10}}, {"using": {"k": 9}}], ["m:f k=9", "m:f k=10"]),
        ([{"using": {"k": v}} for v in (1, True, "1")], ["m:f k=1", "m:f k=true", 'm:f k="1"']),
        ([{"using": {"k": None}}, {}], ["m:f", "m:f k=null"]),
        ([{"using": {"k": [n, {}]}} for n in (1, 2)], ["m:f k=[1, {}]", "m:f k=[2, {}]"]),
    ],
)
def test_versions_and_settings_are_never_pooled(changes, labels):
    runs = [trained("m:f", seed=seed, **{"code": "a" * 16} | c) for seed, c in enumerate(changes)]
    assert table(runs)["training"] == [f"{label} ε=0.1" for label in labels]


def test_only_a_built_in_objective_is_standard_training_at_radius_0():
    runs = [record(), trained("pgd", eps=0.0), trained("m:f", code="a" * 16, eps=0.0)]
    assert table(runs)["training"] == ["standard ε=0", "standard (PGD) ε=0", "m:f ε=0"]
    assert table(runs)["epochs to 0%"] == ["2", ">2", ">2 by attack"]


def test_each_bound_has_its_own_figures():
    shared = {"eps": 0.1, "eval_eps": [0.1], "attack": True}
    runs = [also_by_crown_ibp(record((1, 0.19), **shared)), record((1, 0.19), seed=1, **shared)]
    found = table(runs)
    assert (found[TRAIN], found[TEST]) == (["19.00%"], ["20.00%"])
    assert found["CROWN-IBP (real) train error own ε"] == ["9.50% (1 of 2 runs)"]
    assert found["CROWN-IBP (real) test error own ε"] == ["10.00% (1 of 2 runs)"]
    assert found["PGD test error own ε"] == ["15.00%"]
    row = next(csv.DictReader(io.StringIO(csv_text(runs))))
    errors = row["test_certified_error"], row["test_crown_ibp_certified_error@0.1"]
    assert list(map(float, errors)) == pytest.approx([0.2, 0.1])
    radii = drawn(error_charts.overview_chart, runs)[2]
    assert radii.get_ylabel() == "CROWN-IBP-certified test error"
    assert heights(radii)[0][1] == pytest.approx(0.1)


def test_a_run_in_two_folders_keeps_the_scores_of_both_bounds():
    run = record((1, 0.19), eps=0.1)
    found = table([run, also_by_crown_ibp(run)])
    assert (found[TEST], found["CROWN-IBP (real) test error own ε"]) == (["20.00%"], ["10.00%"])


def test_methods_with_their_own_settings_share_panels_but_a_bound_and_an_attack_do_not():
    certified, attack = drawn(history_charts.curves_chart, study())
    assert certified.get_ylabel() == "IBP-certified training error"
    assert heights(certified) == [[1, 0, 0], *[[1, 1, 1]] * 4, [1, 0.4, 0.2]]
    assert attack.get_ylabel() == "training error under attack"
    assert heights(attack) == [[1, 0.5, 0], *[[1, 0.5, 0.25]] * 3]
    assert legend_of(attack.figure)[:3] == ["standard ε=0", "IBP ε=0.1", "PGD ε=0.1"]
    assert "each with its own l1" in attack.figure.get_suptitle()


@pytest.mark.parametrize(
    ("other", "label", "errors"),
    [
        (record((1, 1, 0.3), eps=0.1), "IBP-certified training error", [0.3, 1]),
        (record((1, 1, 0.3)), "training error under attack", [0.3, 0.25]),
    ],
)
def test_the_overview_has_one_kind_of_error_on_an_axis(other, label, errors):
    for axes in drawn(error_charts.overview_chart, [other, trained("pgd")]):
        assert (axes.get_ylabel(), [line[-1] for line in heights(axes)]) == (label, errors)


def test_methods_are_compared_at_the_same_radii():
    shared = {"eval_eps": [0.1], "attack": True}
    runs = [record((1, 1, 0.1), **shared), trained("pgd", certified=(1, 1, 0.6), **shared)]
    certified, attack = drawn(error_charts.methods_chart, runs)
    assert legend_of(attack.figure) == ["standard ε=0", "PGD ε=0.1"]
    assert (certified.get_title(), certified.get_ylabel()) == ("IBP-certified", "test error")
    assert heights(certified) == [pytest.approx([0.06, 0.21]), pytest.approx([0.31, 0.61])]
    assert heights(attack)[1] == pytest.approx([0.31, 0.4575])


def test_held_out_curves_are_drawn_for_the_runs_that_have_them():
    columns = {"held_out_clean_error": [0.5, 0.2, 0.1], "held_out_certified_error": [1, 0.4, 0.6]}
    runs = [record(eps=0.1, columns=columns), record()]
    clean, certified = figure_named("held-out-curves", map(validated, runs)).axes
    assert (heights(clean), heights(certified)) == ([[0.5, 0.2, 0.1]], [[1, 0.4, 0.6]])
    assert certified.get_ylabel() == "IBP-certified validation error"
    assert "held-out-curves" not in [chart.name for chart in charts(group_runs(runs[1:]))]


@pytest.mark.parametrize(("first", "scale"), [(None, "linear"), (1.0, "symlog")])
def test_geometric_evaluations_are_drawn_on_a_logarithmic_axis(first, scale):
    (axes,) = drawn(history_charts.curves_chart, [record(method="flow", geometric_from=first)])
    assert axes.get_xscale() == scale


def test_a_users_names_stay_text():
    named = {"code": "a" * 16, "model": "saved:0a", "model_file": MARKUP, "width": None}
    runs = [trained(f"{MARKUP}:f", using={MARKUP: MARKUP + end}, **named) for end in "ab"]
    for form, markup in ("markdown", "<script>"), ("latex", r"$\nonsense"), ("html", "<script>"):
        text = convergence_text(runs, form)
        assert "nonsense" in text
        assert markup not in text
    assert next(csv.DictReader(io.StringIO(csv_text(runs))))["objective"] == f"'{MARKUP}:f"
    for chart in charts(group_runs(runs)):
        chart.figure.draw_without_rendering()  # mathtext would fail on \nonsense


@pytest.mark.parametrize(
    ("model", "batch_norm", "words"),
    [("cnn7", False, "no"), ("cnn7", None, "yes"), ("cnn", True, "yes"), ("cnn", None, None)],
)
def test_batch_norm_is_stated_with_the_model(model, batch_norm, words):
    text = prose([record(model=model, batch_norm=batch_norm)])
    assert f"{model}, batch_norm {words}" in text if words else "batch_norm" not in text


def test_models_that_differ_in_their_usual_batch_norm_share_an_axis():
    runs = [record(model=model) for model in ("cnn", "cnn7")]
    assert table(runs)["batch_norm"] == ["no", "yes"]
    axes, _ = drawn(error_charts.overview_chart, runs)
    assert [tick.get_text() for tick in axes.get_xticklabels()][1] == "cnn7\nbatch_norm yes"


def test_a_saved_model_is_known_by_its_contents_and_named_by_its_file():
    files = [("0a", "net.onnx"), ("0a", "moved.onnx"), ("0b", "net.onnx")]
    runs = [
        record(model=f"saved:{digest}", model_file=file, width=None, seed=seed)
        for seed, (digest, file) in enumerate(files)
    ]
    found = table(runs)
    assert (found["model"], found["seeds"]) == (["net.onnx #0a", "net.onnx #0b"], ["2", "1"])
    assert select(runs, ["model=net.onnx #0b"]) == runs[2:]
    assert select(runs, ["model=net.onnx"]) == runs


@pytest.mark.parametrize(
    ("condition", "count"),
    [
        ("objective=SABR", 2),
        ("objective=ibp", 1),
        ("objective!=ibp", 5),
        ("training=standard", 1),
        ("objective.shrink=0.2", 1),
        ("objective_code=cccccccc", 1),
        ("objective=ideas.py:CCIBP", 1),
    ],
)
def test_where_picks_objectives(condition, count):
    assert len(select(study(), [condition])) == count


@pytest.mark.parametrize(
    ("eps", "text"),
    [(2 / 255, "2/255"), (0.5 / 255, "0.5/255"), (0.2, "0.2"), (0.00784, "0.00784")],
)
def test_a_radius_in_levels_of_a_byte_reads_as_a_fraction(eps, text):
    runs = [record(eps=eps, eval_eps=[eps]), record(eps=0.5, eval_eps=[eps])]
    assert f"IBP ε={text} " in convergence_text(runs)
    assert select(runs, [f"eps={text}"]) == select(runs, [f"eps={eps}"]) == runs[:1]
    assert f"test_certified_error@{eps}," in csv_text(runs)


def test_one_method_can_have_two_criteria():
    runs = [trained("crown-ibp", using={"beta_end": end}) for end in (0.0, 1.0)]
    assert table(runs)["judged train error"] == ["25.00%", "25.00% by CROWN-IBP"]
