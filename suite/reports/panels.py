"""What the report's figures share: a grid of panels, a style for each training, and the axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from ibpbench.suite.reports import measures
from ibpbench.suite.reports.columns import span_of
from ibpbench.suite.reports.groups import Group, differing, split_by
from ibpbench.suite.reports.settings import NETWORK, TRAINING, phrase
from ibpbench.suite.reports.style import DPI, literal, series_style, style_axes

_MAX_PANELS = 20  # more would be illegible, and slow to draw
_NEVER_IMPLIED = (
    *("data", "clip", "diagnostic_examples"),  # they decide what an axis measures
    *("method", "backend", "hardware", "dtype", "device", "model", "width"),
)
_LEAST_SHARE = 1e-4  # below this, a logarithmic axis of errors turns linear
# Inches. Placing panels by hand takes half the time of a layout engine, which measures every tick.
_LEFT, _RIGHT, _BOTTOM, _LINE = 0.9, 0.1, 0.6, 0.19
_CHARACTERS_PER_INCH = 12
_FOOTNOTE: dict[str, Any] = {"fontsize": 8, "color": "0.35"}


@dataclass(frozen=True)
class Chart:
    """A figure, the stem of its files' names, and what it shows."""

    name: str
    figure: Figure
    caption: str


class Sheet:
    """A figure under construction: a heading, a legend, and a titled panel for each of `titles`.

    `footnote` goes under the panels, so that the figure needs no caption.
    `row_labels` are those that the y axes will have for ticks, if they need room of their own.
    """

    def __init__(
        self,
        heading: str,
        titles: Sequence[str],
        legend: dict[str, dict[str, Any]],
        footnote: str,
        *,
        columns: int | None = None,
        panel: tuple[float, float] | None = None,
        row_labels: Sequence[str] = (),
    ) -> None:
        most = 2 if row_labels else 4
        columns = columns or math.ceil(len(titles) / math.ceil(len(titles) / most))
        rows = math.ceil(len(titles) / columns)
        across, down = panel or {1: (6.0, 3.2), 2: (3.8, 2.8)}.get(columns, (2.7, 2.1))
        room = int(across * _CHARACTERS_PER_INCH)
        titles = ["\n".join(literal(line, room) for line in title.split("\n")) for title in titles]
        longest = max((len(line) for label in row_labels for line in label.split("\n")), default=0)
        margin = max(_LEFT, 0.3 + longest / _CHARACTERS_PER_INCH)
        pitch = margin + across + _RIGHT, _BOTTOM + down + 0.1 + _height(titles)
        width = columns * pitch[0]
        heading = literal(heading, int(width * (_CHARACTERS_PER_INCH - 2)))
        abreast = max(1, int(width / (0.7 + max(map(len, ["", *legend])) / _CHARACTERS_PER_INCH)))
        legend_rows = math.ceil(len(legend) / abreast)
        above = 0.15 + 1.15 * _height([heading])
        footnote = literal(footnote, int(1.35 * width * _CHARACTERS_PER_INCH))
        below = 0.05 + 0.75 * _height([footnote])
        height = rows * pitch[1] + above + 1.15 * _LINE * legend_rows + 0.15 + below

        self.figure = Figure(figsize=(width, height), dpi=DPI)
        self.figure.suptitle(heading, y=1 - 0.12 / height, fontsize=12, fontweight="bold")
        self.figure.text(0.5, 0.06 / height, footnote, ha="center", va="bottom", **_FOOTNOTE)
        if legend:
            self.figure.legend(
                [Line2D([], [], **style) for style in legend.values()],
                list(map(literal, legend)),
                ncols=math.ceil(len(legend) / legend_rows),
                loc="upper center",
                bbox_to_anchor=(0.5, 1 - (above - 0.05) / height),
                frameon=False,
                handlelength=2.6,
                columnspacing=1.4,
            )
        self.panels: list[Axes] = []
        for index, title in enumerate(titles):
            row, column = divmod(index, columns)
            left, bottom = column * pitch[0] + margin, (rows - 1 - row) * pitch[1] + _BOTTOM + below
            axes = self.figure.add_axes(
                (left / width, bottom / height, across / width, down / height)
            )
            axes.set_title(title, fontsize=10, y=1)
            axes.xaxis.set_label_coords(0.5, -0.3 / down)
            axes.yaxis.set_label_coords(-0.58 / across, 0.5)
            style_axes(axes)
            self.panels.append(axes)


class TrainingStyles:
    """A style for each training, or each value of the settings `by`, to use in every figure."""

    def __init__(self, groups: Sequence[Group], by: Sequence[str] = ("training",)) -> None:
        self._by = by
        self._order = [phrase(same[0].settings, by) for same in split_by(groups, by)]

    def style(self, group: Group, *, markers: bool = True) -> dict[str, Any]:
        """Keywords for `Axes.plot`."""
        return series_style(self._order.index(phrase(group.settings, self._by)), markers=markers)

    def legend(self, groups: Sequence[Group], *, markers: bool = True) -> dict[str, dict[str, Any]]:
        """The styles of `groups` by their labels."""
        firsts = [same[0] for same in split_by(groups, self._by)]
        return {phrase(g.settings, self._by): self.style(g, markers=markers) for g in firsts}


def training_error(groups: Sequence[Group]) -> tuple[str, str]:
    """The column and the name of one training error that all `groups` have, for a shared axis.

    That is the one that they are all judged by, or else IBP's.
    """
    criteria = {group.criterion() for group in groups} - {"clean"}
    criterion = criteria.pop() if len(criteria) == 1 else "IBP"
    if criterion == "attack":
        return measures.OWN_ERROR, "training error under attack"
    column = "certified_error" if criterion == "IBP" else measures.OWN_ERROR
    return column, f"{criterion}-certified training error"


def provenance(groups: Sequence[Group]) -> str:
    """The data and the seeds behind a figure of `groups`."""
    data = ", ".join(dict.fromkeys(group.settings["data"] for group in groups))
    seeds = span_of([len({run.settings["seed"] for run in group.runs}) for group in groups])
    spread = "One seed" if seeds == "1" else f"Means of {seeds} seeds; any bar or band spans them"
    return f"Data: {data}. {spread}."


def chart(
    name: str,
    heading: str,
    caption: str,
    groups: Sequence[Group],
    draws: Sequence[Callable[[Axes, Sequence[Group]], None]],
    legend: dict[str, dict[str, Any]],
    inside: Sequence[str] = TRAINING,
    *,
    subtitles: Sequence[str] = (),
    **layout: Any,
) -> Chart:
    """A figure with a panel for each of `draws`, repeated for each of the `facets` of `groups`.

    Each of `draws` fills one panel from its groups. `layout` goes to `Sheet`.
    """
    parts, note = facets(groups, inside, _MAX_PANELS // len(draws))
    below = subtitles[: len(draws)] or [""] * len(draws)
    titles = [f"{title}\n{subtitle}".strip() for title, _ in parts for subtitle in below]
    columns = len(draws) if len(draws) > 1 else None
    caption = f"{provenance(groups)} {caption}"
    sheet = Sheet(heading + note, titles, legend, caption, columns=columns, **layout)
    for axes, ((_, part), draw) in zip(sheet.panels, product(parts, draws), strict=True):
        draw(axes, part)
    return Chart(name, sheet.figure, caption)


def facets(
    groups: Sequence[Group], inside: Sequence[str], most: int
) -> tuple[list[tuple[str, list[Group]]], str]:
    """Titled sets of groups that differ only in the settings `inside`, and a note for the heading.

    Past `most` of them, an even sample is kept, with the first and the last.
    """
    names = sorted(panel_settings(groups, inside), key=lambda name: name == "width")
    implied = [name for name in _differing(groups, inside) if name not in names]
    note = f" (each with its own {', '.join(implied)})" if implied else ""
    parts = [(phrase(part[0].settings, names), part) for part in split_by(groups, names)]
    if len(parts) <= most:
        return parts, note
    kept = [parts[round(place)] for place in np.linspace(0, len(parts) - 1, most)]
    return kept, f"{note} ({most} of {len(parts)} settings; --where picks others)"


def panel_settings(groups: Sequence[Group], inside: Sequence[str]) -> list[str]:
    """The settings that need a panel for each value, when those `inside` vary within a panel.

    A setting that follows from the others needs none: a learning rate that is tied to the width,
    say, or a penalty that only one of the objectives has.
    """
    names = _differing(groups, inside)
    for name in sorted(names, key=lambda name: name not in NETWORK)[::-1]:  # the recipe's go first
        others = [other for other in (*inside, *names) if other != name]
        alike = split_by(groups, others)
        if name not in _NEVER_IMPLIED and all(name not in differing(same) for same in alike):
            names.remove(name)
    return names


def _differing(groups: Sequence[Group], besides: Sequence[str]) -> list[str]:
    """`differing`, less the settings that differ only in that steps or the flow lack them."""
    within = {name for same in split_by(groups, ["method"]) for name in differing(same)}
    return [
        name
        for name in differing(groups, besides)
        if name in within or all(name in group.settings for group in groups)
    ]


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


def value_axis(axes: Axes, label: str, *, log: bool = True) -> None:
    """Label the y axis, once it has data: logarithmic if that is positive and spans a decade."""
    low, high = axes.dataLim.intervaly
    if log and 0 < 10 * low < high:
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
    if firsts := [
        first for group in groups if (first := group.runs[0].settings.get("geometric_from"))
    ]:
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


def _height(texts: Sequence[str]) -> float:
    return _LINE * max(len(text.splitlines()) for text in texts)
