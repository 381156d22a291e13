"""Reading one experiment's saved runs."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

from ibpbench.suite.reports.groups import Group, group_runs, split_by
from ibpbench.suite.reports.measures import error, first_zero
from ibpbench.suite.runs.store import read_records

TRAIN_ERROR = error("certified", "train")


@functools.cache
def study(name: str) -> list[Group]:
    """The runs of the experiment `name`, grouped over seeds and backends."""
    return group_runs(read_records(Path(__file__).parent / name))


def best_by_width(groups: Sequence[Group]) -> list[Group]:
    """For each width, the one with the lowest certified training error. The sooner wins a tie."""

    def rank(group: Group) -> tuple[float | None, float]:
        return group.mean(TRAIN_ERROR), group.mean(first_zero) or math.inf

    return [min(same_width, key=rank) for same_width in split_by(groups, ["width"])]
