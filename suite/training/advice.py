"""Settings that are allowed, but are unlikely to do what was meant."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from ibpbench.backends.objectives.attack import step_sizes
from ibpbench.backends.objectives.methods import SABR, TAPS, Attacking, CrownIBP
from ibpbench.settings import idle
from ibpbench.suite.training.objective import built_in
from ibpbench.suite.training.recipe import A_RADIUS, Recipe, training_radius


def review(recipe: Recipe, *, two_layer: bool) -> None:
    """Refuse a setting of one run that does nothing, and warn of those that are doubtful.

    A radius of 0 is only warned of, since a baseline is usually the same recipe with eps=0.
    """
    lacks = dict(idle(recipe))
    for name, need in lacks.items():
        if need is not A_RADIUS:
            raise need.refusal(name)
    if lacks:
        text = f"the radius is 0, which is standard training whatever {' and '.join(lacks)} may be"
        warnings.warn(text, stacklevel=3)
    for caution in cautions(recipe, two_layer=two_layer):
        warnings.warn(caution, stacklevel=3)


def cautions(recipe: Recipe, *, two_layer: bool) -> Iterator[str]:
    """Yield a warning's text for each setting of `recipe` that is probably a mistake.

    `two_layer` says whether the network is a `TwoLayerNet`, which the default learning rate suits.
    """
    method = built_in(recipe.objective)
    if ends_before_target(vars(recipe)):
        yield (
            "training ends before the radius has risen to eps: "
            "give more epochs, or a shorter warmup and ramp"
        )
    ends_as_ibp = isinstance(method, CrownIBP) and not method.beta_end
    if ends_as_ibp and training_radius(recipe) and not recipe.ramp:
        yield "crown-ibp has beta_end 0 and no ramp, which is plain IBP"
    if isinstance(method, TAPS) and recipe.warmup + recipe.ramp >= recipe.epochs:
        yield f"{method.name} has no epoch after the ramp, and until then attacks no hidden layer"
    if isinstance(method, Attacking) and method.decay != 1 and all(step_sizes(method.steps, 1, 0)):
        yield "decay does nothing to an attack of fewer than 4 steps"
    if isinstance(method, SABR) and method.shi_on_small_box and not recipe.shi:
        yield "shi_on_small_box does nothing without shi"
    if recipe.kappa_end == 1 and (recipe.kappa == 1 or not recipe.ramp):
        yield "the clean loss has all the weight throughout, which is standard training"
    if recipe.optimizer == "adamw" and not recipe.weight_decay:
        yield "adamw has no weight_decay, which is plain Adam"
    if recipe.milestones and recipe.milestones[0] < recipe.epochs <= recipe.milestones[-1]:
        yield "training ends before the last milestone, which does nothing"
    if recipe.lr == Recipe.lr and (not two_layer or recipe.optimizer != "sgd"):
        yield (
            f"the default learning rate of {Recipe.lr:g} suits only SGD on the two-layer network: "
            "try the optimizer adam with lr 0.002"
        )


def ends_before_target(settings: Mapping[str, Any]) -> bool:
    """Whether training is given too few epochs for its warm-up and ramp to finish."""
    if has_no_radius(settings) or "epochs" not in settings:
        return False
    warmup, epochs = settings["warmup"], settings["epochs"]
    return bool(warmup >= epochs or warmup + settings["ramp"] > epochs)


def has_no_radius(settings: Mapping[str, Any]) -> bool:
    """Whether a run with these settings, a recipe's or saved ones, trains at radius 0."""
    return training_radius(settings) == 0
