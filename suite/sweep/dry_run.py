"""What a sweep would do: its runs, with estimates of their time and memory."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from tabulate import tabulate

from ibpbench.backends.machine.memory import format_bytes
from ibpbench.suite.executor.worker import Worker
from ibpbench.suite.sweep.plan import Survey
from ibpbench.suite.sweep.spec.run_spec import RunSpec
from ibpbench.suite.sweep.worker.job import Job
from ibpbench.suite.sweep.worker.preflight import footprint
from ibpbench.suite.sweep.worker.stopwatch import Stopwatch
from ibpbench.text import plain

_ALWAYS_SHOWN = "backend", "width", "objective", "eps", "seed"


def describe(jobs: Sequence[Job], survey: Survey) -> str:
    """The text of a dry run: a table of the runs, and their total time."""
    stopwatch, settings = Stopwatch(Worker(survey.data)), [job.spec.settings() for job in jobs]
    rows, times = [], []
    for job, shown in zip(jobs, _distinguishing(jobs, settings), strict=True):
        task, checkpoint = survey.standing(job).task, survey.folder.weights(job.key).checkpoint
        row = {**shown, "to do": "resume" if task == "train" and checkpoint.exists() else task}
        if task == "train":
            times.append(stopwatch.seconds(job.spec))
            row |= {"time": _duration(times[-1]), "memory": _memory(job.spec, survey)}
        rows.append(row)
    table = tabulate(rows, headers="keys", disable_numparse=True, stralign="right")
    return f"{table}\n\n{_total(len(jobs), times)}"


def _distinguishing(
    jobs: Sequence[Job], settings: Sequence[Mapping[str, Any]]
) -> list[dict[str, str]]:
    """For each run, the settings that tell it from the others."""
    texts = [
        {plain(name): _text(value) for name, value in {**values, "device": job.spec.device}.items()}
        for job, values in zip(jobs, settings, strict=True)
    ]
    by_objective: dict[str | None, list[dict[str, str]]] = {}
    for run in texts:
        by_objective.setdefault(run.get("objective"), []).append(run)
    # An objective's own settings share its cell, since other objectives would leave theirs empty.
    for runs in by_objective.values():
        own = [name for name in _shown(runs) if name.startswith("objective.")]
        for run, name in product(runs, own):
            run["objective"] += f" {name.removeprefix('objective.')}={run.get(name, 'none')}"
    names = [name for name in _shown(texts) if not name.startswith("objective.")]
    return [{name: run.get(name, "") for name in names} for run in texts]


def _shown(runs: Sequence[Mapping[str, str]]) -> list[str]:
    """The settings that vary among `runs`, and those that are always shown."""
    return [
        name
        for name in dict.fromkeys(name for run in runs for name in run)
        if name in _ALWAYS_SHOWN or len({run[name] for run in runs if name in run}) > 1
    ]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    if isinstance(value, dict):  # a layer, or what `normalize` holds
        parts = ((_text(part), isinstance(part, list)) for part in value.values())
        return ":".join(f"({text})" if several else text for text, several in parts)
    if isinstance(value, str):
        return plain(value)
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _memory(spec: RunSpec, survey: Survey) -> str:
    host, device = footprint(spec, survey.data.train)
    if spec.device == "cpu":
        return format_bytes(host + device)
    return f"{format_bytes(host)} + {format_bytes(device)} GPU"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def _total(count: int, times: list[float | None]) -> str:
    if not times:
        return f"Runs: {count}, none of them to train."
    known = [seconds for seconds in times if seconds is not None]
    total = f"about {_duration(sum(known))}" if known else "unknown"
    if 0 < len(known) < len(times):
        total += f", and {len(times) - len(known)} unknown"
    return (
        f"Runs: {count}, of which {len(times)} to train. Time, one run after another: {total}.\n"
        "Times are rough estimates, scaled up from a few steps on this machine. They leave out\n"
        "compilation, saving, diagnostics and the final scores, and count a resumed run in full."
    )
