"""The default table: a preset of columns, for groups of one data set and method."""

from collections.abc import Iterator, Sequence
from functools import partial

from ibpbench.suite.render.table import percent
from ibpbench.suite.reports.query import measures
from ibpbench.suite.reports.query.groups import Group, runs_of, split_by
from ibpbench.suite.reports.query.scores import Metric, common_radii, held_out, metrics
from ibpbench.suite.reports.tables.columns import ABSENT, Column
from ibpbench.suite.reports.tables.quantities import Quantity, error_quantity, judged_by, to_zero
from ibpbench.suite.runs.record import UNKNOWN

_ERRORS = {
    "clean": "clean error: the share misclassified. A tie counts as an error.",
    "certified": "{0.title} error: the share that this bound does not prove correct on the ε-box.",
    "attack": "PGD error: misclassified, or with a counterexample found. The true robust error "
    "lies between it and the certified error.",
}
_JUDGED = (
    "judged error: what each run was trained for, which gives its status and its time to 0%. That "
    "is IBP's bound unless the cell names another, or a brief attack, which proves nothing."
)
_TO_ZERO = "to 0%: the first evaluation with no training error at own ε (>N: none within N)."
_STEP_ERROR = "step error: the largest estimate of the flow's relative error."
_GAP = "Errors are means over backends. gap: the most that two differ in any error, on one seed."


def _status(group: Group) -> str:
    counts = group.statuses().most_common()
    text = ", ".join(status + f" ×{count}" * (len(counts) > 1) for status, count in counts)
    return text + " (tol missed)" * any(map(measures.missed_tol, group.runs))


STATUS, SEEDS = Column("status", _status), Column("seeds", Group.seed_count)


def default_columns(groups: Sequence[Group]) -> Iterator[Column]:
    """Everything in the table but the settings that name its rows."""

    def gap(group: Group) -> str:
        gaps = [gap for _, figure in errors for gap in group.gaps(figure.measure)]
        return percent(max(gaps)) if gaps else ABSENT

    runs, errors = runs_of(groups), _errors(groups)
    statuses, flow = {run.status for run in runs}, measures.is_flow(runs[0])
    meanings = [f"{name}: {text}." for name, text in measures.STATUSES.items() if name in statuses]
    yield STATUS._replace(notes=[" ".join(meanings)])
    if len({run.settings["seed"] for run in runs}) > 1:
        yield SEEDS._replace(notes=["±: the standard deviation over seeds, shown unless it is 0."])
    for metric, figure in errors:
        narrow = figure.header.replace(" error", "\nerror").replace("\nat ", "\n")
        header, (_, cell, notes) = narrow + "\nown ε" * figure.at_own_radius, figure.column(groups)
        yield Column(header, cell, [_ERRORS[metric.kind].format(metric), *notes])
    if any(map(judged_by, groups)):
        own = Quantity("judged\ntrain error", measures.own_error, is_share=True, basis=judged_by)
        yield own.column(groups)._replace(notes=[_JUDGED])
    yield to_zero(runs).column(groups)._replace(notes=[_TO_ZERO])
    if flow:
        yield Column("step\nerror", _step_error, [_STEP_ERROR])
    yield from _timings(groups, "seconds" if flow else "s per\nepoch")
    if any(gap(group) != ABSENT for group in groups):
        yield Column("backend\ngap", gap, [_GAP])


def hardware_marks(groups: Sequence[Group]) -> dict[str, str]:
    """A number such as " #2" for each kind of hardware, or nothing if there is only one."""
    kinds = sorted({run.environment.hardware for g in groups for run in g.timed} - {UNKNOWN})
    return {kind: f" #{index}" * (len(kinds) > 1) for index, kind in enumerate(kinds, 1)}


def _errors(groups: Sequence[Group]) -> list[tuple[Metric, Quantity]]:
    """Each error that some run has: at own ε, and then at the common radii."""
    runs, own = runs_of(groups), {group.settings["eps"] for group in groups}
    radii = [eps for eps in common_radii(runs) if own != {eps}]
    robust = [each for each in held_out(metrics(runs)) if each.kind != "clean"]
    found = [(each, error_quantity(each)) for each in metrics(runs)]
    found += [(each, error_quantity(each, eps)) for each in robust for eps in radii]
    return [pair for pair in found if any(group.count(pair[1].measure) for group in groups)]


def _step_error(group: Group) -> str:
    estimates = [value for seed in group.by_seed(measures.step_error).values() for value in seed]
    return f"{max(estimates):.1e}" if estimates else ABSENT


def _timings(groups: Sequence[Group], unit: str) -> Iterator[Column]:
    """A column for each backend on each kind of hardware, since times are never pooled."""
    names, marks = ["hardware", "backend"], hardware_marks(groups)
    parts = {group: {part.place(names): part for part in group.split(names)} for group in groups}
    timed = [
        part for found in parts.values() for part in found.values() if part.count(measures.pace)
    ]
    pace = Quantity("", measures.pace, digits=2).column(groups)

    def cell(place: tuple[object, ...], group: Group) -> object:
        return pace.cell(parts[group][place]) if place in parts[group] else ABSENT

    for first, *_ in split_by(timed, names):
        engine = first.settings["backend"] + marks.get(first.settings["hardware"], "")
        yield Column(f"{engine}\n{unit}", partial(cell, first.place(names)))
