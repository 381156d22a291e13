"""Checking a recipe's `objective`, and turning it into the function that a backend trains on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from ibpbench.backends.network.layers import Array
from ibpbench.backends.network.networks import Net
from ibpbench.backends.objectives.batch import Batch, Objective
from ibpbench.backends.objectives.methods import METHODS, Method
from ibpbench.checks import require_type
from ibpbench.errors import InputError, require_known
from ibpbench.suite.evaluation import without_final_sigmoid
from ibpbench.suite.training.imported import ImportedObjective


@dataclass(frozen=True, eq=False)
class _OwnObjective:
    """Wraps a user's objective for one run, and compares equal only to itself.

    So no run reuses a step that JAX compiled for an earlier one, when the objective's attributes or
    the globals that it reads may have had other values.
    """

    function: Objective
    frozen_network: Net | None

    def __call__(self, batch: Batch) -> Array:
        return self.function(batch)


def checked_objective(objective: Any) -> str | Objective:
    """Check `objective`, and return it in the form that a recipe stores.

    A built-in objective at its default settings becomes its name, and an import path is loaded.
    """
    if isinstance(objective, type):
        raise InputError(f"objective is the class {objective.__name__}: give an instance of it")
    if is_import_path(objective):
        return ImportedObjective.from_path(objective).with_settings({})
    if isinstance(objective, str):
        require_known("objective", objective, METHODS)
    elif not callable(objective):
        raise InputError(f"objective must be a name or a function of a batch, not {objective!r}")
    elif is_built_in(objective) and objective == type(objective)():
        return objective.name
    return objective


def objective_for_a_run(objective: str | Objective) -> Objective:
    """The function of a batch that a checked `objective` stands for."""
    if isinstance(objective, ImportedObjective):
        return _own(objective.build())
    if isinstance(objective, str):
        return METHODS[objective]()
    return objective if is_built_in(objective) else _own(objective)


def _own(function: Objective) -> _OwnObjective:
    """Its attribute `frozen_network` is a network, or the path of a saved one."""
    from ibpbench.suite.formats.models import load_model  # it loads SciPy, which is slow

    frozen = getattr(function, "frozen_network", None)
    require_type("frozen_network", frozen, Net | str | Path | None, "a network or a model's path")
    net = load_model(frozen) if isinstance(frozen, str | Path) else frozen
    return _OwnObjective(function, net and without_final_sigmoid(net))


def built_in(objective: object) -> Method | None:
    """The built-in objective that a checked `objective` is or names, if any."""
    if isinstance(objective, str):
        return METHODS[objective]()
    return objective if is_built_in(objective) else None


def is_built_in(objective: object) -> TypeGuard[Method]:
    """Whether `objective` is an instance of a built-in class itself, and not of a subclass."""
    return type(objective) in METHODS.values()


def is_import_path(objective: object) -> bool:
    """Whether `objective` is meant as "file.py:name" or "package.module:name"."""
    return isinstance(objective, str) and (":" in objective or objective.endswith(".py"))
