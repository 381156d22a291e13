"""What goes in one panel: points, curves, and axes that suit them."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedFormatter, FixedLocator, MaxNLocator, NullLocator

from ibpbench.suite.render.style import DPI
from ibpbench.suite.reports.query import measures
from ibpbench.suite.reports.query.groups import Group

# A logarithmic axis turns linear below this error, or below this ratio to its greatest value.
_LEAST_SHARE, _LEAST_RATIO = 1e-4, 1e-16
_DIGIT_INCHES = 0.085


def value_axis(axes: Axes, label: str, *, share: bool = False) -> None:
    """Lay out the y axis once it has its data, in percent for a `share`. Like panels share it.

    It is linear if the positive values are within a factor of 20. Otherwise it is logarithmic,
    with a linear stretch at the bottom so that 0 can be on it. Its ticks enclose every curve.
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
        low, high = (low, high) if high > 0 else (0.0, 0.01)  # every value is 0, or none was drawn
        low = low if share and not math.isclose(low, high, rel_tol=1e-4) else min(low, 0)
        axes.set_yscale("linear")
        ticks = list(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high))
    else:
        first = math.floor(math.log10(max(least, _LEAST_SHARE if share else _LEAST_RATIO * high)))
        last = max(first, math.ceil(math.log10(high)))
        steps, stride = (1, 3) if high < 300 * 10.0**first else (1,), 1 + (last - first) // 8
        axes.set_yscale("symlog", linthresh=10.0**first, linscale=stride / 2)
        ticks = [
            0,
            *(s * 10.0**power for power in range(first, last + stride, stride) for s in steps),
        ]
    start = max(0, bisect_right(ticks, low + 1e-9 * abs(low)) - 1)
    ticks = ticks[start : bisect_left(ticks, high * (1 - 1e-9)) + 1]
    texts = [f"{100 * tick:g}%" if share else f"{tick:g}" for tick in ticks]
    axes.yaxis.set_major_locator(FixedLocator(ticks))
    axes.yaxis.set_major_formatter(FixedFormatter(texts))
    axes.yaxis.set_minor_locator(NullLocator())
    scale = axes.yaxis.get_transform()
    ends = scale.transform([ticks[0], ticks[-1]])
    axes.set_ylim(*scale.inverted().transform(ends + 0.05 * (ends - ends[::-1])))
    for each in alike:
        inches = 0.2 + _DIGIT_INCHES * max(map(len, texts))
        each.yaxis.set_label_coords(-inches * DPI / each.bbox.width, 0.5)


error_axis = partial(value_axis, share=True)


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
