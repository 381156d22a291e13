"""Tuning each method on validation, so that only its best settings ever meet the test set."""

import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from ibpbench.settings import declared
from ibpbench.suite.executor.choice import executor_for
from ibpbench.suite.models.architectures import Architecture
from ibpbench.suite.progress import say
from ibpbench.suite.runs.folder import RunFolder
from ibpbench.suite.runs.settings import SHAPE_OF_SET
from ibpbench.suite.sweep.driver import Outcome, run_sweep
from ibpbench.suite.sweep.launch import Launch
from ibpbench.suite.sweep.plan import keyed
from ibpbench.suite.sweep.spec.data import split_for_sweep
from ibpbench.suite.sweep.spec.experiment import Experiment
from ibpbench.suite.sweep.spec.run_spec import RunSpec
from ibpbench.suite.sweep.worker.job import Job
from ibpbench.suite.sweep.worker.scoring import Scoring

FOLDER = "tuning"  # for the trials, inside the sweep's own

# Runs that agree on these are trials of one method. All their other settings are tuned.
_METHOD = ("objective", "eps", *SHAPE_OF_SET, "method", *declared(Architecture))


def trials_of(
    launch: Launch, experiment: Experiment, workers: int | None, scheduler: str | None
) -> Launch:
    """The runs of `launch` for the first seed of each setting, on the validation split of `tune`.

    The caller closes the executor.
    """
    data = split_for_sweep(launch.data.train, None, experiment.option("tune"), asked_by="tune")
    bound = experiment.option("tune_bound")
    timeout = experiment.option("timeout") if bound == "complete" else None  # no other needs one
    scoring = Scoring.asked((), attack=False, bound=bound, timeout=timeout)
    first: dict[str, RunSpec] = {}
    for job in launch.jobs:
        first.setdefault(_setting(job.spec), job.spec)
    jobs = [
        Job(key, spec, scoring, checkpoint_seconds=experiment.option("checkpoint_seconds"))
        for key, spec in keyed(experiment, list(first.values()), data).items()
    ]
    folder = RunFolder(launch.folder.path / FOLDER)
    return Launch(jobs, data, folder, executor_for(data, workers, scheduler))


def tune_and_run(
    launch: Launch, experiment: Experiment, workers: int | None, scheduler: str | None
) -> Outcome:
    """Run the sweep. With the option `tune`, run its trials first, and then only their winners.

    A trial that diverged has lost. One that failed might have won, so then nothing is chosen, and
    the outcome is that of the failed trials.
    """
    if not experiment.option("tune"):
        return run_sweep(*launch)
    trials = trials_of(launch, experiment, workers, scheduler)
    with closing(trials.executor):
        outcome = run_sweep(*trials)
    records = outcome.records.items()
    if failed := {k: r for k, r in records if k in outcome.troubled and r.status != "diverged"}:
        warnings.warn(
            f"{len(failed)} of {len(records)} trials failed, so no setting is chosen: repeat the "
            "sweep once the cause is mended, or leave those settings out",
            stacklevel=3,
        )
        return Outcome(failed, set(failed))
    chosen = _winners(trials.jobs, outcome, experiment.option("tune_bound"))
    return run_sweep(*launch._replace(jobs=[j for j in launch.jobs if _setting(j.spec) in chosen]))


def _winners(jobs: Sequence[Job], outcome: Outcome, bound: str) -> set[str]:
    """The setting of each method with the least certified error. The clean error breaks ties."""
    from ibpbench.suite.reports.query.groups import differing, flattened, group_runs, split_by
    from ibpbench.suite.reports.query.settings import phrase
    from ibpbench.suite.reports.tables.tuning import best

    groups = flattened(group_runs(outcome.records.values()))
    winners = best(groups, _METHOD, [f"validation.{bound}", "validation.clean"])
    apart = [name for name in differing(winners, ["objective"]) if name in _METHOD]
    for rivals, winner in zip(split_by(groups, _METHOD), winners, strict=True):
        if chosen := winner.settings["chosen"]:
            method = str(winner.settings["objective"]), phrase(winner.settings, apart)
            say(f"Best of {len(rivals)} trials for {', '.join(filter(None, method))}: {chosen}")
    keys = {run.key for winner in winners for run in winner.timed}
    return {_setting(job.spec) for job in jobs if job.key in keys}


def _setting(spec: RunSpec) -> str:
    """A key that is equal for runs that differ only in their seed and their data."""
    return repr((replace(spec, revisions=()).settings() | {"seed": None}, spec.device))
