"""What the report's figures share: a grid of panels, a legend of trainings, and error axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from ibpbench.suite.reports import measures, yardsticks
from ibpbench.suite.reports.groups import Group, differing, split_by
from ibpbench.suite.reports.settings import NETWORK, TRAINING, phrase, training_label
from ibpbench.suite.reports.style import DPI, literal, series_style, style_axes

MAX_PANELS = 20  # more would be illegible, and slow to draw
_NEVER_IN_A_RECIPE = ("data", "method", "hardware", "dtype", "device", *NETWORK)
_LINEAR_BELOW = 1e-3
# Inches. Placing panels by hand takes half the time of a layout engine, which measures every tick.
_LEFT, _RIGHT, _BOTTOM, _LINE = 0.9, 0.1, 0.6, 0.19
_CHARACTERS_PER_INCH = 12


@dataclass(frozen=True)
class Chart:
    """A figure, the stem of its files' names, and what it shows."""

    name: str
    figure: Figure
    caption: str


class Sheet:
    """A figure under construction: a heading, a legend, and a titled panel for each of `titles`.

    `row_labels` are those that the y axes will have for ticks, if they need room of their own.
    """

    def __init__(
        self,
        heading: str,
        titles: Sequence[str],
        legend: dict[str, dict[str, Any]],
        *,
        columns: int | None = None,
        panel: tuple[float, float] | None = None,
        row_labels: Sequence[str] = (),
    ) -> None:
        columns = columns or math.ceil(len(titles) / math.ceil(len(titles) / 4))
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
        height = rows * pitch[1] + above + 1.15 * _LINE * legend_rows + 0.15

        self.figure = Figure(figsize=(width, height), dpi=DPI)
        self.figure.suptitle(heading, y=1 - 0.12 / height, fontsize=12, fontweight="bold")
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
            left, bottom = column * pitch[0] + margin, (rows - 1 - row) * pitch[1] + _BOTTOM
            axes = self.figure.add_axes(
                (left / width, bottom / height, across / width, down / height)
            )
            axes.set_title(title, fontsize=10, y=1)
            axes.xaxis.set_label_coords(0.5, -0.3 / down)
            axes.yaxis.set_label_coords(-0.58 / across, 0.5)
            style_axes(axes)
            self.panels.append(axes)


class Trainings:
    """A style for each kind of training, which is the same in every figure of a report."""

    def __init__(self, groups: Sequence[Group]) -> None:
        labels = [training_label(g.settings) for same in split_by(groups, TRAINING) for g in same]
        self._order = {label: index for index, label in enumerate(dict.fromkeys(labels))}

    def style(self, group: Group, *, markers: bool = True) -> dict[str, Any]:
        """Keywords for `Axes.plot`."""
        return series_style(self._order[training_label(group.settings)], markers=markers)

    def legend(
        self, groups: Sequence[Group], *, markers: bool = True, judged: bool = False
    ) -> dict[str, dict[str, Any]]:
        """The style of each training among `groups`.

        If `judged`, the lines are of each run's own error, and labels say which if they differ.
        """
        present = {training_label(group.settings): group for group in groups}
        chosen = {label: present[label] for label in self._order if label in present}
        if judged:
            chosen = {yardsticks.label_among(g, present.values()): g for g in chosen.values()}
        return {label: self.style(group, markers=markers) for label, group in chosen.items()}


def facets(
    groups: Sequence[Group], inside: Sequence[str], most: int = MAX_PANELS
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

    Methods are compared each with its own recipe. So among several objectives, a setting of which
    every training has just one value is a part of that training, and does not set it apart.
    """
    names = _differing(groups, inside)
    if "objective" not in inside or "objective" not in differing(groups):
        return names
    within = {name for same in split_by(groups, TRAINING) for name in differing(same)}
    return [name for name in names if name in within or name in _NEVER_IN_A_RECIPE]


def _differing(groups: Sequence[Group], besides: Sequence[str]) -> list[str]:
    """`differing`, less the settings that differ only in that steps or the flow lack them."""
    within = {name for same in split_by(groups, ["method"]) for name in differing(same)}
    return [
        name
        for name in differing(groups, besides)
        if name in within or all(name in group.settings for group in groups)
    ]


def error_axis(axes: Axes, label: str, along: str = "y") -> None:
    """Make an axis one for shares: logarithmic, but linear below 0.1% so that 0 is on it."""
    axis, set_scale = (
        (axes.yaxis, axes.set_yscale) if along == "y" else (axes.xaxis, axes.set_xscale)
    )
    set_scale("symlog", linthresh=_LINEAR_BELOW, linscale=0.6)
    axis.set_ticks([0, 0.001, 0.01, 0.1, 1], ["0", "0.1%", "1%", "10%", "100%"])
    axis.set_minor_locator(NullLocator())
    axes.set(**{f"{along}lim": (-_LINEAR_BELOW / 4, 1.5), f"{along}label": label})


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
    if firsts := [first for group in groups if (first := group.settings.get("geometric_from"))]:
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
    for run in filter(measures.is_sound, group.runs):
        if values := run.history.get(column):
            points = np.array([measures.positions(run), values])
            curves.append(points[:, np.isfinite(points[1])])
    if not curves:
        return
    x = curves[0][0]
    if not all(np.array_equal(curve[0], x) for curve in curves):
        axes.plot(*joined(curves), **style)[0].set_linewidth(0.9)
        return
    ys = np.array([curve[1] for curve in curves])
    axes.plot(x, ys.mean(axis=0), **style)
    if (ys != ys[0]).any():
        axes.fill_between(x, ys.min(axis=0), ys.max(axis=0), color=style["color"], alpha=0.2, lw=0)


def joined(curves: Sequence[Any]) -> Any:
    """Curves (2, length) as one, with a gap after each: one artist is quick to draw."""
    gap = np.full((2, 1), np.nan)
    return np.hstack([part for curve in curves for part in (curve, gap)])


def _height(texts: Sequence[str]) -> float:
    return _LINE * max(len(text.splitlines()) for text in texts)
