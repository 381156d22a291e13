"""Reading an experiment's saved runs."""

from pathlib import Path

from ibpbench.suite.reports.query.groups import Group, group_runs
from ibpbench.suite.runs.store import read_records


def study(name: str) -> list[Group]:
    """The saved runs of the experiment `name`, grouped over seeds and backends."""
    return group_runs(read_records(Path(__file__).parent / name))
