"""Figures of what was recorded along training: the errors, and the diagnostics."""

from collections.abc import Iterator, Sequence
from functools import partial

from matplotlib.axes import Axes

from ibpbench.suite.render.style import COLOURS
from ibpbench.suite.reports.charts.axes import draw_history, draw_points, progress_axis, value_axis
from ibpbench.suite.reports.charts.panels import REAL, Chart, Series, chart, styled, training_error
from ibpbench.suite.reports.query import diagnostics, measures
from ibpbench.suite.reports.query.diagnostics import GRAM, LAYER_LEGEND, LAYER_QUANTITIES, titled
from ibpbench.suite.reports.query.groups import Group, differing, partition, recorded, runs_of
from ibpbench.suite.reports.query.settings import TRAINING

_FLOOR = {"color": "0.6", "linewidth": 0.8}
_GRAM_PANELS = ("lambda_min", "gram_drift", "movement_max", "activation_flips")
_LAYERS = {q: "mean interval width" if q == "width" else f"{q} ReLUs" for q in LAYER_QUANTITIES}


def curves_chart(groups: Sequence[Series]) -> Chart:
    """The error along training: a line for each training or, if there is only one, each width."""
    heading, inside = "Learning curves", list(TRAINING)
    widths = {group.settings.get("width") for group in groups}
    if "training" not in differing(groups) and all(widths) and 1 < len(widths) <= len(COLOURS):
        heading, inside = f"{heading}, {groups[0].settings['training']}", ["width"]
        groups = styled(groups, inside)
    # After the error that all share, each other that some are judged by has a panel of its own.
    panels = {training_error(groups): groups}
    for criterion, same in partition(groups, Group.criterion).items():
        if criterion != "clean":
            panels.setdefault(training_error(same), same)
    draws = [partial(draw_column, *error, only=same) for error, same in panels.items()]
    caption = "Each error is at its training's ε, also during a ramp."
    return chart("learning-curves", heading + REAL, caption, groups, draws, inside, markers=False)


def recorded_charts(groups: Sequence[Series]) -> Iterator[Chart]:
    """The held-out errors and the diagnostics, for the groups that recorded them."""
    split, *others = {"validation" if r.data.validation_size else "test" for r in runs_of(groups)}
    held_out = {
        f"held_out_{kind}_error": f"{title} {'held-out' if others else split} error"
        for kind, title in (("clean", "clean"), ("certified", "IBP-certified"))
    }
    caption = (
        "Certified errors are at the legend's ε. Tables report the last epoch, never the best."
    )
    yield from _along_training("held-out-curves", "Held-out error", caption, held_out, groups)
    gram, legend = {name: GRAM[name] for name in _GRAM_PANELS}, diagnostics.GRAM_LEGEND
    yield from _along_training("gram-diagnostics", "The Gram matrix", legend, gram, groups)
    if len(layers := diagnostics.layer_numbers(recorded(groups))) > 1:
        yield _layer_chart([g for g in groups if "layer1_width" in recorded([g])], layers)
    else:
        labels = {f"layer1_{quantity}": label for quantity, label in _LAYERS.items()}
        yield from _along_training("layers", "The hidden layer", LAYER_LEGEND, labels, groups)
    labels, legend = diagnostics.PROPAGATION, diagnostics.PROPAGATION_LEGEND
    yield from _along_training("tightness", "Propagation", legend, labels, groups)


def draw_column(
    column: str, label: str, axes: Axes, groups: Sequence[Series], only: Sequence[Series] = ()
) -> None:
    """Fill a panel with one column of the histories of `groups`, or of those also in `only`."""
    for group in (group for group in groups if not only or group in only):
        draw_history(axes, group, column, group.style(markers=False))
        if column == "lambda_min":
            draw_history(axes, group, "noise_floor", _FLOOR)
    progress_axis(axes, groups)
    value_axis(axes, label.replace("\n", " "), share=measures.is_share(column))


def _along_training(
    name: str, title: str, caption: str, labels: dict[str, str], groups: Sequence[Series]
) -> Iterator[Chart]:
    """A figure with a panel for each column of `labels` that was recorded, if any was."""
    if groups := [group for group in groups if recorded([group]) & labels.keys()]:
        columns = recorded(groups) & labels.keys()
        draws = [partial(draw_column, *item) for item in labels.items() if item[0] in columns]
        heading = titled(f"{title} along training", columns, runs_of(groups))
        heading += REAL * ("held_out_certified_error" in columns)
        keys = {"noise floor": _FLOOR} if "lambda_min" in columns else {}
        yield chart(name, heading, caption, groups, draws, markers=False, keys=keys)


def _layer_chart(groups: Sequence[Series], layers: list[int]) -> Chart:
    def draw(quantity: str, axes: Axes, part: Sequence[Series]) -> None:
        for group in part:
            values = [group.values(measures.latest(f"layer{n}_{quantity}")) for n in layers]
            draw_points(axes, layers, values, group.style())
        axes.set(xticks=layers[:: 1 + len(layers) // 9], xlabel="ReLU layer")
        value_axis(axes, _LAYERS[quantity], share=measures.is_share(quantity))

    heading = titled("Final intervals by layer", ["layer1_width"], runs_of(groups))
    return chart("layers", heading, LAYER_LEGEND, groups, [partial(draw, q) for q in _LAYERS])
