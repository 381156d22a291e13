"""Runs and their histories as pandas DataFrames."""

from collections.abc import Iterable

import pandas as pd

from ibpbench.suite.reports.tables.export import flat_rows
from ibpbench.suite.runs.record import RunRecord


def run_frame(records: Iterable[RunRecord]) -> pd.DataFrame:
    """A row for each run, with the columns of the CSV report."""
    return pd.DataFrame(flat_rows(records))


def history_frame(records: Iterable[RunRecord]) -> pd.DataFrame:
    """A row for each evaluation, with its run's key and settings.

    Where a setting has the name of a column of the histories, as `train_eps` has, the column wins.
    """
    runs = {run.key: run for run in records}
    evaluations = [
        {"key": key, **dict(zip(run.history, values, strict=True))}
        for key, run in runs.items()
        for values in zip(*run.history.values(), strict=True)
    ]
    histories = pd.DataFrame(evaluations or {"key": []}).astype({"key": str})
    wanted = {name for run in runs.values() for name in run.settings} - set(histories)
    summary = run_frame(runs.values())
    return summary[["key", *(name for name in summary if name in wanted)]].merge(
        histories, on="key"
    )
