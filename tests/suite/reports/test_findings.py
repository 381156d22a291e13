from ibpbench.suite.reports.findings import findings
from ibpbench.suite.reports.groups import group_runs
from tests.suite.reports.records import default_sweep, record, validated


def said(records):
    return findings(group_runs(records))


def test_the_findings_of_a_sweep():
    assert said(default_sweep()) == [
        "Standard training converged in 6 of 6 runs, first reaching 0% at epoch 1.",
        "IBP training converged in 6 of 24 runs (ε=0.001), first reaching 0% at epoch 2; "
        "12 ended unfinished, at 1.00% to 6.00% certified error.",
        "Where standard training reached 0%, IBP on the same network did so later in 3 rows and "
        "had not by the end in 9 rows.",
        "Training collapsed: IBP ε=0.04 in 6 of 6 runs.",
        "Ramping ε avoided the collapse in 3 of 3 rows: certified training error 4.00% to 6.00%, "
        "in place of 100%.",
        "From width 128 to 2048, certified training error rose in 2 and did not change in 1 of 3 "
        "IBP settings that did not collapse.",
        "IBP-certified test error at ε=0.04: 5.00% (standard training, 3 rows); 5.00% to 100% "
        "(IBP, 12 rows). To choose among a method's rows, sweep with --validation.",
        "The backends end with the same status in 15 of 15 cases, and their errors are identical.",
    ]


def test_the_opposite_results_give_the_opposite_findings():
    text = " ".join(
        said(
            [
                record((1, 1, 0)),
                record((1, 1, 0.5), backend="jax", lr=1.0),
                record((1, 1, 0), lr=1.0),
                record((1, 0, 0), eps=0.01),
                record((1, 1, 1), eps=0.04, status="collapsed"),
                record((1, 1, 1), eps=0.04, ramp=1.0, status="collapsed"),
            ]
        )
    )
    assert "sooner in 1 row" in text
    assert "avoided the collapse in 0 of 1 row." in text
    assert "same status in 0 of 1 case, and their errors differ by at most 50.00 points" in text


def test_a_row_is_singled_out_on_validation_data_and_never_on_test_data():
    runs = [record((1, 0), eval_eps=[0.01])]
    runs += [record((1, 0.1 * lr), eps=0.01, eval_eps=[0.01], lr=lr) for lr in (2, 3)]
    assert "lr" not in " ".join(said(runs))
    assert said(list(map(validated, runs)))[-1] == (
        "Lowest certified validation error at ε=0.01: 2.00% (standard training), against 21.00% "
        "(IBP ε=0.01, lr 2)."
    )


def test_rows_that_differ_in_something_else_are_not_compared():
    runs = [
        record(),
        record((1, 1, 1), eps=0.04, status="collapsed", lr=1.0),
        record((1, 1, 0.1), eps=0.04, ramp=1.0, lr=2.0),
        record((1, 1, 0.2), eps=0.04, ramp=1.0, lr=3.0, width=256),
    ]
    assert [text for text in said(runs) if text.startswith(("Where", "Ramping", "From"))] == []


def test_a_setting_that_lacks_the_greatest_width_still_counts():
    errors = {(1, 8): 0.1, (1, 64): 0.2, (2, 8): 0.3, (2, 16): 0.1, (3, 8): 0.3, (3, 16): 0.2}
    runs = [record((1, e), eps=0.01, lr=lr, width=width) for (lr, width), e in errors.items()]
    runs += [record((1, 1 / width), eps=0.01, lr=4, width=width) for width in (8, 16)]
    runs.append(record((1, 1), eps=0.01, lr=4, width=64, status="collapsed"))
    assert (
        "From each setting's least width to its greatest, certified training error fell in 2 and "
        "rose in 1 of 3 IBP settings that did not collapse."
    ) in said(runs)
