"""The experiment `collapse`: where runs collapse, and how well that is known before training."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from matplotlib.figure import Figure

from ibpbench.suite.render.style import series_style
from ibpbench.suite.render.table import Table
from ibpbench.suite.reports.charts.panels import PanelGrid
from ibpbench.suite.reports.query.diagnostics import sample
from ibpbench.suite.reports.query.groups import Group, runs_of, split_by
from ibpbench.suite.reports.query.settings import shown
from ibpbench.suite.theory.collapse import THRESHOLD
from results.study import study

DATA = {"collapse": "MNIST 2 v 5", "collapse-fashion": "Fashion-MNIST, T-shirt v dress"}


def collapse_radii() -> Table:
    """For each start, width and rate, the radii at which the first and the last seed collapse."""
    groups = study("collapse")
    starts = [same[0].settings["nonzeros"] for same in split_by(groups, ["nonzeros"])][::-1]
    rows = []
    for same in split_by(groups, ["lr", "width"]):
        cells = [_onset([g for g in same if g.settings["nonzeros"] == k]) for k in starts]
        rows.append([*(shown(name, same[0].settings[name]) for name in ("lr", "width")), *cells])
    return Table(["lr", "width", *(f"{shown('nonzeros', k)} nonzeros" for k in starts)], rows)


def _onset(groups: Sequence[Group]) -> str:
    if not groups:
        return ""
    radii = sorted(group.settings["eps"] for group in groups)
    collapsed = [run for run in runs_of(groups) if run.status == "collapsed"]
    onsets = [
        min((run.settings["eps"] for run in collapsed if run.settings["seed"] == seed), default=1)
        for seed in {run.settings["seed"] for run in runs_of(groups)}
    ]
    edges = {radii[0]: f"≤{radii[0]}", 1: f">{radii[-1]}"}  # the onset may lie off the grid
    return " to ".join(
        dict.fromkeys(edges.get(eps, str(eps)) for eps in (min(onsets), max(onsets)))
    )


def predictions() -> Table:
    """How many runs collapsed, by the share of helpful gates that were open at their start."""
    runs = [runs_of(study(name)) for name in DATA]
    rows = []
    for low, high in pairwise([0, THRESHOLD, 0.2, 0.4, 1]):
        bins = [[r for r in each if low <= r.history["helpful_gates"][0] < high] for each in runs]
        counts = [f"{sum(r.status == 'collapsed' for r in b)} of {len(b)}" for b in bins]
        rows.append([f"{low} to {high}", *counts])
    return Table(["helpful_gates", *DATA.values()], rows)


def collapse_map() -> Figure:
    """Each run's final certified training error against its `helpful_gates` at the start."""
    starts = [split_by(study(name), ["nonzeros"]) for name in DATA]
    labels = [f"{same[0].settings['nonzeros'] or 'all'} nonzeros" for same in starts[0]]
    dots: dict[str, Any] = {"linestyle": "none", "markersize": 3, "alpha": 0.6}
    legend = {label: series_style(index) | dots for index, label in enumerate(labels)}
    heading = "Few helpful gates at the start mean a collapse"
    seen = sample(["helpful_gates"], runs_of(starts[0][0]))
    footnote = (
        f"Each dot is a run, at its own ε. Gates are counted {seen}, before training. "
        f"The dotted line is the threshold of {THRESHOLD}."
    )
    grid = PanelGrid(heading, list(DATA.values()), legend, footnote)
    for axes, by_start in zip(grid.panels, starts, strict=True):
        for groups, style in zip(by_start, legend.values(), strict=True):
            histories = [run.history for run in runs_of(groups)]
            shares = [history["helpful_gates"][0] for history in histories]
            axes.plot(shares, [100 * h["certified_error"][-1] for h in histories], **style)
        axes.axvline(THRESHOLD, color="0.4", linestyle=":")
        axes.set(xlabel="share of helpful gates open", ylabel="IBP-certified training error, %")
    return grid.figure
