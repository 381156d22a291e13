"""Running a sweep, and reading its runs, from Python.

pandas and the rest of this package are imported on use, so that other public names load quickly.
"""

import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ibpbench.checks import require_type, switch
from ibpbench.errors import require_known

if TYPE_CHECKING:
    from pandas import DataFrame


def sweep(
    experiment: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    **settings: Any,
) -> "DataFrame":
    """Do what `ibpbench sweep` does, and return a row for each run, as `load_runs` does.

    `experiment` is a TOML file or a shipped experiment's name. The keywords are the keys of such a
    file, and override it. A run that fails raises nothing: its row has the `status` and `reason`.
    """
    from ibpbench.suite.reports.tables.frames import run_frame
    from ibpbench.suite.runs.settings import AXES
    from ibpbench.suite.sweep.launch import prepare
    from ibpbench.suite.sweep.spec.experiment import chosen_experiment
    from ibpbench.suite.sweep.spec.settings import OPTIONS, as_in_a_file
    from ibpbench.suite.sweep.tuning import tune_and_run

    for name in settings:
        require_known("setting", name, [*OPTIONS, *AXES, "out", "workers", "scheduler"])
    given = {n: as_in_a_file(n, v) for n, v in settings.items() if v is not None or n in AXES}
    source = None if experiment is None else _path("experiment", experiment)
    folder = None if out is None else Path(_path("out", out))
    chosen = chosen_experiment(source, given)
    launch = prepare(chosen, folder, workers, scheduler)
    with closing(launch.executor):
        return run_frame(tune_and_run(launch, chosen, workers, scheduler).records.values())


def load_runs(folder: str | os.PathLike[str], *, history: bool = False) -> "DataFrame":
    """The runs in a sweep's `folder`: a row for each, or with `history` for each evaluation.

    It reads only the results, which are JSON, and runs no code.
    """
    from ibpbench.suite.reports.tables.frames import history_frame, run_frame
    from ibpbench.suite.runs.store import read_records

    frame = history_frame if switch("history", history) else run_frame
    return frame(read_records(_path("folder", folder)))


def _path(name: str, given: str | os.PathLike[str]) -> str:
    require_type(name, given, str | os.PathLike, "a name or a path")
    return os.fspath(given)
