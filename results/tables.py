"""The page's tables."""

from collections.abc import Callable, Sequence

from ibpbench.suite.reports.columns import ABSENT, error_cell, number, span_of
from ibpbench.suite.reports.groups import Group, split_by
from ibpbench.suite.reports.measures import Measure, error, first_zero, positions
from ibpbench.suite.reports.settings import shown
from ibpbench.suite.reports.table import Table, percent
from results.study import TRAIN_ERROR, best_by_width, study

Cell = Callable[[Group], str]


def tables() -> dict[str, Table]:
    """Each table, under the name that marks its place in the page."""
    paper, width = study("paper"), study("width")
    robust_test = {
        "clean test": _error(error("clean", "test")),
        "PGD test": _error(error("attack", "test")),
        "IBP test": _error(error("certified", "test")),
    }
    validation = {
        "clean validation": _error(error("clean", "validation")),
        "IBP validation": _error(error("certified", "validation")),
    }
    return {
        "errors": _by_width(paper, "eps", _error(TRAIN_ERROR)),
        "test-errors": _by_width(paper, "eps", _error(error("certified", "test"))),
        "epochs": _by_width(paper, "eps", _epochs_to_zero),
        "eigenvalues": _by_width(paper, "eps", _least_eigenvalue),
        "whole-set": _by_epoch(study("spectrum")),
        "loss": _by_width(paper, "eps", _loss_factors),
        "backends": _listing(
            [group for group in paper if group.gap(TRAIN_ERROR) is not None],
            ["width", "eps"],
            {"training": _gap(TRAIN_ERROR), "test": _gap(error("certified", "test"))},
        ),
        "rates": _by_width(width, "lr", _error(TRAIN_ERROR)),
        "best-rates": _listing(
            best_by_width(width),
            ["width", "lr"],
            {
                "IBP training": _error(TRAIN_ERROR),
                "epochs to 0%": _epochs_to_zero,
                "IBP test": _error(error("certified", "test")),
            },
        ),
        "collapse": _by_width(study("collapse"), "eps", _collapses),
        "rescue": _listing(
            [same[0] for same in split_by(study("rescue"), ["width", "ramp", "lr"])],
            ["width", "optimizer", "lr", "ramp"],
            {"IBP training": _error(TRAIN_ERROR), "epochs to 0%": _epochs_to_zero, **robust_test},
        ),
        "cnn": _by_experiment(["cnn-best", "cnn-batch-norm", "cnn"]),
        "cnn-best-tuning": _listing(study("cnn-best-tuning"), ["model", "lr", "shi"], validation),
        "cnn-tuning": _listing(
            study("cnn-tuning"), ["epochs", "ramp", "lr", "train_eps"], validation
        ),
    }


def _by_width(groups: Sequence[Group], across: str, cell: Cell) -> Table:
    values = sorted({group.settings[across] for group in groups})
    rows = []
    for same_width in split_by(groups, ["width"]):
        cells = {group.settings[across]: cell(group) for group in same_width}
        rows.append([_setting(same_width[0], "width"), *map(cells.get, values)])
    symbol = "ε" if across == "eps" else across
    return Table(["width", *(f"{symbol} = {shown(across, value)}" for value in values)], rows)


def _listing(groups: Sequence[Group], settings: Sequence[str], cells: dict[str, Cell]) -> Table:
    rows = [
        [*(_setting(g, name) for name in settings), *(cell(g) for cell in cells.values())]
        for g in groups
    ]
    return Table([*settings, *cells], rows)


def _setting(group: Group, name: str) -> str:
    value = group.settings[name]
    if name == "model" and not isinstance(value, str):
        return f"{len(value)} layers"
    return f"{value:,}" if name == "width" else shown(name, value)


def _by_experiment(names: Sequence[str]) -> Table:
    measures = error("clean", "test"), error("certified", "test")
    clocks = "seconds", "compile_seconds", "eval_seconds"
    rows = [
        [
            name,
            run.settings["backend"],
            _setting(group, "epochs"),
            *(percent(measure(run) or 0) for measure in measures),
            f"{sum(run.history[clock][-1] for clock in clocks) / 60:.1f}",
        ]
        for name in names
        for group in study(name)
        for run in group.runs
    ]
    return Table(["experiment", "backend", "epochs", "clean test", "IBP test", "minutes"], rows)


def _by_epoch(groups: Sequence[Group]) -> Table:
    rows = [
        [
            _setting(group, "eps"),
            number(epoch),
            percent(run.history["certified_error"][row]),
            *(number(run.history[column][row], 2) for column in ("lambda_min", "noise_floor")),
        ]
        for group in groups
        for run in group.runs
        for row, epoch in enumerate(positions(run))
    ]
    return Table(["ε", "epoch", "IBP training", "λ_min", "noise floor"], rows)


def _error(measure: Measure) -> Cell:
    return lambda group: error_cell(group.spread(measure))


def _gap(measure: Measure) -> Cell:
    return lambda group: percent(group.gap(measure) or 0)


def _epochs_to_zero(group: Group) -> str:
    reached = [epoch for run in group.runs if (epoch := first_zero(run)) is not None]
    if not reached:
        return "never"
    some = len(reached) < len(group.runs)
    return span_of(reached) + f" ({len(reached)} of {len(group.runs)} runs)" * some


def _least_eigenvalue(group: Group) -> str:
    """The mean at the start, and the least of any run at any time."""
    pairs = [
        pair
        for run in group.runs
        for pair in zip(run.history["lambda_min"], run.history["noise_floor"], strict=True)
    ]
    start = group.mean(lambda run: run.history["lambda_min"][0]) or 0
    least = "0" if any(value <= floor for value, floor in pairs) else number(min(pairs)[0], 2)
    return f"{number(start, 2)} → {least}"


def _loss_factors(group: Group) -> str:
    """By how much the loss is divided from epoch 30 to 50, and from 50 to 70."""
    if "collapsed" in group.statuses():
        return "collapsed"

    def factor(start: int) -> str:
        before, after = (group.mean(_at("loss", epoch)) for epoch in (start, start + 20))
        return number(before / after, 2) if before and after else ABSENT

    return " then ".join(map(factor, (30, 50)))


def _at(column: str, epoch: int) -> Measure:
    return lambda run: run.history[column][positions(run).index(epoch)]


def _collapses(group: Group) -> str:
    count, errors = group.statuses()["collapsed"], [TRAIN_ERROR(run) or 0 for run in group.runs]
    return span_of(errors, percent) + f" ({count} collapsed)" * bool(count)
