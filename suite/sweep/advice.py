"""Warnings of settings that are allowed, but are unlikely to do what was meant."""

from collections.abc import Callable, Iterator

from ibpbench.backends.objectives.methods import IBP, CrownIBP
from ibpbench.suite.reports.settings import ends_before_target
from ibpbench.suite.sweep.spec import RunSpec
from ibpbench.suite.training.objective import built_in
from ibpbench.suite.training.recipe import Recipe, training_radius

# What is said of the runs that meet each condition.
_WITHOUT_EFFECT: dict[str, Callable[[Recipe], bool]] = {
    "train at radius 0, where every built-in objective is standard training": lambda recipe: (
        built_in(recipe.objective) not in (None, IBP()) and training_radius(recipe) == 0
    ),
    "have crown-ibp with beta_end 0 and no ramp, which is plain IBP": lambda recipe: (
        built_in(recipe.objective) == CrownIBP(beta_end=0)
        and training_radius(recipe) > 0
        and not recipe.ramp
    ),
    "have shi, which does nothing without a ramp or a warmup": lambda recipe: (
        recipe.shi > 0 and not (recipe.ramp or recipe.warmup)
    ),
    "end before their last milestone, which does nothing": lambda recipe: (
        max(recipe.milestones or [0]) >= recipe.epochs
    ),
    "have a milestone_factor, which does nothing without milestones": lambda recipe: (
        recipe.milestone_factor != Recipe.milestone_factor and not recipe.milestones
    ),
}


def advice(specs: list[RunSpec]) -> Iterator[str]:
    """A line for each thing that is doubtful about some of `specs`."""
    if count := sum(ends_before_target(spec.settings()) for spec in specs):
        yield (
            f"{count} of {len(specs)} runs end before their radius has risen to eps: "
            "give more epochs, or a shorter warmup and ramp"
        )
    recipes = [spec.recipe for spec in specs if isinstance(spec.recipe, Recipe)]
    for text, applies in _WITHOUT_EFFECT.items():
        if count := sum(map(applies, recipes)):
            yield f"{count} of {len(specs)} runs {text}"
    at_default = [s for s in specs if isinstance(s.recipe, Recipe) and s.recipe.lr == Recipe.lr]
    if any(not s.architecture.is_two_layer or s.optimizer.name == "adam" for s in at_default):
        yield (
            f"the default learning rate of {Recipe.lr:g} suits only SGD on the two-layer network: "
            "try --optimizer adam --lr 0.002"
        )
