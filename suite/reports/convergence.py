"""The default table: a preset of columns, for groups of one data set and method."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from ibpbench.suite.reports import measures
from ibpbench.suite.reports.columns import ABSENT, Column
from ibpbench.suite.reports.groups import Group, runs_of, split_by
from ibpbench.suite.reports.measures import SPLITS, Measure
from ibpbench.suite.reports.quantities import Quantity, judged_by, to_zero
from ibpbench.suite.reports.scores import Metric, common_radii, held_out, metrics, on_split
from ibpbench.suite.reports.settings import radius_label
from ibpbench.suite.reports.table import percent
from ibpbench.suite.runs.record import UNKNOWN

_SEEDS = "±: the standard deviation over seeds, shown unless it is 0."
_CLEAN = "clean error: the share misclassified. A tie counts as an error."
_ATTACK = (
    "PGD attack error: misclassified, or with a counterexample found. The true robust error lies "
    "between it and the certified error."
)
_SAMPLE = "(first N): only the first N examples of the split. Compare it only with others of those."
_JUDGED = (
    "judged on train: each run's status and time to 0% follow what it was trained for. That is "
    "IBP's bound unless the cell names another, or a brief attack, which proves nothing."
)
_TO_ZERO = "to 0%: the first evaluation with no training error at own ε (>N: none within N)."
_STEP_ERROR = "step error: the largest estimate of the flow's relative error."
_GAP = (
    "Errors are means over backends. gap: the most that two backends differ in any error of the "
    "row, on one seed."
)


def _status(group: Group) -> str:
    counts = group.statuses().most_common()
    text = ", ".join(status + f" ×{count}" * (len(counts) > 1) for status, count in counts)
    return text + " (tol missed)" * any(map(measures.missed_tol, group.runs))


STATUS, SEEDS = Column("status", _status), Column("seeds", Group.seed_count)


def default_columns(groups: Sequence[Group]) -> Iterator[Column]:
    """Everything in the table but the settings that name its rows."""

    def column(span: str, figure: Quantity, note: str) -> Column:
        return figure.column(groups)._replace(span=span, note=note)

    def gap(group: Group) -> str:
        gaps = [gap for _, figure, _ in errors for gap in group.gaps(figure.measure)]
        return percent(max(gaps)) if gaps else ABSENT

    runs, errors = runs_of(groups), _errors(groups)
    statuses, flow = {run.status for run in runs}, measures.is_flow(runs[0])
    meanings = [f"{name}: {text}." for name, text in measures.STATUSES.items() if name in statuses]
    yield STATUS._replace(note=" ".join(meanings))
    if len({run.settings["seed"] for run in runs}) > 1:
        yield SEEDS._replace(note=_SEEDS)
    yield from (column(*error) for error in errors)
    if any(map(judged_by, groups)):
        own_error = Quantity("error", measures.own_error, is_share=True, basis=judged_by)
        yield column("judged on train", own_error, _JUDGED)
    yield column("time" if flow else "epochs", replace(to_zero(runs), header="to 0%"), _TO_ZERO)
    if flow:
        yield Column("error", _step_error, "step", _STEP_ERROR)
    yield from _timings(groups, "seconds" if flow else "s/epoch")
    if any(gap(group) != ABSENT for group in groups):
        yield Column("gap", gap, "backend", _GAP)


def hardware_marks(groups: Sequence[Group]) -> dict[str, str]:
    """A number such as " #2" for each kind of hardware, or nothing if there is only one."""
    kinds = sorted({measures.hardware(run) for g in groups for run in g.timed} - {UNKNOWN})
    return {kind: f" #{index}" * (len(kinds) > 1) for index, kind in enumerate(kinds, 1)}


def _errors(groups: Sequence[Group]) -> list[tuple[str, Quantity, str]]:
    """The span, figure and meaning of each error: at own ε, and then at the common radii."""
    runs, own = runs_of(groups), {group.settings["eps"] for group in groups}
    found: list[tuple[str, str, Measure, Metric]] = []
    for each in (errors := metrics(runs)):
        span = each.title + (" error" if each.kind == "clean" else "\nerror, own ε")
        found.append((span, on_split(each.split, ""), each.at(), each))
    for each, eps in product(held_out(errors), common_radii(runs)):
        if each.kind != "clean" and own != {eps}:  # or else it has its column already
            span = f"{each.title}\n{on_split(each.split)} at"
            found.append((span, radius_label(eps), each.at(eps), each))
    return [
        (_broken(span), Quantity(_broken(header), measure, is_share=True), _meaning(each))
        for span, header, measure, each in found
        if any(measure(run) is not None for run in runs)
    ]


def _broken(heading: str) -> str:
    return heading.replace(" (", "\n(")


def _meaning(error: Metric) -> str:
    if error.kind == "clean":  # every sample has a clean error
        return _CLEAN if error.split in SPLITS else _SAMPLE
    if error.kind == "attack":
        return _ATTACK
    how = "in the run's own precision"
    if "rigorous" in error.certifier:
        how = "with rounding accounted for, and within any time limit on each"
    return (
        f"{error.title} error: the share of examples that this bound does not prove correct on the "
        f"whole ε-box, {how}."
    )


def _step_error(group: Group) -> str:
    estimates = [value for seed in group.by_seed(measures.step_error) for value in seed]
    return f"{max(estimates):.1e}" if estimates else ABSENT


def _timings(groups: Sequence[Group], span: str) -> Iterator[Column]:
    """A column for each backend on each kind of hardware, since times are never pooled."""
    names, marks = ["hardware", "backend"], hardware_marks(groups)
    parts = {
        g: {p.place(names): p for p in g.split(names) if p.count(measures.pace)} for g in groups
    }
    pace = Quantity("", measures.pace, digits=2).column(groups)

    def cell(place: tuple[object, ...], group: Group) -> object:
        return pace.cell(parts[group][place]) if place in parts[group] else ABSENT

    for first, *_ in split_by((p for timed in parts.values() for p in timed.values()), names):
        mark = marks.get(first.settings["hardware"], "")
        yield Column(first.settings["backend"], partial(cell, first.place(names)), span + mark)
