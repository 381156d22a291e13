"""The report as one self-contained web page, with its figures as PNG and PDF beside it."""

import base64
import json
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from ibpbench import __version__
from ibpbench.suite.reports.figures import charts
from ibpbench.suite.reports.groups import Group, group_runs, only_ibp, partition, runs_of
from ibpbench.suite.reports.panels import Chart
from ibpbench.suite.reports.settings import frozen, shown, sort_key
from ibpbench.suite.reports.style import save_figure
from ibpbench.suite.reports.summary import summary
from ibpbench.suite.reports.table import Table
from ibpbench.suite.runs.record import RunRecord

_PIXELS_PER_INCH = 96  # a browser's, so that the figures' text is the size of the page's


def write_page(records: Iterable[RunRecord], folder: Path) -> Path:
    """Write report.html and its figures in `folder`, and return the path of the page."""
    groups = group_runs(records)
    runs = [run for group in groups for run in group.timed]
    source = files("ibpbench.suite.reports").joinpath("page.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    page = template.render(
        heading=_heading(groups),
        version=__version__,
        count=len(runs_of(groups)),
        summary=summary(groups, "html"),
        figures=[_saved(chart, folder) for chart in charts(groups)],
        tables=[
            table.render("html") for table in (_settings(runs), _data(groups), _machines(runs))
        ],
    )
    path = folder / "report.html"
    path.write_text(page, encoding="utf-8")
    return path


def _heading(groups: Sequence[Group]) -> str:
    if only_ibp(groups):
        return "Certified training with interval bound propagation"
    objectives = sorted({group.settings["objective"] for group in groups}, key=sort_key)
    return f"Training with {', '.join(dict.fromkeys(each.title for each in objectives))}"


def _saved(chart: Chart, folder: Path) -> dict[str, object]:
    png = save_figure(chart.figure, folder, chart.name).read_bytes()
    return {
        "name": chart.name,
        "caption": chart.caption,
        "width": round(chart.figure.get_figwidth() * _PIXELS_PER_INCH),
        "png": base64.b64encode(png).decode(),
    }


def _settings(runs: Sequence[RunRecord]) -> Table:
    rows = []
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        found = {frozen(r.settings[name]): r.settings[name] for r in runs if name in r.settings}
        texts = [
            f"{shown(name, key)} = {json.dumps(found[key])}"
            if name == "model" and isinstance(key, tuple)
            else shown(name, key)
            for key in sorted(found, key=sort_key)
        ]
        rows.append([name, ", ".join(texts)])
    return Table(["setting", "values"], rows)


def _data(groups: Sequence[Group]) -> Table:
    sets = {group.settings["data"]: group.runs[0].data for group in groups}
    rows = [[name, ", ".join(d.classes), d.description, d.digest[:16]] for name, d in sets.items()]
    return Table(["data", "classes", "description", "digest"], rows)


def _machines(runs: Sequence[RunRecord]) -> Table:
    def place(run: RunRecord) -> tuple[str, ...]:
        where = run.environment
        versions = ", ".join(f"{name} {version}" for name, version in where.versions.items())
        return run.settings["backend"], where.hardware, where.device, where.precision, versions

    rows = [[*key, len(same)] for key, same in sorted(partition(runs, place).items())]
    return Table(["backend", "hardware", "device", "precision", "versions", "runs"], rows)
