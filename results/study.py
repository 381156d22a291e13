"""Reading an experiment's saved runs."""

from collections.abc import Sequence
from pathlib import Path

from ibpbench.suite.reports.groups import Group, group_runs
from ibpbench.suite.runs.store import read_records


def study(name: str) -> list[Group]:
    """The saved runs of the experiment `name`, grouped over seeds and backends."""
    return group_runs(read_records(Path(__file__).parent / name))


def width_label(groups: Sequence[Group]) -> str:
    """Such as "width 2,000", for groups of one width."""
    return f"width {groups[0].settings['width']:,}"
