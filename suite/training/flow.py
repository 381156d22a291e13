"""The gradient flow dW/dt = -∂L/∂W of the two-layer network, on the summed loss."""

import math
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np

from ibpbench.backends.interface import Backend, check_backend
from ibpbench.backends.networks import Net
from ibpbench.checks import non_negative, positive, whole_number
from ibpbench.datasets.dataset import Dataset
from ibpbench.errors import InputError
from ibpbench.suite.diagnostics.probe import Instruments, probe_for
from ibpbench.suite.diagnostics.request import Diagnostics
from ibpbench.suite.evaluation import check_data, inputs_of
from ibpbench.suite.proximal import stable_step
from ibpbench.suite.training.recipe import setting
from ibpbench.suite.training.run import Run
from ibpbench.suite.training.trajectory import Grid, Progress, Trajectory


@dataclass(frozen=True, kw_only=True)
class FlowRecipe:
    """How far and how accurately to follow the flow."""

    eps: float = setting(0.0, "the radius to certify; 0 is standard training")
    time: float = setting(2.0, "the flow time at which to stop")
    tol: float = setting(1e-2, "the relative error allowed in each recorded loss")
    stop_early: bool = setting(False, "stop at the first evaluation that certifies every example")
    evaluations: int = setting(20, "evaluations after the start, at equal intervals of flow time")
    max_halvings: int = setting(8, "the most times that the stable step is halved to reach tol")
    plain: bool = setting(False, "train on a GPU without graphs or custom kernels")

    def __post_init__(self) -> None:
        checks = {
            "eps": non_negative,
            "time": positive,
            "tol": positive,
            "evaluations": whole_number,
            "max_halvings": whole_number,
        }
        for name, check in checks.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))
        for name in "stop_early", "plain":
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} must be true or false, not {value!r}")


@dataclass(frozen=True, eq=False)
class FlowRun(Run):
    """A finished flow. Its `history` has a `time` column, and repeats `step` and `step_error`.

    Attributes:
        step: the step h of the trajectory that is returned.
        step_error: the estimate max |L_h - L_2h| / L_h of its error, over the recorded times.
        tol_reached: whether `step_error` is within the tolerance that was asked for.
    """

    step: float
    step_error: float
    tol_reached: bool


class ToleranceWarning(RuntimeWarning):
    """A flow ended with a larger estimated error than was asked for."""


def gradient_flow(
    net: Net,
    data: Dataset,
    *,
    backend: Backend,
    eps: float = FlowRecipe.eps,
    time: float = FlowRecipe.time,
    tol: float = FlowRecipe.tol,
    stop_early: bool = FlowRecipe.stop_early,
    evaluations: int = FlowRecipe.evaluations,
    max_halvings: int = FlowRecipe.max_halvings,
    diagnostics: Diagnostics | None = None,
    plain: bool = FlowRecipe.plain,
) -> FlowRun:
    """Follow the flow from a copy of `net` until `time`, or with `stop_early` until zero error.

    The step starts from one that is stable on `data`, and is halved until the loss at each of the
    `evaluations` moves by at most the share `tol`. If `max_halvings` do not get there, the finest
    trajectory is returned with `tol_reached` false, and a warning.
    """
    recipe = FlowRecipe(
        eps=eps,
        time=time,
        tol=tol,
        stop_early=stop_early,
        evaluations=evaluations,
        max_halvings=max_halvings,
        plain=plain,
    )
    return integrate(net, data, recipe, backend=backend, diagnostics=diagnostics)


def integrate(
    net: Net,
    data: Dataset,
    recipe: FlowRecipe,
    *,
    backend: Backend,
    diagnostics: Diagnostics | None = None,
    progress: Progress | None = None,
) -> FlowRun:
    """`gradient_flow` from a recipe. `progress(time, step)` goes back to 0 at each halving."""
    check_data(net, data)
    check_backend(backend)
    grid = Grid.within(stable_step(inputs_of(data), recipe.eps), recipe.time, recipe.evaluations)
    start = partial(Trajectory, net, data, recipe.eps, backend=backend)
    fine = start(grid, plain=recipe.plain)
    fallback = fine.fallback
    probe = probe_for(diagnostics, net, data, recipe, backend)
    for halvings_left in reversed(range(recipe.max_halvings)):
        coarse = fine  # lets go of the one before, so that two are on the device at most
        coarse.progress = None
        fine = start(coarse.grid.halved(), progress=progress, plain=recipe.plain or bool(fallback))
        fallback = fallback or fine.fallback
        error = _compare(fine, coarse, recipe, probe, recipe.tol if halvings_left else math.inf)
        if error <= recipe.tol:
            break
    else:
        warnings.warn(_shortfall(error, recipe, backend), ToleranceWarning, stacklevel=3)
    run, step = fine.result(), fine.grid.step
    constants = {"step": step, "step_error": error}
    columns = {name: np.full(len(fine.history.rows), value) for name, value in constants.items()}
    history, reached = run.history | columns, error <= recipe.tol
    return FlowRun(run.net, run.status, history, step, error, reached, fallback=fallback)


def _compare(
    fine: Trajectory,
    coarse: Trajectory,
    recipe: FlowRecipe,
    probe: Instruments | None,
    give_up_above: float,
) -> float:
    """Advance the two side by side, and return the largest relative gap between their losses.

    The gap is usually widest early on, so giving up there makes a rejected step cheap.
    """
    error = 0.0
    for index in range(recipe.evaluations + 1):
        row = fine.row(index)
        error = max(error, _relative_gap(row["loss"], coarse.row(index)["loss"]))
        if error > give_up_above:
            break
        if probe:
            fine.measure(partial(probe, step=fine.grid.step))
        if not math.isfinite(row["loss"]) or (recipe.stop_early and row["certified_error"] == 0):
            break
    return error


def _relative_gap(fine: float, coarse: float) -> float:
    gap = abs(fine - coarse) / max(fine, math.ulp(0))
    return math.inf if math.isnan(gap) else gap


def _shortfall(error: float, recipe: FlowRecipe, backend: Backend) -> str:
    remedy = "raise tol or max_halvings"
    if backend.dtype == "float32":
        remedy = f"use float64, since float32 rounds small steps away, or {remedy}"
    return (
        f"tol = {recipe.tol:g} was not reached: the estimated relative error of the loss is still "
        f"{error:.2g} at max_halvings = {recipe.max_halvings}; {remedy}"
    )
