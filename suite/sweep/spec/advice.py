"""Warnings about a sweep's settings that are allowed, but are unlikely to do what was meant."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress

from ibpbench.backends.network.perturbation import Clip
from ibpbench.datasets.dataset import Dataset
from ibpbench.errors import InputError
from ibpbench.settings import idle
from ibpbench.suite.models.architectures import Architecture
from ibpbench.suite.sweep.spec.run_spec import RunSpec
from ibpbench.suite.theory.collapse import CollapseRisk
from ibpbench.suite.training.advice import cautions
from ibpbench.suite.training.imported import ImportedObjective
from ibpbench.suite.training.recipe import A_RADIUS, Recipe, training_radius


def advice(specs: list[RunSpec]) -> Iterator[str]:
    """One warning for each doubtful setting, with the number of `specs` that have it."""
    counts: Counter[str] = Counter()
    for spec in specs:
        if isinstance(spec.recipe, Recipe):
            counts.update(cautions(spec.recipe, two_layer=spec.architecture.is_two_layer))
            lacks = [(name, need) for name, need in idle(spec.recipe) if need is not A_RADIUS]
            counts.update(f"{name} does nothing without {need.what}" for name, need in lacks)
    for caution, count in counts.items():
        yield f"in {count} of {len(specs)} runs, {caution}"
    objectives = (getattr(spec.recipe, "objective", None) for spec in specs)
    for name, code in {
        o.name: o.code for o in objectives if isinstance(o, ImportedObjective)
    }.items():
        for module in code.left_out():
            yield (
                f"{name} imports {module} from another folder, so an edit to {module} will not "
                "train its runs afresh: keep them in one folder"
            )


def collapse_warnings(specs: list[RunSpec], data: Dataset) -> Iterator[str]:
    """Warn of two-layer runs whose fixed radius is too large, once for each nonzeros and clip."""
    radii: dict[tuple[int | None, Clip], list[float]] = defaultdict(list)
    for spec in specs:
        start = spec.architecture
        if not (isinstance(start, Architecture) and start.is_two_layer):
            continue
        if (eps := _fixed_radius(spec)) and spec.perturbation.is_uniform_box:
            radii[start.nonzeros, spec.perturbation.clip].append(eps)
    for (nonzeros, clip), tried in radii.items():
        with suppress(InputError):  # the data does not suit the network, as later checks will say
            risk = CollapseRisk(data, nonzeros=nonzeros, clip=clip)
            tried.sort()
            if risky := tried[bisect_left(tried, True, key=risk.is_high) :]:
                start_name = f" with nonzeros = {nonzeros}" if nonzeros else ""
                runs = f"in {len(risky)} of {len(specs)} runs{start_name}"
                yield f"{runs}, {risk.warning(risky[0])}"


def _fixed_radius(spec: RunSpec) -> float:
    """The radius at which a run trains by IBP alone from its first step, or 0 if there is none."""
    recipe = spec.recipe
    if not isinstance(recipe, Recipe):
        return recipe.eps
    is_eased = recipe.ramp or recipe.warmup or recipe.kappa_end
    return 0 if is_eased or spec.trained_by != "ibp" else training_radius(recipe)
