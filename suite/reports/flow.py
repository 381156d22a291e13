"""A finished flow as tables, with its status and accuracy in words."""

from collections.abc import Mapping

from ibpbench.suite.flow.loop import FlowRecipe, FlowRun
from ibpbench.suite.render.table import Table, percent
from ibpbench.suite.reports.query.diagnostics import sections
from ibpbench.suite.reports.query.measures import is_share

_PROGRESS = {
    "loss": "mean loss",
    "certified_error": "certified error",
    "clean_error": "clean error",
    "seconds": "seconds",
}


def flow_report(run: FlowRun, recipe: FlowRecipe, title: str, form: str) -> str:
    """The history in one of the table's `FORMATS`. CSV has every column, at full precision."""
    history = run.history
    if form == "csv":
        rows = zip(*(column.tolist() for column in history.values()), strict=True)
        return Table(list(history), list(rows)).render(form)
    tables = [_table(run, _PROGRESS, title, _notes(run, recipe))]
    for name, headers, legend in sections(history):
        count = history["diagnostic_examples"][0]
        tables.append(_table(run, headers, f"{name}, on {count:,.0f} examples:", [legend]))
    return "\n\n".join(table.render(form) for table in tables)


def _table(run: FlowRun, headers: Mapping[str, str], title: str, notes: list[str]) -> Table:
    shown = {"time": "time", **headers}
    columns = [
        [percent(value) if is_share(name) else f"{value:.4g}" for value in run.history[name]]
        for name in shown
    ]
    return Table(list(shown.values()), list(zip(*columns, strict=True)), title, notes, labels=1)


def _notes(run: FlowRun, recipe: FlowRecipe) -> list[str]:
    time, error = run.history["time"][-1], run.history["certified_error"][-1]
    outcome = f"Status: {run.status}, with {percent(error)} certified error at time {time:g}."
    if run.status == "unfinished" and recipe.stop_early:
        outcome += " A larger --time, with --stop-early, follows the flow further."
    verdict = "is reached" if run.tol_reached else "was NOT reached"
    accuracy = (
        f"{run.history['steps'][-1]:,.0f} steps, the last of {run.step:.3g}; estimated relative "
        f"error of the loss {run.step_error:.2g}, so tol = {recipe.tol:g} {verdict}."
    )
    return [outcome, accuracy]
