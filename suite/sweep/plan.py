"""Planning a sweep: its data, a job for each run, and the work that each job has left."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ibpbench.datasets.dataset import Dataset
from ibpbench.datasets.load import load_splits
from ibpbench.datasets.options import OPTION_CHECKS
from ibpbench.errors import InputError
from ibpbench.suite.executor.interface import Executor
from ibpbench.suite.runs.encoding import DamagedError
from ibpbench.suite.runs.folder import RunFolder
from ibpbench.suite.runs.record import RunRecord
from ibpbench.suite.sweep.data import SweepData, split_for_sweep
from ibpbench.suite.sweep.experiment import Experiment
from ibpbench.suite.sweep.job import Job
from ibpbench.suite.sweep.preflight import settle_devices
from ibpbench.suite.sweep.scoring import Scoring
from ibpbench.suite.sweep.settings import RIGOROUS_BOUNDS
from ibpbench.suite.sweep.spec import RunSpec


def load_data(experiment: Experiment) -> SweepData:
    """The splits that `experiment` names."""
    options = experiment.options
    chosen = {name: options[name] for name in OPTION_CHECKS if name in options}
    source, validation = options.get("data", "mnist-2v5"), options.get("validation", 0)
    if options.get("tune") and validation:
        raise InputError(
            "tune holds out its own validation examples: give --tune 0, or no validation"
        )
    if isinstance(source, Dataset) and chosen:
        raise InputError(
            f"{min(chosen)} is for loading data, and a Dataset is loaded: leave it out"
        )
    splits = (source, None) if isinstance(source, Dataset) else load_splits(source, **chosen)
    return split_for_sweep(*splits, validation).with_sample(options.get("sample", 0))


def plan_jobs(
    experiment: Experiment, specs: list[RunSpec], data: SweepData, executor: Executor
) -> list[Job]:
    """One job for each distinct run among `specs`."""
    if any(spec.device == "auto" for spec in specs):
        specs = executor.ask(settle_devices, specs)
    options = experiment.options
    own_radii = tuple(sorted({spec.recipe.eps for spec in specs} - {0}))
    bound = options.get("bound", "ibp")
    # A timeout may be meant only for the trials of `tune`.
    is_for_trials = bound not in RIGOROUS_BOUNDS and options.get("tune_bound") == "complete"
    scoring = Scoring.asked(
        options.get("eval_eps", own_radii),
        attack=options.get("attack", False),
        bound=bound,
        timeout=None if is_for_trials else options.get("timeout"),
    )
    saving = {n: options[n] for n in ("keep_weights", "checkpoint_seconds") if n in options}
    by_key = {spec.key(data.summary.digest): spec for spec in specs}
    return [Job(key, spec, scoring, **saving) for key, spec in by_key.items()]


class Standing(NamedTuple):
    """The `task` that a run still needs, and its saved `record` if it has finished training."""

    task: Literal["train", "score", "nothing"]
    record: RunRecord | None = None


@dataclass(frozen=True)
class Survey:
    """Finds each job's standing in a folder, read-only. `on_damage` gets each damaged file."""

    folder: RunFolder
    data: SweepData
    on_damage: Callable[[DamagedError], None] = lambda _: None

    def standing(self, job: Job) -> Standing:
        """What `job` still needs. A finished run whose weights are gone cannot be scored again."""
        record, files = None, self.folder.weights(job.key)
        try:
            record = self.folder.record(job.key)
            if record is None or record.status == "failed":
                return Standing("train")
            if record.key != job.key:  # a file copied or renamed by hand
                other, record = record.key, None
                raise DamagedError(f"{self.folder.result(job.key)} is damaged (it holds {other})")
            if not files.final.exists():
                return Standing("nothing", record)
            files.read_final()
        except DamagedError as error:
            self.on_damage(error)
            return Standing("train", record)
        return Standing("nothing" if job.scoring.is_met_by(record, self.data) else "score", record)
