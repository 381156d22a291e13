"""The batches and scalars of each epoch. They come from NumPy, so every backend sees the same."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.compute.noise import KEYS
from ibpbench.backends.execution.footprint import StepShape
from ibpbench.backends.execution.steps import Steps
from ibpbench.backends.network.layers import tracked
from ibpbench.backends.network.networks import Net, Network
from ibpbench.errors import InputError
from ibpbench.suite.training.recipe import Recipe, training_radius

_STEP_DECAY_AT = 0.7, 0.9  # shares of the run after which the learning rate is divided by 10
_FEWEST_FOR_STATISTICS = 32  # examples


def epoch_steps(recipe: Recipe, epoch: int, examples: int, *, drop_last: bool = False) -> Steps:
    """The steps of `epoch`, counted from 0. They depend on no earlier one, so a run can resume."""
    size = step_shape(recipe, examples).batch_size
    count = examples // size if drop_last else math.ceil(examples / size)
    elapsed = epoch + np.arange(count) / count  # in epochs, at the start of each step
    progress = ramp_progress(recipe, elapsed)
    radius = training_radius(recipe)
    shuffle = np.random.default_rng([recipe.seed, epoch, 1]).permutation
    cuts = np.searchsorted(recipe.milestones or (), elapsed, side="right")
    share = _decay(recipe.lr_decay, elapsed / recipe.epochs) * recipe.milestone_factor**cuts
    return Steps(
        eps=radius * progress,
        lr=recipe.lr * share,
        kappa=recipe.kappa + (recipe.kappa_end - recipe.kappa) * progress,
        order=shuffle(examples)[: count * size] if size < examples else None,
        batch_size=size,
        progress=progress,
        noise_key=np.random.default_rng([recipe.seed, epoch, 2]).integers(KEYS, size=count),
    )


def drops_last_batch(recipe: Recipe, examples: int, net: Net) -> bool:
    """Whether each epoch leaves out its last batch, as too small for a batch norm's statistics.

    That is one of fewer than 32 examples, and fewer than half a batch. Each epoch is shuffled
    anew, so no example is left out for long.
    """
    size = step_shape(recipe, examples).batch_size
    return _has_batch_norm(net) and 0 < examples % size < min(_FEWEST_FOR_STATISTICS, size / 2)


def population_batches(recipe: Recipe, examples: int, net: Net) -> list[NDArray[np.int64]]:
    """The batches of a pass for population statistics, or none if `recipe` has running ones.

    They are shuffled, since data may be sorted by class, and none is smaller than a step's.
    """
    if recipe.statistics == "running":
        return []
    size = step_shape(recipe, examples).batch_size
    if not _has_batch_norm(net) or size == 1:
        raise InputError(
            "statistics needs a batch norm that is not frozen, and a batch_size above 1: "
            "add that, or leave statistics out"
        )
    return np.array_split(_fixed_order(recipe, examples), examples // size)


def trial_batch(recipe: Recipe, examples: int, net: Net) -> NDArray[np.int64] | None:
    """A batch like a step's, if training will change the running statistics of a batch norm."""
    size = step_shape(recipe, examples).batch_size
    if recipe.statistics != "running" or not _has_batch_norm(net) or size == 1:
        return None
    return _fixed_order(recipe, examples)[:size]


def step_shape(recipe: Recipe, examples: int) -> StepShape:
    """The shape of the run's largest steps."""
    size = min(recipe.batch_size or examples, examples)
    return StepShape(size, mixed=bool(recipe.kappa or recipe.kappa_end))


def ramp_progress(recipe: Recipe, elapsed: NDArray[np.float64]) -> NDArray[np.float64]:
    """The fraction of the training radius that is in use after `elapsed` epochs.

    It is 0 until the warm-up ends, and 1 once the ramp has. At the fraction t of the ramp it is t
    if linear, and 3t² - 2t³ if smooth. The quartic ramp, which is the field's usual one, is
    (256/13) t⁴ up to t = 1/4, and then (16 t - 3) / 13.
    """
    if recipe.ramp == 0:
        return (elapsed >= recipe.warmup).astype(np.float64)
    t = np.clip((elapsed - recipe.warmup) / recipe.ramp, 0, 1)
    if recipe.ramp_shape == "quartic":
        return np.where(t < 1 / 4, 256 / 13 * t**4, (16 * t - 3) / 13)
    return t * t * (3 - 2 * t) if recipe.ramp_shape == "smooth" else t


def _fixed_order(recipe: Recipe, examples: int) -> NDArray[np.int64]:
    return np.random.default_rng([recipe.seed, 0, 3]).permutation(examples)


def _has_batch_norm(net: Net) -> bool:
    return isinstance(net, Network) and bool(net.graph.arrays(tracked))


def _decay(kind: str, share: NDArray[np.float64]) -> NDArray[Any]:
    if kind == "cosine":
        return (1 + np.cos(np.pi * share)) / 2
    if kind == "step":
        return 0.1 ** np.searchsorted(_STEP_DECAY_AT, share, side="right")
    return np.ones_like(share)
