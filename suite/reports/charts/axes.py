"""What goes in one panel: points, curves, and axes that suit them."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from ibpbench.suite.render.style import DPI
from ibpbench.suite.reports.query import measures
from ibpbench.suite.reports.query.groups import Group

_LEAST_SHARE = 1e-4  # below this, a logarithmic axis of errors turns linear


def error_axis(axes: Axes, label: str) -> None:
    """Make the y axis one of percentages, once it has its data. Like-labelled panels share it.

    It is linear if the positive errors are within a factor of 20. Otherwise it is logarithmic,
    with a linear stretch at the bottom so that 0 can be on it.
    """
    axes.set_ylabel(label)
    labels = axes.get_xlabel(), label
    alike = [a for a in axes.figure.axes if (a.get_xlabel(), a.get_ylabel()) == labels]
    if alike[0] is not axes:
        axes.sharey(alike[0])
    data = [a.dataLim for a in alike]
    low, high = min(box.y0 for box in data), max(box.y1 for box in data)
    least = min(box.minposy for box in data)
    if high <= 20 * least:
        low, high = (low, high) if high > 0 else (0.0, 0.01)  # every error is 0, or none was drawn
        margin = 0.08 * ((high - low) or high)
        axes.set_yscale("linear")
        limits = low - margin, high + margin
        ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(*limits)
    else:
        floor = 10.0 ** math.floor(math.log10(max(least, _LEAST_SHARE)))
        axes.set_yscale("symlog", linthresh=floor, linscale=0.5)
        limits = low / 1.4 if low >= floor else -floor / 4, 1.4 * high
        steps = (1, 3) if high < 300 * floor else (1,)
        ticks = [0, *(step * floor * 10**power for power in range(5) for step in steps)]
    axes.yaxis.set_major_locator(FixedLocator([t for t in np.round(ticks, 10) if 0 <= t <= 1]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * abs(share):g}%"))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_ylim(limits)


def value_axis(axes: Axes, label: str) -> None:
    """Label the y axis, once it has data: logarithmic if that is positive and spans a decade."""
    low, high = axes.dataLim.intervaly
    if 0 < 10 * low < high:
        axes.set_yscale("log")
        steps = (1, 2, 5) if high < 100 * low else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=steps, numticks=6))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        if 0 <= low <= high > 0:
            axes.set_ylim(-0.04 * high, 1.06 * high)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_label_coords(-0.68 * DPI / axes.bbox.width, 0.5)  # these ticks can be long
    axes.set_ylabel(label)


def progress_axis(axes: Axes, groups: Sequence[Group]) -> None:
    """Make the x axis one of epochs or of flow time: logarithmic if the evaluations are."""
    flow = measures.is_flow(groups[0].runs[0])
    if firsts := list(filter(None, (g.runs[0].settings.get("geometric_from") for g in groups))):
        axes.set_xscale("symlog", linthresh=min(firsts))
        axes.locator_params("x", numticks=6)
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=not flow, steps=[1, 2, 4, 5, 10]))
    axes.set_xlabel("flow time" if flow else "epoch")


def draw_history(axes: Axes, group: Group, column: str, style: dict[str, Any]) -> None:
    """A column of the history: the mean of the runs, in a band from their least to their greatest.

    Runs that were not recorded at the same points, as when they stop early, each get a thin line.
    """
    curves = []
    for run in filter(measures.succeeded, group.runs):
        if values := measures.curve(run, column):
            points = np.array([measures.positions(run), values])
            curves.append(points[:, np.isfinite(points[1])])
    if not curves:
        return
    x = curves[0][0]
    if not all(np.array_equal(curve[0], x) for curve in curves):
        gapped = [np.c_[curve, [np.nan, np.nan]] for curve in curves]  # one line is quick to draw
        axes.plot(*np.hstack(gapped), **style)[0].set_linewidth(0.9)
        return
    ys = np.array([curve[1] for curve in curves])
    axes.plot(x, ys.mean(axis=0), **style)
    if (ys != ys[0]).any():
        axes.fill_between(x, ys.min(axis=0), ys.max(axis=0), color=style["color"], alpha=0.2, lw=0)


def draw_points(
    axes: Axes, places: Any, values: Sequence[Sequence[float]], style: dict[str, Any]
) -> Any:
    """Draw the mean of the `values` at each place, in a bar over their range. Return the means."""
    points = [(min(found), fmean(found), max(found)) if found else [np.nan] * 3 for found in values]
    low, mean, high = np.array(points).T
    axes.plot(places, mean, **style)
    if (low < high).any():
        axes.vlines(places, low, high, style["color"], linewidth=1)
    return mean


def shifts(count: int, extent: float) -> list[float]:
    """Small sideways shifts, so that equal errors such as 0 and 100% do not hide each other."""
    return [extent * min(0.025, 0.12 / count) * (i - (count - 1) / 2) for i in range(count)]
