"""Figures that compare the backends: their speed, and how closely they agree."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from ibpbench.suite.reports import measures
from ibpbench.suite.reports.groups import Group, differing
from ibpbench.suite.reports.panels import (
    Chart,
    TrainingStyles,
    chart,
    error_axis,
    training_error,
    value_axis,
)
from ibpbench.suite.reports.sizes import main_axis

# Settings that leave the work of an epoch alone. Their lines share a panel, but are never averaged.
_SAME_WORK = ("lr", "lr_decay", "ramp_shape", "epochs", "eval_every", "train_eps", "backend")


def speed_chart(groups: Sequence[Group]) -> Chart | None:
    """Time against size, with a panel for each kind of hardware, and a line for each training."""
    parts = (part for group in groups for part in group.split(["backend", "hardware"]))
    if not (timed := [part for part in parts if part.by_seed(measures.pace)]):
        return None
    axis, styles = main_axis(timed), TrainingStyles(timed, ["backend", "objective"])

    def draw(axes: Axes, part: Sequence[Group]) -> None:
        axis.draw(axes, part, styles, lambda group: group.values(measures.pace), nudge=0)
        flow = measures.is_flow(part[0].runs[0])
        value_axis(axes, "seconds for the flow" if flow else "seconds per epoch")

    where = "" if "hardware" in differing(timed) else f" on {timed[0].settings['hardware']}"
    caption = "Training alone. Lines of one colour differ in ε, the learning rate or the schedule."
    legend, inside = styles.legend(timed), [*axis.inside, *_SAME_WORK]
    heading = f"Speed by backend{where}, {axis.only}".rstrip(", ")
    return chart("speed", heading, caption, timed, [draw], legend, inside=inside)


def agreement_chart(groups: Sequence[Group], styles: TrainingStyles) -> Chart | None:
    """How far apart the backends end on the same seed, against size."""
    column, name = training_error(groups)
    error, loss = measures.final(column), measures.final("loss")
    if not (paired := [group for group in groups if group.gaps(error)]):
        return None
    axis = main_axis(paired)

    def errors(axes: Axes, part: Sequence[Group]) -> None:
        axis.draw(axes, part, styles, lambda group: group.gaps(error))
        error_axis(axes, f"gap in {name}")

    def losses(axes: Axes, part: Sequence[Group]) -> None:
        axis.draw(axes, part, styles, lambda group: group.gaps(loss))
        value_axis(axes, "gap in mean IBP loss")

    caption = (
        "After training, from the same weights and batches. In float32 a pre-activation near 0 can "
        "fall on either side, after which two runs drift apart."
    )
    heading, legend = f"Agreement between backends, {axis.only}".rstrip(", "), styles.legend(paired)
    return chart("agreement", heading, caption, paired, [errors, losses], legend, axis.inside)
