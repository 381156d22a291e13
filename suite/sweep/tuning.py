"""Tuning each method on validation, so that only its best settings ever meet the test set."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from typing import Any

from ibpbench.suite.architectures import Architecture
from ibpbench.suite.executor.choice import executor_for
from ibpbench.suite.progress import say
from ibpbench.suite.runs.folder import RunFolder
from ibpbench.suite.sweep.data import split_for_sweep
from ibpbench.suite.sweep.driver import Outcome, run_sweep
from ibpbench.suite.sweep.job import Job
from ibpbench.suite.sweep.launch import Launch
from ibpbench.suite.sweep.scoring import Scoring
from ibpbench.suite.sweep.spec import RunSpec

FOLDER = "tuning"  # for the trials, inside the sweep's own

# Runs that agree on these are trials of one method. All their other settings are tuned.
_METHOD = ("objective", "eps", "method", *(field.name for field in fields(Architecture)))


def trials_of(
    launch: Launch, options: Mapping[str, Any], workers: int | None, scheduler: str | None
) -> Launch:
    """The runs of `launch` for the first seed of each setting, on a validation split.

    That split is the last `options["tune"]` training examples. The caller closes the executor.
    """
    data = split_for_sweep(launch.data.train, None, options["tune"], asked_by="tune")
    for warning in data.lopsided():
        say(f"warning: in the trials, {warning}")
    # Only the complete search needs a time limit.
    timeout = options.get("timeout") if _bound(options) == "complete" else None
    scoring = Scoring.asked((), attack=False, bound=_bound(options), timeout=timeout)
    first: dict[str, Job] = {}
    for job in launch.jobs:
        first.setdefault(_setting(job.spec), job)
    jobs = [
        replace(job, key=job.spec.key(data.summary.digest), scoring=scoring, keep_weights=True)
        for job in first.values()
    ]
    folder = RunFolder(launch.folder.path / FOLDER)
    return Launch(jobs, data, folder, executor_for(data, workers, scheduler))


def tune_and_run(
    launch: Launch, options: Mapping[str, Any], workers: int | None, scheduler: str | None
) -> Outcome:
    """Run the sweep. With the option `tune`, run its trials first, and then only their winners."""
    if options.get("tune"):
        trials = trials_of(launch, options, workers, scheduler)
        with closing(trials.executor):
            chosen = _winners(trials.jobs, run_sweep(*trials), _bound(options))
        launch = launch._replace(jobs=[job for job in launch.jobs if _setting(job.spec) in chosen])
    return run_sweep(*launch)


def _winners(jobs: Sequence[Job], outcome: Outcome, bound: str) -> set[str]:
    """The setting of each method with the least certified error. The clean error breaks ties."""
    from ibpbench.suite.reports.groups import differing, flattened, group_runs, split_by
    from ibpbench.suite.reports.settings import phrase
    from ibpbench.suite.reports.tuning import best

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
    """A key that is equal for runs that differ only in their seed."""
    return repr((spec.settings() | {"seed": None}, spec.device))


def _bound(options: Mapping[str, Any]) -> str:
    return options.get("tune_bound", "ibp")
