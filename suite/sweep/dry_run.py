"""What a sweep would do: its runs, with estimates of their time and memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from tabulate import tabulate

from ibpbench.backends.memory import format_bytes
from ibpbench.errors import InputError
from ibpbench.suite.executor.worker import Worker
from ibpbench.suite.sweep.data import SweepData
from ibpbench.suite.sweep.job import Job
from ibpbench.suite.sweep.plan import Survey
from ibpbench.suite.sweep.preflight import footprint
from ibpbench.suite.sweep.spec import RunSpec
from ibpbench.suite.training.loop import RunInProgress
from ibpbench.suite.training.recipe import Recipe, training_radius
from ibpbench.text import plain

_ALWAYS_SHOWN = "backend", "width", "objective", "eps", "seed"
# The most examples and two-layer neurons in a sample: enough to keep each kind of device busy.
_SAMPLE = {"cpu": (1024, 4096), "cuda": (16_384, 131_072)}


@dataclass
class Stopwatch:
    """Estimates the time of runs, by timing a short sample of each kind once and scaling it up."""

    worker: Worker[SweepData]
    _samples: dict[RunSpec, tuple[float, float]] = field(default_factory=dict)

    def seconds(self, job: Job) -> float | None:
        """The time to train and score `job`. None for a flow, whose number of steps is unknown."""
        spec, recipe, data = job.spec, job.spec.recipe, self.worker.data
        if not isinstance(recipe, Recipe):
            return None
        try:
            phases = [(n, *self._epoch_and_evaluation(spec, brief)) for n, brief in _phases(recipe)]
        except InputError:  # it cannot run here, which the sweep's own checks go on to say
            return None
        scorings = sum(map(len, data.splits.values())) / len(data.train)
        each = scorings if spec.follow_held_out else 1
        evaluations = each * (1 + recipe.epochs / recipe.eval_every) + scorings
        return sum(count * epoch for count, epoch, _ in phases) + evaluations * phases[-1][2]

    def _epoch_and_evaluation(self, spec: RunSpec, brief: Recipe) -> tuple[float, float]:
        data = self.worker.data.train
        examples, widest = _SAMPLE[spec.device.partition(":")[0]]
        architecture = spec.architecture
        if architecture.is_two_layer:
            architecture = architecture.no_wider_than(widest)
        sample = RunSpec(spec.backend, spec.device, spec.dtype, architecture, brief, 0, None)
        if sample not in self._samples:
            self._samples[sample] = self._measure(sample, brief, examples)
        scale = spec.parameter_count(data) / sample.parameter_count(data)
        epoch, evaluation = self._samples[sample]
        return scale * epoch, scale * evaluation

    def _measure(self, spec: RunSpec, recipe: Recipe, examples: int) -> tuple[float, float]:
        whole, backend = self.worker.data.train, self.worker.backend(spec)
        data = whole.take(slice(examples))
        training = RunInProgress(spec.initial_network(data), data, recipe, backend=backend)
        for _ in training.epochs():
            pass
        *_, before, after = training.history.rows  # the first epoch warms up
        scale = len(whole) / len(data)
        epoch, evaluation = (scale * (after[c] - before[c]) for c in ("seconds", "eval_seconds"))
        return epoch, evaluation


def _phases(recipe: Recipe) -> list[tuple[float, Recipe]]:
    """For the warm-up, the ramp and the rest: its epochs, and a short recipe with such steps.

    That recipe keeps only the settings that affect the cost of a step, so that runs can share it.
    """
    kept = "objective", "batch_size", "clip", "optimizer", "momentum", "grad_clip", "tf32", "plain"
    settings = {name: getattr(recipe, name) for name in (*kept, "crop", "flip")}
    for weight in "l1", "weight_decay", "shi", "kappa", "kappa_end":
        settings[weight] = 1e-3 if getattr(recipe, weight) else 0
    brief = Recipe(eps=1e-3 if training_radius(recipe) else 0, epochs=2, lr=1e-9, **settings)
    warmup = min(recipe.warmup, recipe.epochs)
    ramp = min(recipe.ramp, recipe.epochs - warmup)
    phases = [
        (warmup, replace(brief, warmup=brief.epochs)),
        (ramp, replace(brief, ramp=brief.epochs)),
        (recipe.epochs - warmup - ramp, brief),
    ]
    return [(epochs, sample) for epochs, sample in phases if epochs > 0]


def describe(jobs: Sequence[Job], survey: Survey) -> str:
    """The text of a dry run: a table of the runs, and their total time."""
    stopwatch, settings = Stopwatch(Worker(survey.data)), [job.spec.settings() for job in jobs]
    rows, times = [], []
    for job, shown in zip(jobs, _distinguishing(jobs, settings), strict=True):
        task, checkpoint = survey.standing(job).task, survey.folder.weights(job.key).checkpoint
        row = {**shown, "to do": "resume" if task == "train" and checkpoint.exists() else task}
        if task == "train":
            times.append(stopwatch.seconds(job))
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
        "Times are estimates, scaled up from a brief measurement on this machine. They leave out\n"
        "compilation, saving, diagnostics, the attack and --bound, and count a resumed run in full."
    )
