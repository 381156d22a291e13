"""The verdict on a finished run."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.datasets.dataset import Dataset
from ibpbench.suite.evaluation import error_rate, is_certified, losses, mean_loss

Status: TypeAlias = Literal["converged", "unfinished", "collapsed", "diverged"]

LATE = 0.75  # the share of a run after which its loss is watched for further progress
_NEARLY_ALL = 0.98
_BLOWN_UP = 100  # times the initial loss
_SLOW = 0.02  # a late fall of less than this share of the loss ...
_STALLED = 0.025  # ... and of the whole fall, of which a steady descent makes a quarter
_SWING = 0.1  # the share of the loss by which the classes' losses may move in a run that stalled


class LossTrend(NamedTuple):
    """The losses at the target ε before the end of a run.

    `initial` is the mean at the start, and `late` that once `LATE` of the run had passed. `recent`
    has the `class_losses` of some late epochs, which show whether the run oscillates.
    `in_training` is the mean at the start with a batch's own statistics. Running ones only come to
    match those as training goes on, which alone can raise IBP's loss a hundredfold.
    """

    initial: float
    late: float
    recent: Sequence[Sequence[float]] = ()
    in_training: float = 0.0


def class_losses(margins: NDArray[Any], labels: NDArray[np.int64]) -> list[float]:
    """Each class's part of the mean loss of `margins` (n, rivals), for `labels` (n,)."""
    return [float(loss) for loss in np.bincount(labels, losses(margins)) / len(labels)]


def lost_classes(clean: NDArray[Any], data: Dataset) -> tuple[str, ...]:
    """The classes of which the `clean` margins (n, rivals) get no example right, or have none."""
    lost = np.setdiff1d(range(len(data.classes)), data.labels[is_certified(clean)])
    return tuple(data.classes[index] for index in lost)


def judge(
    margins: NDArray[Any],
    clean: NDArray[Any],
    labels: NDArray[np.int64],
    trend: LossTrend,
    *,
    at_target: bool = True,
    trained: NDArray[Any] | None = None,
) -> Status:
    """The status of a run that ends with `margins` (n, rivals) at its target ε.

    They are the margins that it was trained for: a bound's, or those at an attack's worst points.
    `clean` (n, rivals) are its margins at the examples themselves, and `labels` (n,) their classes.

    - converged: every example is certified, or withstands the attack.
    - diverged: the loss is not finite, or is 100 times what it was at the start. A run that was
      training at a smaller radius is held to the loss of its margins there, `trained`: sound
      training at one radius can raise the loss at a larger one without limit.
    - collapsed: 98% of some class is not certified, and either the loss has come to rest, or
      the network is blind to that class, however its loss creeps on. A run that was not yet
      training `at_target` has not had the chance to collapse there.
    - unfinished: anything else.
    """
    certified, loss = is_certified(margins), mean_loss(margins)
    if certified.all():
        return "converged"
    own_loss = loss if trained is None else mean_loss(trained)
    at_start = max(trend.initial, trend.in_training, math.log(2))
    if not np.isfinite(margins).all() or own_loss > _BLOWN_UP * at_start:
        return "diverged"
    late_fall, whole_fall = trend.late - loss, abs(trend.initial - loss)
    final = np.array(class_losses(margins, labels))
    oscillates = any(np.abs(final - earlier).sum() > _SWING * loss for earlier in trend.recent)
    stalled = late_fall <= min(_SLOW * loss, _STALLED * whole_fall) and not oscillates

    def is_lost(members: NDArray[np.bool_]) -> bool:
        is_uncertified = np.mean(~certified[members]) >= _NEARLY_ALL
        return bool(is_uncertified and (stalled or _is_blind(clean[members])))

    lost = any(is_lost(labels == label) for label in np.unique(labels))
    return "collapsed" if lost and at_target else "unfinished"


def _is_blind(clean: NDArray[Any]) -> bool:
    """Whether 98% of these examples are misclassified, and most of them get the very same output.

    That happens once the neurons that would fire for them are dead. An untrained network can
    misclassify a whole class too, but its outputs differ.
    """
    usual = np.median(clean, axis=0) if len(clean) > 1 else 0  # one example always equals itself
    return error_rate(clean) >= _NEARLY_ALL and bool(np.mean((clean == usual).all(axis=1)) > 0.5)
