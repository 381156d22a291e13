import math
from dataclasses import replace

import pytest

from ibpbench.errors import InputError
from ibpbench.suite.reports.query.selection import select
from ibpbench.suite.reports.tables.compact import Request, compact_table
from ibpbench.suite.reports.tables.summary import convergence_text
from ibpbench.suite.runs.record import Score
from tests.suite.reports.records import record, trained, validated


def asked(records, show, **flags):
    words = {n: v.split() if n not in ("accuracy", "spread") else v for n, v in flags.items()}
    return compact_table(records, Request(show.split(), **words))


def cells(records, show, **flags):
    return [list(row) for row in asked(records, show, **flags).rows]


def seeds(*errors, **settings):
    return [record((1, error), seed=seed, **settings) for seed, error in enumerate(errors)]


def verified(run, error, timeout):
    score = Score("test", run.settings["eps"], 0, error, math.nan, None, "complete", True, timeout)
    return replace(run, scores=[*run.scores, score])


def test_one_figure_by_rows_and_columns():
    runs = [*seeds(0.1, 0.3, width=8), *seeds(0.5, width=8, eps=0.1), *seeds(0, width=64)]
    table = asked(runs, "train.ibp", rows="width", columns="eps")
    assert (table.title, table.headers) == ("IBP (real) train error", ["width", "ε = 0", "ε = 0.1"])
    assert table.rows == [["8", "20.00±14.14%", "50.00%"], ["64", "0%", ""]]
    assert "Over 1 to 2 seeds" in str(table)


def test_several_figures_under_each_column():
    table = asked(seeds(0, lr=1.0) + seeds(0.2), "train.ibp train.clean", columns="lr")
    assert table.spans == ["lr = 1", "lr = 1", "lr = 10", "lr = 10"]
    assert table.rows == [["0%", "0%", "20.00%", "10.00%"]]


@pytest.mark.parametrize(
    ("figure", "text"),
    [
        ("test.clean", "11.00%"),
        ("test.attack", "15.75%"),
        ("test.ibp", "21.00%"),
        ("test.ibp@2/255", "21.78%"),
        ("test.complete", "17.00%"),
        ("seconds", "90"),
        ("pace", "30"),
        ("minutes", "2"),
        ("to_zero", "1"),
        ("collapsed", "0 of 1"),
        ("unfinished", "1 of 1"),
        ("seeds", "1"),
        ("lr", "10"),
        ("first.tightness", "0.5"),
        ("least.tightness", "0.125"),
        ("greatest.tightness", "0.5"),
        ("last.tightness", "0.25"),
        ("tightness", "0.25"),
        ("tightness@1", "0.125"),
        ("certified_error@2", "40.00%"),
        ("last.tightness/first.tightness", "0.5"),
        ("least.lambda_min", "0"),
        ("last.lambda_min", "3"),
    ],
)
def test_each_figure(figure, text):
    columns = {"tightness": [0.5, 0.125, math.nan, 0.25], "eval_seconds": [0, 10, 20, 30]}
    columns |= {"lambda_min": [5, 1e-9, 4, 3], "noise_floor": [1e-8] * 4}
    scored = {"eps": 0.1, "eval_eps": [2 / 255], "attack": True}
    run = record((1, 0, 0.4, 0.2), columns=columns, seconds=30, **scored)
    assert cells([verified(run, 0.17, 5.0)], figure) == [[text]]


def test_accuracy_and_the_ways_to_show_a_spread():
    runs = seeds(0.1, 0.3)
    table = asked(runs, "train.ibp", accuracy=True)
    assert (table.headers, table.rows) == (
        ["IBP (real)\ntrain accuracy\nat ε=0"],
        [["80.00±14.14%"]],
    )
    assert cells(runs, "train.ibp", spread="range") == [["10.00% to 30.00%"]]
    assert cells(runs, "train.ibp", spread="none") == [["20.00%"]]


def test_differences_are_paired_by_seed():
    runs = seeds(0.1, 0.5, 0.9) + seeds(0.2, 0.6, 1, lr=20.0) + seeds(0.1, 0.3, lr=30.0)
    runs.append(record((1, 0.5), lr=40.0, seed=7))
    assert cells(runs, "train.ibp", baseline="lr=10") == [
        ["10", "50.00±40.00%"],
        ["20", "+10.00%"],
        ["30", "-10.00±14.14% (2 of 3 seeds)"],
        ["40", "no baseline"],
    ]
    assert cells(runs, "train.ibp", baseline="lr=10", accuracy=True)[1] == ["20", "-10.00%"]


def test_a_baseline_is_taken_from_the_same_row():
    runs = seeds(0.1, width=8) + seeds(0.3, width=8, eps=0.1) + seeds(0.4, width=16, eps=0.1)
    found = cells(runs, "train.ibp", rows="width", columns="eps", baseline="eps=0")
    assert found == [["8", "10.00%", "+20.00%"], ["16", "", "no baseline"]]


def test_methods_are_rows_in_their_usual_order_at_one_radius():
    shared = {"eval_eps": [0.1]}
    runs = [trained("sabr", using={"shrink": 0.4}, **shared), record((1, 1, 0), **shared)]
    runs.append(record((1, 1, 0.2), eps=0.1, **shared))
    table = asked(runs, "test.ibp@0.1", rows="objective", baseline="objective=standard")
    assert table.rows == [["standard", "11.00%"], ["IBP", "+10.00%"], ["SABR", "+89.00%"]]
    assert "The cells also differ in eps." in table.notes
    with pytest.raises(InputError, match=r"own ε.*test.ibp@0.1"):
        asked(runs, "test.ibp", rows="objective")
    labels = [row[0] for row in cells(runs, "test.ibp", rows="training")]
    assert labels == ["standard ε=0", "IBP ε=0.1", "SABR ε=0.1"]


@pytest.mark.parametrize(
    ("other", "name"),
    [
        (record(lr=1.0, seed=1), "lr"),
        (record(eval_every=2, seed=1), "eval_every"),
        (record(dtype="float64"), "dtype"),
        (replace(record(), data=replace(record().data, digest="e" * 64)), "data"),
        (trained("pgd", eps=0.0), "training"),
    ],
)
def test_a_cell_never_averages_over_a_setting(other, name):
    with pytest.raises(InputError, match=f"would average runs that differ in {name}:"):
        asked([record(), other], "train.clean", rows="width")
    assert len(cells([record(), other], "train.clean", rows=name)) == 2


@pytest.mark.parametrize(("name", "value"), [("backend", "jax"), ("hardware", "Another")])
def test_times_are_never_pooled(name, value):
    runs = [record(seconds=4), record(seconds=1, **{name: value})]
    assert cells(runs, "pace train.clean") == [["1", "4", "0%"]]
    assert cells(runs, "pace", columns=name) == [["1", "4"]]
    slower = [record(seconds=6, lr=20.0), record(seconds=2, lr=20.0, **{name: value})]
    assert cells(runs + slower, "pace", baseline="lr=10")[1] == ["20", "+1", "+2"]


def test_epochs_flow_time_and_seconds_to_any_error():
    run = record((0.5, 0.07, 0.2, 0.007, 0.004), seconds=3)
    figures = "epochs_to@7% epochs_to@0.069 seconds_to@0.7% epochs_to@0.1% seconds_to@0%"
    assert cells([run], figures) == [["1", "3", "9", ">4", ">12"]]
    flow = record((0.5, 0.1, 0.01), method="flow", columns={"time": [0, 0.25, 0.5]})
    assert cells([flow, run], "time_to@1% epochs_to@1%", rows="method") == [
        ["flow", "0.5", "-"],
        ["steps", "-", "3"],
    ]


def test_a_rate_that_is_scaled_with_the_width_is_one_setting():
    runs = [record((1, f / w), width=w, lr=f * w) for w in (3, 6) for f in (0.1, 0.2)]
    assert cells(runs, "lr", rows="width", columns="lr_per_width")[1][1] == "0.6000000000000001"
    assert cells(runs, "chosen", best="train.ibp", rows="width")[0] == ["3", "lr_per_width 0.1"]
    assert asked(runs, "seeds").headers == ["width", "lr_per_width", "seeds"]
    assert len(cells(runs, "seeds", rows="lr", best="loss")) == 3
    assert select(runs, ["lr_per_width=0.1"]) == runs[::2]
    assert "lr_per_width 0.1" in " ".join(convergence_text(runs[::2]).split())
    assert "lr_per_width" not in convergence_text([record(width=3), record(width=6)])


def test_runs_that_went_wrong_are_owned_up_to():
    runs = [record((1, 0.1)), record((1, 1), seed=1, status="diverged")]
    runs += [record((1, 0.5), seed=2, status="collapsed"), record((), status="failed", lr=20.0)]
    table = asked(runs, "train.ibp to_zero")
    assert table.rows == [["10", "30.00±28.28% (2 of 3 runs)", ">1"], ["20", "failed", "failed"]]
    assert table.notes[-1] == "The figures include 1 collapsed run."


def test_two_time_limits_are_two_figures():
    runs = [verified(record(eps=0.1), 0.2, 5.0), verified(record(eps=0.1, seed=1), 0.1, 30.0)]
    with pytest.raises(InputError, match=r"test\.complete-30s"):
        asked(runs, "test.complete")
    assert cells(runs, "test.complete-5s") == [["20.00% (1 of 2 runs)"]]


def test_a_bound_without_a_time_limit_keeps_its_name_beside_one_with():
    runs = [verified(record(eps=0.1), 0.2, None), verified(record(eps=0.1, seed=1), 0.1, 30.0)]
    assert cells(runs, "test.complete test.complete-30s") == [
        ["20.00% (1 of 2 runs)", "10.00% (1 of 2 runs)"]
    ]


def test_a_table_says_when_a_certified_error_was_not_proved():
    old = record((1, 0.2), eps=0.1, attack=True)
    proof = {"rigorous": True, "certified_error": 0.25, "attack_error": None}
    new = replace(old, scores=[replace(score, **proof) for score in old.scores])
    assert "rounding" in str(asked([new, record(eps=0.1, seed=1)], "test.ibp"))
    both = asked([old, new], "test.ibp test.attack")
    assert (both.rows, "rounding" in str(both)) == ([["25.00%", "15.75%"]], False)


def test_a_row_for_each_epoch():
    runs = [record((1, 0.4, 0.2)), record((1, 0), seed=1, epochs=2)]
    assert cells(runs, "train.ibp test.clean", rows="epoch", spread="none") == [
        ["0", "100%", "-"],
        ["1", "20.00%", "1.00% (1 of 2 runs)"],
        ["2", "20.00% (1 of 2 runs)", "11.00% (1 of 2 runs)"],
    ]


@pytest.mark.parametrize(
    ("show", "flags", "message"),
    [
        ("test.ipb", {}, "did you mean 'test.ibp'"),
        ("colapsed", {}, "did you mean 'collapsed'"),
        ("least.los", {}, "did you mean 'loss'"),
        ("test.ibp@0.3", {}, "--eval-eps 0.3"),
        ("test.ibp@x", {}, "@ takes a radius"),
        ("loss@99", {}, "none recorded loss at 99"),
        ("epochs_to@1", {}, "as in epochs_to@1%"),
        ("seconds_to", {}, "as in epochs_to@1%"),
        ("time_to@1%", {}, "steps have epochs_to"),
        ("to_zero", {"rows": "epoch"}, "of a whole run"),
        ("loss/first.loss", {"rows": "epoch"}, "of a whole run"),
        ("seeds", {"rows": "widht"}, "did you mean 'width'"),
        ("seeds", {"baseline": "lr=10"}, "needs lr among --rows"),
        ("seeds", {"baseline": "lr=3", "rows": "lr"}, "the table's values: 10"),
    ],
)
def test_mistakes_are_named(show, flags, message):
    with pytest.raises(InputError, match=message):
        asked([record()], show, **flags)


def test_each_rows_best_setting_is_chosen_on_validation():
    runs = [record((1, 1, 0.1 * lr), eps=0.1, lr=lr) for lr in (3, 2)]
    for shrink, error in (0.2, 0.4), (0.4, 0.3):
        runs.append(trained("sabr", certified=(1, 1, error), using={"shrink": shrink}))
    assert cells(list(map(validated, runs)), "chosen validation.ibp", best="validation.ibp") == [
        ["IBP", "lr 2", "21.00%"],
        ["SABR", "shrink 0.4", "31.00%"],
    ]


def test_the_best_is_the_best_over_seeds_and_later_figures_break_ties():
    runs = seeds(0, 0.5, lr=1.0) + seeds(0.2, 0.2, lr=2.0)
    assert cells(runs, "lr train.ibp", best="train.ibp", rows="seed") == [
        ["0", "2", "20.00%"],
        ["1", "2", "20.00%"],
    ]
    tied = [record((1, 1, 0), lr=1.0), record((1, 0, 0), lr=2.0)]
    assert cells(tied, "lr", best="train.ibp to_zero") == [["2"]]


@pytest.mark.parametrize("status", ["collapsed", "diverged"])
def test_a_setting_with_a_run_that_went_wrong_is_not_the_best(status):
    runs = [record((1, 0.1), lr=1.0), record((1, 0.5), lr=1.0, seed=1, status=status)]
    assert cells([*runs, record((1, 0.9))], "lr", best="train.ibp") == [["10"]]


@pytest.mark.parametrize("figure", ["test.ibp", "least.held_out_loss", "loss/test.clean"])
def test_nothing_is_chosen_on_the_test_set(figure):
    with pytest.raises(InputError, match="on the test set"):
        asked([record(columns={"held_out_loss": [3, 2, 1]})], "lr", best=f"train.ibp {figure}")


def test_radii_compete_only_at_a_common_one():
    runs = [record((1, e), eps=eps, eval_eps=[0.3]) for eps, e in ((0.1, 0.1), (0.3, 0.2))]
    with pytest.raises(InputError, match="differ in eps"):
        asked(runs, "eps", best="train.ibp", rows="width")
    assert cells(runs, "eps", best="train.ibp@0.3", rows="width") == [["128", "0.3"]]


def test_rounding_breaks_no_tie_and_invents_no_spread():
    assert 0.1 + 0.2 > 0.15 + 0.15
    runs = [record((0, e), lr=1.0, seed=seed) for seed, e in enumerate([0.1, 0.2])]
    runs += [record((1, 0.15), lr=2.0, seed=seed) for seed in range(2)]
    assert cells(runs, "lr", best="train.ibp first.loss") == [["1"]]
    runs = [record((1, 0.1)), record((1, 0.2), backend="jax"), record((1, 0.15), seed=1)]
    assert cells(runs, "train.ibp") == [["15.00%"]]


def with_eigenvalue(examples, **settings):
    columns = {"lambda_min": [2.0] * 3, "diagnostic_examples": [examples] * 3}
    return record(columns=columns, diagnostic_examples=examples, **settings)


@pytest.mark.parametrize(
    ("other", "criteria", "cause"),
    [
        (record(eps=0.1, clip=[0, 1]), "train.ibp", "clip"),
        (record(eps=0.2, eval_eps=[0.3]), "train.ibp@0.3 train.ibp", "eps"),
        (trained("pgd"), "to_zero", "by attack"),
        (record(eps=0.1, method="flow"), "to_zero", "method"),
        (record(eps=0.1, lr=1.0, hardware="Fast"), "seconds", "hardware"),
        (with_eigenvalue(4096, eps=0.1), "lambda_min", "on 256 examples, on 4,096"),
    ],
)
def test_the_best_is_chosen_only_among_runs_that_were_judged_alike(other, criteria, cause):
    runs = [with_eigenvalue(256, eps=0.1, eval_eps=[0.3]), other]
    with pytest.raises(InputError, match=f"differ in .*{cause}"):
        asked(runs, "lr", best=criteria, rows="width")


def test_by_default_each_box_has_its_own_best():
    runs = [record((1, 0.2), eps=0.1), record((1, 0.1), eps=0.1, clip=[0, 1])]
    assert cells(runs, "train.ibp", best="train.ibp") == [["0 1", "10.00%"], ["-", "20.00%"]]


def test_a_diagnostic_says_how_many_examples_it_saw():
    few, many = with_eigenvalue(256), with_eigenvalue(4096, lr=20.0)
    assert "on 256\nexamples" in asked([few], "least.lambda_min/first.lambda_min").headers[0]
    assert "on 256 examples" in convergence_text([few])
    assert cells([few, many], "lambda_min", rows="lr") == [
        ["10", "2 on 256 examples"],
        ["20", "2 on 4,096 examples"],
    ]


def test_a_network_that_died_has_no_last_tightness():
    runs = [
        record(seed=s, columns={"tightness": [0.1, 0.5, v]}) for s, v in enumerate([0.9, math.nan])
    ]
    assert cells(runs, "last.tightness least.tightness") == [["0.9 (1 of 2 runs)", "0.1"]]
    assert "0.9 (1 of 2 runs)" in convergence_text(runs)


def test_a_seed_that_diverged_on_both_sides_is_a_missing_pair():
    runs = [record((1, 0.1 * lr), lr=lr) for lr in (1, 2)]
    runs += [record((1, 1), lr=lr, seed=1, status="diverged") for lr in (1, 2)]
    assert cells(runs, "train.ibp", baseline="lr=1")[1] == ["2", "+10.00% (1 of 2 seeds)"]


def test_a_flag_that_would_do_nothing_is_refused():
    with pytest.raises(InputError, match="--accuracy needs"):
        asked([record()], "loss seeds", accuracy=True)
    with pytest.raises(InputError, match="--baseline needs"):
        asked([record()], "seeds", rows="lr", baseline="lr=10")
    with pytest.raises(InputError, match="eps twice"):
        asked([record()], "loss", rows="eps", columns="eps")
