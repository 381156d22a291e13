"""Choosing the best of the settings that were tried."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from ibpbench.errors import InputError
from ibpbench.suite.reports.query.groups import ENGINE, OF_ONE_RUN, Group, differing, split_by
from ibpbench.suite.reports.query.measures import succeeded
from ibpbench.suite.reports.query.settings import phrase
from ibpbench.suite.reports.tables.quantities import Quantity, quantity
from ibpbench.suite.runs.settings import SHAPE_OF_SET


def best(groups: Sequence[Group], names: Sequence[str], criteria: Sequence[str]) -> list[Group]:
    """Among the `groups` that agree on the settings `names`, the one with the lowest figure.

    `criteria` are names of figures, of which the later break ties.
    Each winner gains the setting "chosen", which states the values that it won with.
    """
    figures = {name: quantity(name, groups) for name in criteria}
    winners = []
    for rivals in split_by(groups, names):
        for name, figure in figures.items():
            _require_fair(name, figure, rivals)
        winner, tuned = min(rivals, key=partial(_rank, figures)), differing(rivals, ["training"])
        if not winner.count(figures[criteria[0]].measure) and tuned and _trained(winner):
            raise InputError(f"no run with {phrase(winner.settings, names)} has {criteria[0]}")
        chosen = phrase(winner.settings, tuned, all_values=True).replace("objective.", "")
        winners.append(winner.with_settings({"chosen": chosen or None}))
    return winners


def _require_fair(name: str, figure: Quantity, rivals: Sequence[Group]) -> None:
    """Refuse a figure of the test set, or one that does not measure the same in all `rivals`."""
    if figure.of_test_set:
        raise InputError(
            f"--best {name} would choose settings on the test set: sweep with --validation N, and "
            "choose by a figure such as validation.ibp"
        )
    timed = [run for group in rivals for run in group.timed if figure.is_time and succeeded(run)]
    if any(run.environment.contended for run in timed):
        raise InputError(
            f"--best {name} cannot compare contended runs: time them on a quiet machine"
        )
    fixed = ["data", *SHAPE_OF_SET, *["eps"] * figure.at_own_radius]
    fixed += ["method"] * figure.of_whole_run
    unequal = [setting for setting in differing(rivals) if setting in fixed]
    if len(rivals) > 1:
        unequal += [n for n in ENGINE if len(set(map(OF_ONE_RUN[n], timed))) > 1]
    if len(bases := {figure.basis(group) for group in rivals if group.seed_count()}) > 1:
        unequal.append(f"how {name} is measured ({', '.join(sorted(filter(None, bases)))})")
    if unequal:
        raise InputError(
            f"--best cannot compare runs that differ in {unequal[0]}: keep one value with "
            "--where" + ", or add that setting to --rows" * (unequal[0] not in ENGINE)
        )


def _trained(group: Group) -> bool:
    return group.statuses().keys() <= {"converged", "unfinished"}


def _rank(figures: Mapping[str, Quantity], group: Group) -> list[float]:
    """Settings whose runs all trained come first, and then those whose runs all have the figure.

    Means are cut to ten digits, so that rounding breaks no tie.
    """
    rank: list[float] = [not _trained(group)]
    for figure in figures.values():
        have, mean = group.count(figure.measure), group.mean(figure.measure)
        rank.append(not have or have < sum(map(succeeded, group.runs)))
        rank.append(math.inf if mean is None or math.isnan(mean) else float(f"{mean:.10g}"))
    return rank
