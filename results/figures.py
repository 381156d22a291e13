"""The page's figures."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ibpbench.suite.reports.diagnostics import titled
from ibpbench.suite.reports.groups import Group, runs_of, split_by
from ibpbench.suite.reports.measures import error
from ibpbench.suite.reports.panels import (
    Sheet,
    TrainingStyles,
    draw_history,
    draw_points,
    error_axis,
    progress_axis,
    provenance,
    value_axis,
)
from ibpbench.suite.reports.style import series_style, width_axis
from ibpbench.suite.reports.tuning import best
from results.collapse_map import collapse_map
from results.lazy_regime import lazy_regime
from results.study import study, width_label

TRAIN_ERROR = error("certified", "train")
_NUDGE = 1.07  # between neighbouring lines, so that equal errors stay visible


def figures() -> dict[str, Figure]:
    """Each figure, under the stem of its file's name."""
    return {
        "errors": _errors(),
        "eigenvalues": _eigenvalues(),
        "loss": _curves("loss", "mean IBP loss").figure,
        "width": _rates(),
        "theorem": lazy_regime(),
        "collapse": collapse_map(),
    }


def _errors() -> Figure:
    groups = [*study("paper"), *best(study("rescue"), ["width"], ["train.ibp", "to_zero"])]
    trainings, lines = TrainingStyles(groups), split_by(groups, ["eps", "ramp"])
    legend = {
        label + ", Adam" * (line[0].settings["optimizer"] == "adam"): style
        for (label, style), line in zip(trainings.legend(groups).items(), lines, strict=True)
    }
    heading = "At ε = 0.04, Adam with a ramp does what width cannot"
    sheet = Sheet(heading, ["After 70 epochs, each at its own ε"], legend, provenance(groups))
    (axes,) = sheet.panels
    for index, (line, style) in enumerate(zip(lines, legend.values(), strict=True)):
        _draw_errors(axes, line, "width", style, _NUDGE ** (index - len(lines) // 2))
    width_axis(axes, [group.settings["width"] for group in groups])
    return sheet.figure


def _eigenvalues() -> Figure:
    sheet = _curves("lambda_min", "least eigenvalue of H(t)")
    for axes in sheet.panels:
        axes.set_yscale("symlog", linthresh=1e-3, linscale=0.6)
        axes.set_yticks([0, 0.001, 0.01, 0.1, 1, 10], ["0", "0.001", "0.01", "0.1", "1", "10"])
        axes.set_ylim(-3e-4, 10)
    return sheet.figure


def _curves(column: str, label: str) -> Sheet:
    groups = study("paper")
    trainings, widths = TrainingStyles(groups), split_by(groups, ["width"])
    legend = trainings.legend(groups, markers=False)
    heading = titled(f"The {label} in training", [column], runs_of(groups))
    titles = list(map(width_label, widths))
    sheet = Sheet(heading, titles, legend, provenance(groups), panel=(2.1, 2.3))
    for axes, same_width in zip(sheet.panels, widths, strict=True):
        for group in same_width:
            draw_history(axes, group, column, trainings.style(group, markers=False))
        progress_axis(axes, same_width)
        value_axis(axes, label)
    return sheet


def _rates() -> Figure:
    groups = study("width")
    lines = split_by(groups, ["width"])
    legend = {width_label(line): series_style(index) for index, line in enumerate(lines)}
    sheet = Sheet(
        "Error against learning rate, at ε = 0.01", ["After 70 epochs"], legend, provenance(groups)
    )
    (axes,) = sheet.panels
    for line, style in zip(lines, legend.values(), strict=True):
        _draw_errors(axes, line, "lr", style)
    width_axis(axes, [group.settings["lr"] for group in groups], "learning rate")
    return sheet.figure


def _draw_errors(
    axes: Axes, groups: Sequence[Group], along: str, style: dict[str, Any], nudge: float = 1.0
) -> None:
    """The certified training error against the setting `along`, moved sideways by `nudge`."""
    groups = sorted(groups, key=lambda group: group.settings[along])
    x = [nudge * group.settings[along] for group in groups]
    draw_points(axes, x, [group.values(TRAIN_ERROR) for group in groups], style)
    error_axis(axes, "IBP-certified training error")
