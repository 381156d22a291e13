"""An axis along which networks differ: their width, their depth or their architecture."""

import math
import re
from collections.abc import Sequence

from matplotlib.axes import Axes

from ibpbench.suite.reports.groups import Group, split_by
from ibpbench.suite.reports.settings import phrase
from ibpbench.suite.reports.style import literal

_SETTINGS = {
    "width": ("width",),
    "depth": ("depth",),
    "model": ("model", "depth", "batch_norm", "init"),
}
_MAX_TICKS = 6


class SizeAxis:
    """The values that `groups` take of `name`, and where each stands. `groups` all have one."""

    def __init__(self, groups: Sequence[Group], name: str) -> None:
        self.name, self.settings = name, _SETTINGS[name]
        self.groups = [group for group in groups if group.settings.get(name) is not None]
        parts = split_by(self.groups, self.settings)
        self._index = {group: index for index, part in enumerate(parts) for group in part}
        firsts = [part[0].settings for part in parts]
        if name == "model":
            inits = {settings.get("init") for settings in firsts} - {None}
            shown = self.settings if len(inits) > 1 else self.settings[:-1]
            self.labels = [re.sub(", | (?=#)", "\n", literal(phrase(s, shown))) for s in firsts]
        else:
            self.labels = [str(settings[name]) for settings in firsts]
        self._places = [
            math.log2(settings[name]) if name == "width" else index
            for index, settings in enumerate(firsts)
        ]
        self.extent = (self._places[-1] - self._places[0] if firsts else 0) or 1.0

    def index(self, group: Group) -> int:
        """Which of `labels` is that of `group`."""
        return self._index[group]

    def place(self, group: Group) -> float:
        """The x of `group`. Widths are spaced by their logarithm."""
        return self._places[self._index[group]]

    def label(self, axes: Axes) -> None:
        """Make this the x axis."""
        crowding = math.ceil(len(self.labels) / _MAX_TICKS)
        if self.name == "model":  # a name that is left out could not be guessed
            axes.set_xticks(self._places, self.labels, fontsize=9 if crowding == 1 else 6)
        else:
            axes.set_xticks(self._places[::crowding], self.labels[::crowding])
        margin = self.extent * (0.1 if len(self.labels) > 1 else 0.5)
        axes.set_xlim(self._places[0] - margin, self._places[-1] + margin)
        axes.set_xlabel("" if self.name == "model" else self.name)


def size_axes(groups: Sequence[Group]) -> list[SizeAxis]:
    """Each axis along which `groups` differ. Failing that, one axis with a single value."""
    width, depth, model = (SizeAxis(groups, name) for name in _SETTINGS)
    found = [axis for axis in (width, depth) if len(axis.labels) > 1]
    if len({group.settings["model"] for group in groups}) > 1:
        found.append(model)
    return found or [width if width.groups else model]


def main_axis(groups: Sequence[Group]) -> SizeAxis:
    """The first of `size_axes` that leaves no group out."""
    return next(axis for axis in size_axes(groups) if len(axis.groups) == len(groups))
