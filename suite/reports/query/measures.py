"""Functions that read one figure from a saved run, or return None if the run lacks it."""

import math
from collections.abc import Callable, Iterable
from itertools import filterfalse
from typing import TypeAlias

from ibpbench.suite.runs.record import RunRecord

Measure: TypeAlias = Callable[[RunRecord], float | None]

SPLITS = ("train", "validation", "test")
STATUSES = {
    "converged": "no training error is left",
    "unfinished": "some training error is left",
    "collapsed": "training is stuck, with nearly all of a class in error",
    "diverged": "the loss blew up, so the run is in no figure",
    "failed": "stopped by an error, so the run is in no figure",
}
OWN_ERROR = "own_error"
_CONTENTION = {
    True: "Times are left out for contended runs, which shared the processor with other work.",
    None: "It is not known whether every run had the processor to itself, so times may mislead.",
}


def succeeded(run: RunRecord) -> bool:
    """Whether the run neither failed nor diverged, so that its figures mean something."""
    return run.status not in ("failed", "diverged")


def is_flow(run: RunRecord) -> bool:
    """Whether the run is a gradient flow, and so counts time in place of epochs."""
    return bool(run.settings.get("method") == "flow")


def positions(run: RunRecord) -> list[float]:
    """The epoch, or the flow's time, of each row of the history."""
    return run.history.get("time" if is_flow(run) else "epoch", [])


def is_share(column: str) -> bool:
    """Whether this column of the history is a fraction, which is best written as a percentage."""
    endings = "_error", "_flips", "_gates", "active", "unstable"
    return column.endswith(endings) and column != "step_error"


def curve(run: RunRecord, column: str) -> list[float]:
    """A column of the history, or nothing if the run lacks it.

    "own_error" and "own_loss" are those on which the run was judged. IBP's are recorded only once.
    A contended run has no times, so that no table or figure can compare them.
    """
    if run.environment.contended and column.endswith("seconds"):
        return []
    fallback = {OWN_ERROR: "certified_error", "own_loss": "loss"}.get(column, column)
    return run.history.get(column) or run.history.get(fallback, [])


def final(column: str) -> Measure:
    """The last row of a `curve`."""
    return lambda run: next(reversed(curve(run, column)), None)


own_error = final(OWN_ERROR)


def latest(column: str) -> Measure:
    """The last value recorded in a column that may skip rows, as diagnostics do."""
    # A NaN tightness is no skipped row: the network has died, and an earlier value would mislead.
    rows = slice(None, -2 if column == "tightness" else None, -1)
    return lambda run: next(filterfalse(math.isnan, run.history.get(column, [])[rows]), None)


def reaching(level: float, clock: Callable[[RunRecord], list[float]] = positions) -> Measure:
    """The `clock` at the first evaluation whose own training error was at most `level`."""

    def measure(run: RunRecord) -> float | None:
        rows = zip(clock(run), curve(run, OWN_ERROR), strict=False)
        return next((when for when, error in rows if round(error - level, 12) <= 0), None)

    return measure


def pace(run: RunRecord) -> float | None:
    """Seconds of training for an epoch, or for a whole flow, less compilation and evaluation."""
    seconds = final("seconds")(run)
    if seconds is None or is_flow(run):
        return seconds
    epochs = final("epoch")(run)
    return seconds / epochs if epochs else None


def total_minutes(run: RunRecord) -> float | None:
    """The time of training, compilation and evaluation together."""
    clocks = [end for n in run.history if n.endswith("seconds") for end in curve(run, n)[-1:]]
    return sum(clocks) / 60 if clocks else None


def contention(runs: Iterable[RunRecord]) -> list[str]:
    """What a reader of these runs' times must know."""
    states = {run.environment.contended for run in runs if succeeded(run)}
    return [text for state, text in _CONTENTION.items() if state in states]


def missed_tol(run: RunRecord) -> bool:
    """Whether the run is a flow whose estimated error is above its `tol`, or is not known."""
    estimate = step_error(run)
    return is_flow(run) and succeeded(run) and (estimate is None or estimate > run.settings["tol"])


def step_error(run: RunRecord) -> float | None:
    """The largest estimate of a flow's relative error."""
    return max(filterfalse(math.isnan, curve(run, "step_error")), default=None)
