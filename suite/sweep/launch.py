"""Preparing a sweep: its data, its jobs and the executor that will do them."""

import warnings
from pathlib import Path
from typing import NamedTuple

from ibpbench.errors import InputError
from ibpbench.suite.executor.choice import executor_for
from ibpbench.suite.executor.interface import Executor
from ibpbench.suite.progress import say
from ibpbench.suite.runs.folder import RunFolder
from ibpbench.suite.sweep.plan import load_data, plan_jobs
from ibpbench.suite.sweep.spec.advice import advice, collapse_warnings
from ibpbench.suite.sweep.spec.data import SweepData
from ibpbench.suite.sweep.spec.experiment import Experiment
from ibpbench.suite.sweep.spec.grid import expand
from ibpbench.suite.sweep.spec.run_spec import RunSpec
from ibpbench.suite.sweep.worker.job import Job


class Launch(NamedTuple):
    """A sweep that is ready to run: the arguments of `run_sweep`."""

    jobs: list[Job]
    data: SweepData
    folder: RunFolder
    executor: Executor


def prepare(
    experiment: Experiment, out: Path | None, workers: int | None, scheduler: str | None
) -> Launch:
    """Load the data, warn of doubtful settings and plan the jobs. Close the executor afterwards."""
    specs = expand(experiment)
    folder = RunFolder(out or Path("runs", experiment.name))
    if folder.path.exists() and not folder.path.is_dir():
        raise InputError(f"{folder.path} is a file: give a folder as --out")
    data = load_data(experiment)
    _introduce(experiment, specs, data)
    executor = executor_for(data, workers, scheduler)
    try:
        return Launch(plan_jobs(experiment, specs, data, executor), data, folder, executor)
    except BaseException:
        executor.close()
        raise


def _introduce(experiment: Experiment, specs: list[RunSpec], data: SweepData) -> None:
    if experiment.description:
        say(f"Experiment {experiment.name}: {' '.join(experiment.description.split())}")
    say(f"Data: {data.summary.description}")
    cautions = [*advice(specs), *collapse_warnings(specs, data.train)]
    if experiment.option("sample") and experiment.option("bound") == "ibp":
        cautions.append("sample saves no time without a slower bound: give --bound NAME")
    for caution in cautions:
        warnings.warn(caution, stacklevel=2)
