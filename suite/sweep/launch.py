"""From an experiment to its jobs and the pool that will do them, for the command and for Python."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from ibpbench.checks import whole_number
from ibpbench.errors import InputError
from ibpbench.suite.progress import say
from ibpbench.suite.runs.folder import RunFolder
from ibpbench.suite.sweep.advice import advice
from ibpbench.suite.sweep.cluster import ClusterPool
from ibpbench.suite.sweep.data import SweepData
from ibpbench.suite.sweep.experiment import Experiment
from ibpbench.suite.sweep.grid import expand
from ibpbench.suite.sweep.job import Job
from ibpbench.suite.sweep.plan import load_data, plan_jobs
from ibpbench.suite.sweep.pool import Pool, SerialPool
from ibpbench.suite.sweep.processes import ProcessPool


class Launch(NamedTuple):
    """A sweep that is ready to run: the arguments of `run_sweep`."""

    jobs: list[Job]
    data: SweepData
    folder: RunFolder
    pool: Pool


@contextmanager
def launched(
    experiment: Experiment, out: Path | None, workers: int | None, scheduler: str | None
) -> Iterator[Launch]:
    """Load the data, say what is doubtful, and keep the pool open for the block."""
    specs = expand(experiment)
    folder = RunFolder(out or Path("runs", experiment.name))
    if folder.path.exists() and not folder.path.is_dir():
        raise InputError(f"{folder.path} is a file: give a folder as --out")
    data = load_data(experiment)
    if experiment.description:
        say(f"Experiment {experiment.name}: {experiment.description}")
    say(f"Data: {data.summary.description}")
    for warning in (*data.lopsided(), *advice(specs)):
        say(f"warning: {warning}")
    with closing(_pool(data, folder, workers, scheduler)) as pool:
        yield Launch(plan_jobs(experiment, specs, data, pool), data, folder, pool)


def _pool(data: SweepData, folder: RunFolder, workers: int | None, scheduler: str | None) -> Pool:
    if scheduler is not None and workers is not None:
        raise InputError("give workers or a scheduler, and not both")
    if scheduler is not None:
        return ClusterPool(data, folder, scheduler)
    if workers is not None and whole_number("workers", workers) > 1:
        return ProcessPool(data, folder, workers)
    return SerialPool(data, folder)
