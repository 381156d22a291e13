"""The figures of a set of runs."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from ibpbench.suite.files import OutputFolder
from ibpbench.suite.reports import backend_charts, error_charts, history_charts
from ibpbench.suite.reports.groups import Group, group_runs, pooled
from ibpbench.suite.reports.panels import Chart, TrainingStyles, panel_settings
from ibpbench.suite.reports.sizes import main_axis, size_axes
from ibpbench.suite.reports.style import save_figure
from ibpbench.suite.runs.record import RunRecord
from ibpbench.suite.runs.store import LOCKS


def write_overview(records: Iterable[RunRecord], folder: str | Path) -> Path:
    """Write overview.png and overview.pdf in `folder`, and return the path of the PNG."""
    groups = pooled(group_runs(records))
    chart = error_charts.overview_chart(groups, TrainingStyles(groups))
    output = OutputFolder(Path(folder), "report")  # a report in the same folder may replace it
    # Several sweeps may share the folder, and finish together.
    with FileLock(output.path / LOCKS / chart.name), output.replacing(keep_earlier=True) as staged:
        return output.path / save_figure(chart.figure, staged, chart.name).name


def charts(groups: Sequence[Group]) -> Iterator[Chart]:
    """Every figure that `groups` have the data for."""
    # Runs that recorded different things are pooled, except in figures of what they recorded.
    groups, apart = pooled(groups), pooled(groups, also=())
    styles = TrainingStyles(groups)
    # With a row for each of several settings, the overview would only repeat the figures below.
    if not panel_settings(groups, main_axis(groups).inside):
        yield error_charts.overview_chart(groups, styles)
    for axis in size_axes(groups):
        yield error_charts.size_chart(axis, styles)
        yield error_charts.map_chart(axis)
    yield history_charts.curves_chart(groups, styles)
    optional = (
        history_charts.history_chart(apart, styles, "held-out-curves"),
        error_charts.methods_chart(groups, styles),
        history_charts.history_chart(apart, styles, "gram-diagnostics"),
        history_charts.layer_chart(apart, styles),
        history_charts.history_chart(apart, styles, "tightness"),
        backend_charts.speed_chart(groups),
        backend_charts.agreement_chart(groups, styles),
    )
    yield from filter(None, optional)
