"""The look of every figure. Nothing here uses pyplot or changes matplotlib's global settings."""

import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from ibpbench.text import plain

DPI = 150
_MOST_PIXELS_ACROSS = 1800
# Okabe and Ito's palette for colour-blind readers, with Paul Tol's wine for its faint yellow.
COLOURS = ("#000000", "#0072B2", "#009E73", "#D55E00", "#CC79A7", "#E69F00", "#56B4E9", "#882255")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")  # seven against eight colours: 56 distinct pairs
DASHES = ("-", (0, (5, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)), (0, (3, 1, 1, 1, 1, 1)))
COLOUR_MAP = "cividis"


def new_figure(
    rows: int = 1, columns: int = 1, *, panel: tuple[float, float] = (4.2, 3.2)
) -> tuple[Figure, list[Axes]]:
    """A figure of styled panels, each `panel` inches, listed row by row."""
    figure = Figure(figsize=(panel[0] * columns, panel[1] * rows), dpi=DPI, layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axes in panels:
        style_axes(axes)
    return figure, panels


def style_axes(axes: Axes) -> None:
    """Give `axes` a faint grid, and no frame at the top or right."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.9", linewidth=0.6)
    axes.set_axisbelow(True)


def series_style(index: int, *, markers: bool = True) -> dict[str, Any]:
    """Keywords for `Axes.plot`: a colour, and a marker or else a dash pattern as a second cue."""
    line = {"color": COLOURS[index % len(COLOURS)], "linewidth": 1.6}
    if markers:
        return line | {"marker": MARKERS[index % len(MARKERS)], "markersize": 5}
    return line | {"linestyle": DASHES[index % len(DASHES)]}


def literal(text: str, width: int = 90) -> str:
    """Users' `text` for a title or label: wrapped at `width`, and never read as mathtext."""
    wrapped = textwrap.fill(plain(text), width).replace("$", r"\$")
    return " " + wrapped if wrapped.startswith("_") else wrapped  # a legend would drop it


def width_axis(axes: Axes, widths: Sequence[float], label: str = "width") -> None:
    """Make the x axis logarithmic, with a tick at each of `widths`, or at some if they are many."""
    ticks = sorted(set(widths))
    ticks = ticks[:: 1 + (len(ticks) - 1) // 6]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:,.0f}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(label)


def save_figure(figure: Figure, folder: Path, name: str) -> Path:
    """Write `name`.png and `name`.pdf in `folder`, and return the path of the PNG."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.png"
    # Many publishers refuse matplotlib's usual Type 3 fonts, so the PDF embeds TrueType.
    with warnings.catch_warnings(), rc_context({"pdf.fonttype": 42}):
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # it is drawn as a box
        figure.savefig(path, dpi=min(DPI, _MOST_PIXELS_ACROSS / figure.get_figwidth()))
        figure.set_layout_engine("none")  # keep the layout just found, which is half the cost
        figure.savefig(folder / f"{name}.pdf", metadata={"CreationDate": None})
    return path
