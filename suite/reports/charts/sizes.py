"""An axis along which networks differ: their width, their depth or their architecture."""

import math
import re
from collections.abc import Callable, Sequence

from matplotlib.axes import Axes

from ibpbench.suite.render.style import literal
from ibpbench.suite.reports.charts.axes import draw_points, shifts
from ibpbench.suite.reports.charts.panels import Series, panel_settings
from ibpbench.suite.reports.query.groups import split_by
from ibpbench.suite.reports.query.settings import TRAINING, phrase

_MODEL = ("model", "depth", "batch_norm", "init")
_MAX_TICKS = 6


class SizeAxis:
    """The values that `groups` take of `name`, and where each stands. `groups` all have one."""

    def __init__(self, groups: Sequence[Series], name: str) -> None:
        self.name, self.settings = name, _MODEL if name == "model" else (name,)
        self.inside = [*self.settings, *TRAINING]  # what varies within a panel
        self.groups = [group for group in groups if group.settings.get(name) is not None]
        parts = split_by(self.groups, self.settings)
        self.index = {group: index for index, part in enumerate(parts) for group in part}
        firsts = [part[0].settings for part in parts]
        if name == "model":
            inits = {settings.get("init") for settings in firsts} - {None}
            shown = self.settings if len(inits) > 1 else self.settings[:-1]
            self.labels = [re.sub(", | (?=#)", "\n", literal(phrase(s, shown))) for s in firsts]
        else:
            self.labels = [str(settings[name]) for settings in firsts]
        self.only = phrase(firsts[0], self.settings) if len(firsts) == 1 else ""  # as "width 128"
        self._places = [math.log2(s[name]) if name == "width" else i for i, s in enumerate(firsts)]

    def titled(self, title: str) -> str:
        """`title`, with the size if there is only one."""
        return f"{title}, {self.only}" if self.only else title

    def draw(
        self,
        axes: Axes,
        groups: Sequence[Series],
        values: Callable[[Series], Sequence[float]],
        nudge: float = 1.0,
    ) -> dict[Series, tuple[float, float]]:
        """Plot each group's `values` along this axis, and return where each mean stands.

        A line joins the groups that differ in nothing but their size, and what follows from it.
        Lines are moved a little sideways, unless `nudge` is 0. One size makes no axis, so the
        trainings then stand side by side.
        """
        lines = split_by(groups, ["training", *panel_settings(groups, self.inside)])
        offsets = shifts(len(lines), nudge * (self._places[-1] - self._places[0]))
        if self.only:
            offsets = list(range(len(lines)))
        points: dict[Series, tuple[float, float]] = {}
        for unsorted, offset in zip(lines, offsets, strict=True):
            line = sorted(unsorted, key=self.index.__getitem__)
            places = [self._places[self.index[group]] + offset for group in line]
            style = line[0].style() | {"linestyle": "none" if self.name == "model" else "-"}
            means = draw_points(axes, places, list(map(values, line)), style)
            points |= zip(line, zip(places, means, strict=True), strict=True)
        self._label(axes, len(lines))
        return points

    def _label(self, axes: Axes, lines: int) -> None:
        first, last = self._places[0], self._places[-1]
        if self.only:
            axes.set(xticks=[], xlabel="training", xlim=(first - 0.5, first + lines - 0.5))
            return
        crowding = math.ceil(len(self.labels) / _MAX_TICKS)
        if self.name == "model":  # a name that is left out could not be guessed
            axes.set_xticks(self._places, self.labels, fontsize=9 if crowding == 1 else 6)
        else:
            axes.set_xticks(self._places[::crowding], self.labels[::crowding])
            axes.set_xlabel(self.name)
        axes.set_xlim(first - 0.1 * (last - first), last + 0.1 * (last - first))


def size_axes(groups: Sequence[Series]) -> list[SizeAxis]:
    """Each axis along which `groups` differ. Failing that, one axis with a single value."""
    width, depth, model = (SizeAxis(groups, name) for name in ("width", "depth", "model"))
    found = [axis for axis in (width, depth) if len(axis.labels) > 1]
    if len({group.settings["model"] for group in groups}) > 1:
        found.append(model)
    return found or [width if width.groups else model]


def main_axis(groups: Sequence[Series]) -> SizeAxis:
    """The first of `size_axes` that leaves no group out."""
    return next(axis for axis in size_axes(groups) if len(axis.groups) == len(groups))
