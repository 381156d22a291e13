"""From an experiment's axes to its runs."""

import itertools
import math
from collections.abc import Iterable

from ibpbench.errors import InputError
from ibpbench.suite.sweep.experiment import Experiment
from ibpbench.suite.sweep.settings import AXES, MAX_RUNS, Axes
from ibpbench.suite.sweep.spec import RunSpec


def expand(experiment: Experiment) -> list[RunSpec]:
    """The product of each grid's axes, in order, with every run once."""
    grids = [experiment.shared | grid | experiment.overrides for grid in experiment.grids]
    count = sum(math.prod(map(len, grid.values())) for grid in grids)
    if count > MAX_RUNS:
        raise InputError(f"the sweep has {count:,} runs, past the limit of {MAX_RUNS:,}: split it")
    by_grid = [list(_product(grid)) for grid in grids]
    specs = list(dict.fromkeys(itertools.chain(*by_grid)))
    _require_used(experiment.overrides, specs, "the sweep")
    # A flag that changes the kind of run may leave the file's settings without a use.
    if not experiment.overrides.keys() & {"method", "model", "diagnostics"}:
        _require_used(experiment.shared, specs, "the sweep")
        for index, own in enumerate(experiment.grids):
            _require_used(own, by_grid[index], f"grid {index + 1}")
    return specs


def _product(grid: Axes) -> Iterable[RunSpec]:
    names = [name for name in AXES if name in grid]
    for values in itertools.product(*(grid[name] for name in names)):
        yield RunSpec.from_settings(dict(zip(names, values, strict=True)))


def _require_used(names: Iterable[str], specs: list[RunSpec], where: str) -> None:
    """A setting that no run takes is a mistake, such as `time` without `method = "flow"`."""
    for name in names:
        if not any(spec.takes(name) for spec in specs):
            raise InputError(
                f"{name} is a setting of {AXES[name].scope}, and {where} has no such run: "
                "add one, or leave it out"
            )
