"""Figures of what was recorded along training: the errors, and the diagnostics."""

from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes

from ibpbench.suite.reports import diagnostics, measures
from ibpbench.suite.reports.groups import Group, differing, partition, recorded, runs_of
from ibpbench.suite.reports.panels import (
    Chart,
    TrainingStyles,
    chart,
    draw_history,
    draw_points,
    error_axis,
    progress_axis,
    training_error,
    value_axis,
)
from ibpbench.suite.reports.settings import TRAINING
from ibpbench.suite.reports.style import COLOURS

_FLOOR = {"color": "0.6", "linewidth": 0.8}
_LAYERS = {
    "width": "mean interval width",
    **{state: f"{state} ReLUs" for state in diagnostics.LAYER_QUANTITIES[1:]},
}
# For each figure: its heading, the columns of the history with their labels, and its caption.
_ALONG_TRAINING = {
    "held-out-curves": (
        "Held-out error",
        {
            "held_out_clean_error": "clean {split} error",
            "held_out_certified_error": "IBP-certified {split} error",
        },
        "Certified errors are at the legend's ε. Tables report the last epoch, never the best.",
    ),
    "gram-diagnostics": (
        "Gram diagnostics",
        {
            "lambda_min": "least eigenvalue of H(t)",
            "gram_drift": "drift of H(t) from H(0)",
            "movement_max": "largest neuron movement",
            "activation_flips": "activations flipped",
        },
        diagnostics.GRAM_LEGEND,
    ),
    "layers": (
        "The hidden layer's intervals",
        {f"layer1_{quantity}": label for quantity, label in _LAYERS.items()},
        diagnostics.LAYER_LEGEND,
    ),
    "tightness": (
        "Propagation",
        {"tightness": "propagation tightness", "helpful_gates": "helpful gates still open"},
        diagnostics.PROPAGATION_LEGEND,
    ),
}


def curves_chart(groups: Sequence[Group], styles: TrainingStyles) -> Chart:
    """The error along training: a line for each training or, if there is only one, each width."""
    heading, inside = "Learning curves", list(TRAINING)
    widths = {group.settings.get("width") for group in groups}
    if "training" not in differing(groups) and all(widths) and 1 < len(widths) <= len(COLOURS):
        heading, inside = f"{heading}, {groups[0].settings['training']}", ["width"]
        styles = TrainingStyles(groups, inside)
    # After the error that all share, each other that some are judged by has a panel of its own.
    panels = {training_error(groups): groups}
    for criterion, same in partition(groups, Group.criterion).items():
        if criterion != "clean":
            panels.setdefault(training_error(same), same)
    draws = [partial(draw_column, styles, *error, only=same) for error, same in panels.items()]
    caption = "Each error is at its training's ε, also during a ramp."
    legend = styles.legend(groups, markers=False)
    return chart("learning-curves", heading, caption, groups, draws, legend, inside)


def history_chart(groups: Sequence[Group], styles: TrainingStyles, name: str) -> Chart | None:
    """The figure `name` of `_ALONG_TRAINING`, with a panel for each column that was recorded."""
    heading, labels, caption = _ALONG_TRAINING[name]
    columns = recorded(groups)
    if not (groups := [group for group in groups if recorded([group]) & labels.keys()]):
        return None
    split, *others = {measures.held_out_split(group.runs[0]) for group in groups}
    draws = [
        partial(draw_column, styles, column, label.format(split="held-out" if others else split))
        for column, label in labels.items()
        if column in columns
    ]
    legend = styles.legend(groups, markers=False)
    legend |= {"noise floor": _FLOOR} if "lambda_min" in columns & labels.keys() else {}
    heading = diagnostics.titled(f"{heading} along training", labels, runs_of(groups))
    return chart(name, heading, caption, groups, draws, legend)


def layer_chart(groups: Sequence[Group], styles: TrainingStyles) -> Chart | None:
    """The intervals' width and the ReLUs' states against the layer or, for one layer, time."""
    if len(layers := diagnostics.layer_numbers(recorded(groups))) < 2:
        return history_chart(groups, styles, "layers")

    def draw(quantity: str, axes: Axes, part: Sequence[Group]) -> None:
        for group in part:
            values = [group.values(measures.latest(f"layer{n}_{quantity}")) for n in layers]
            draw_points(axes, layers, values, styles.style(group))
        axes.set(xticks=layers[:: 1 + len(layers) // 9], xlabel="ReLU layer")
        (error_axis if measures.is_share(quantity) else value_axis)(axes, _LAYERS[quantity])

    groups = [group for group in groups if "layer1_width" in recorded([group])]
    heading = diagnostics.titled("Final intervals by layer", ["layer1_width"], runs_of(groups))
    draws = [partial(draw, quantity) for quantity in _LAYERS]
    return chart("layers", heading, diagnostics.LAYER_LEGEND, groups, draws, styles.legend(groups))


def draw_column(
    styles: TrainingStyles,
    column: str,
    label: str,
    axes: Axes,
    groups: Sequence[Group],
    only: Sequence[Group] = (),
) -> None:
    """Fill a panel with one column of the histories of `groups`, or of those also in `only`."""
    for group in (group for group in groups if not only or group in only):
        draw_history(axes, group, column, styles.style(group, markers=False))
        if column == "lambda_min":
            draw_history(axes, group, "noise_floor", _FLOOR)
    progress_axis(axes, groups)
    if measures.is_share(column):
        error_axis(axes, label)
    else:
        value_axis(axes, label, log=column.endswith("width"))
