"""Figures that compare the backends: their speed, and how closely they agree."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from ibpbench.suite.reports import convergence, measures
from ibpbench.suite.reports.groups import Group, differing, partition, split_by
from ibpbench.suite.reports.panels import (
    Chart,
    Sheet,
    error_axis,
    facets,
    joined,
    value_axis,
)
from ibpbench.suite.reports.settings import is_standard
from ibpbench.suite.reports.sizes import main_axis
from ibpbench.suite.reports.style import series_style
from ibpbench.suite.runs.record import RunRecord

# Settings that leave the work of an epoch alone. Their lines share a panel, but are never averaged.
_SAME_WORK = ("eps", "ramp", "lr", "lr_decay", "ramp_shape", "epochs", "eval_every", "train_eps")
_KINDS = {True: "standard", False: "IBP"}


def speed_chart(groups: Sequence[Group]) -> Chart | None:
    """Time against size, with a panel for each kind of hardware and a colour for each backend."""
    axis = main_axis(groups)
    origins = {
        replace(group, settings={**group.settings, "hardware": hardware}): group
        for group in axis.groups
        for hardware in {run.environment.hardware for run in group.timed if measures.is_sound(run)}
    }
    if not origins:
        return None
    parts, note = facets(list(origins), [*axis.settings, *_SAME_WORK])
    kinds = sorted({is_standard(group.settings) for group in origins})
    styles: dict[tuple[str, bool], dict[str, Any]] = {
        (backend, standard): series_style(index + 1)
        | {"linewidth": 1, "linestyle": "--" if standard else "-"}
        | {"fillstyle": "none" if standard else "full"}
        for index, backend in enumerate(convergence.backends(axis.groups))
        for standard in kinds
    }
    hardware = {group.settings["hardware"] for group in origins}
    where = f" on {min(hardware)}" if len(hardware) == 1 else ""
    legend = {f"{name}, {_KINDS[standard]}": style for (name, standard), style in styles.items()}
    sheet = Sheet(f"Speed by backend{where}{note}", [title for title, _ in parts], legend)
    for axes, (_, part) in zip(sheet.panels, parts, strict=True):
        lines = split_by(part, differing(part, axis.settings))
        for (backend, standard), style in styles.items():
            curves = [
                np.array([(axis.place(origins[g]), _pace(g, backend)) for g in line]).T
                for line in lines
                if is_standard(line[0].settings) == standard
            ]
            if curves:
                axes.plot(*joined([c[:, np.argsort(c[0])] for c in curves]), **style)
        axis.label(axes)
        flow = measures.is_flow(part[0].runs[0])
        value_axis(axes, "seconds for the flow" if flow else "seconds per epoch")
    caption = (
        "Training alone, without compilation or evaluation. Each radius and setting has a line of "
        "its own, which is a mean over the seeds that ran on that hardware."
    )
    return Chart("speed", sheet.figure, caption)


def agreement_chart(groups: Sequence[Group]) -> Chart | None:
    """How far two backends end apart, with a point for each setting and seed that both ran."""
    pairs = partition(
        (pair for group in groups for pair in _pairs(group)),
        lambda pair: " and ".join(run.settings["backend"] for run in pair),
    )
    if not pairs:
        return None
    keys: dict[str, dict[str, Any]] = {
        names: series_style(index + 1) | {"linestyle": "none", "fillstyle": "none"}
        for index, names in enumerate(sorted(pairs))
    }
    titles = ["Certified training error", "Training loss"]
    sheet = Sheet("Agreement between backends", titles, keys)
    left, right = sheet.panels
    for names, style in keys.items():
        errors, losses = (_finals(pairs[names], name) for name in ("certified_error", "loss"))
        left.plot(errors.mean(axis=1), np.ptp(errors, axis=1), **style)
        scale = np.maximum(losses.max(axis=1), np.finfo(float).tiny)
        right.plot(errors.mean(axis=1), np.ptp(losses, axis=1) / scale, **style)
    error_axis(left, "difference")
    right.set_yscale("symlog", linthresh=1e-8)
    right.set_yticks([0, 1e-8, 1e-6, 1e-4, 1e-2, 1], ["0", "1e-8", "1e-6", "1e-4", "0.01", "1"])
    right.minorticks_off()
    right.set(ylim=(-4e-9, 2), ylabel="relative difference")
    for axes in sheet.panels:
        error_axis(axes, "IBP-certified training error, mean of the two", along="x")
    caption = (
        "After training, from the same weights and batches. In float32 a pre-activation near 0 can "
        "fall on either side, after which two runs drift apart."
    )
    return Chart("agreement", sheet.figure, caption)


def _pace(group: Group, backend: str) -> float:
    found = convergence.timing(group, backend, group.settings["hardware"])
    return found.mean if found else np.nan


def _pairs(group: Group) -> list[tuple[RunRecord, RunRecord]]:
    by_seed = partition(filter(measures.is_sound, group.runs), lambda run: run.settings["seed"])
    return [pair for runs in by_seed.values() for pair in combinations(runs, 2)]


def _finals(pairs: Sequence[tuple[RunRecord, RunRecord]], column: str) -> np.ndarray:
    return np.array([list(map(measures.final(column), pair)) for pair in pairs], dtype=float)
