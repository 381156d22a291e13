"""`ibpbench sweep`: train a grid of networks, save each run and print the convergence table."""

import argparse
from contextlib import closing
from pathlib import Path
from typing import Any

from ibpbench.errors import InputError
from ibpbench.suite.certification.search_limits import DEFAULT_TIMEOUT
from ibpbench.suite.cli.data_options import add_data_options
from ibpbench.suite.cli.messages import plain_warnings
from ibpbench.suite.cli.objective_flag import number, objective_tables
from ibpbench.suite.progress import say
from ibpbench.suite.reports.settings import shown
from ibpbench.suite.runs.folder import RunFolder
from ibpbench.suite.sweep.driver import Outcome
from ibpbench.suite.sweep.dry_run import describe
from ibpbench.suite.sweep.experiment import OWN_GRID, chosen_experiment, shipped_names
from ibpbench.suite.sweep.job import Job
from ibpbench.suite.sweep.launch import Launch, prepare
from ibpbench.suite.sweep.plan import Survey
from ibpbench.suite.sweep.preflight import require_feasible
from ibpbench.suite.sweep.settings import AXES, OPTIONS, RIGOROUS_BOUNDS, Axis
from ibpbench.suite.sweep.tuning import trials_of, tune_and_run

# What a flag's value is called in --help, where that is not the setting's own name.
_METAVARS: dict[str, str] = {
    **dict.fromkeys(["width", "depth", "epochs", "batch_size", "seeds"], "N"),
    **dict.fromkeys(["evaluations", "max_halvings", "diagnostic_examples"], "N"),
    **dict.fromkeys(["ramp", "warmup", "eval_every", "milestones"], "EPOCHS"),
    **dict.fromkeys(["kappa", "kappa_end", "l1", "weight_decay", "shi"], "WEIGHT"),
    "milestone_factor": "FACTOR",
    "crop": "PIXELS",
    "lr": "RATE",
    "train_eps": "EPS",
    "grad_clip": "NORM",
    "clip": "LOW HIGH",
    "normalize": "MEAN... STD",
}
_AXES_NOTE = (
    "Several values after a flag make an axis of the grid. A flag overrides the experiment, and "
    "the defaults apply where neither gives a value."
)


class _BriefHelp(argparse.HelpFormatter):
    """Writes "--lr RATE..." for "--lr RATE [RATE ...]", so that most flags take one line."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=26)

    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        if action.nargs != "+":
            return super()._format_args(action, default_metavar)
        return f"{action.metavar}{'...' * (action.dest != 'clip')}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags. A setting that is not given is None, and leaves the file's."""
    parser.usage = "%(prog)s [EXPERIMENT] [options]"
    parser.formatter_class = _BriefHelp
    parser.add_argument(
        "experiment",
        nargs="?",
        metavar="EXPERIMENT",
        help=f"a TOML file, or one of: {', '.join(shipped_names())}. Without one, any of "
        f"--{', --'.join(OWN_GRID)} makes a grid of your own; otherwise it is 'default'",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/EXPERIMENT")
    parser.add_argument(
        "--dry-run", action="store_true", help="list the runs, and estimate time and memory"
    )
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--workers", type=int, metavar="N", help="use up to N local processes")
    place.add_argument("--scheduler", metavar="ADDRESS", help="use this Dask cluster")
    add_data_options(parser)
    _add_options(parser.add_argument_group("scoring and saving"))
    groups: dict[str, Any] = {}
    for name, axis in AXES.items():
        if axis.scope not in groups:
            note = None if groups else _AXES_NOTE
            groups[axis.scope] = parser.add_argument_group(f"settings of {axis.scope}", note)
        groups[axis.scope].add_argument(f"--{name.replace('_', '-')}", **_flag(name, axis))


def run(args: argparse.Namespace) -> int:
    """Run the sweep. The exit status is 1 if a run failed or diverged."""
    experiment = chosen_experiment(args.experiment, _settings(args))
    scheduler = None if args.dry_run else args.scheduler
    with plain_warnings("sweep", UserWarning):  # those of a saved model's file
        launch = prepare(experiment, args.out, args.workers, scheduler)
    with closing(launch.executor):
        if args.dry_run and experiment.options.get("tune"):
            say("These are the trials. Each method's best then runs on every seed.")
            return _dry_run(trials_of(launch, experiment.options, args.workers, None))
        if args.dry_run:
            return _dry_run(launch)
        outcome = tune_and_run(launch, experiment.options, args.workers, scheduler)
    return _report(outcome, launch.folder)


def _add_options(group: argparse._ArgumentGroup) -> None:
    add, switch = group.add_argument, argparse.BooleanOptionalAction
    add(
        "--eval-eps",
        nargs="+",
        type=number,
        metavar="EPS",
        help="score every run at these radii too (default: all the sweep's own)",
    )
    add("--attack", action=switch, help="add PGD's error on the held-out examples")
    add(
        "--bound",
        metavar="NAME",
        help="what certifies the held-out examples, beside IBP: crown-ibp, or rigorously "
        f"{', '.join(RIGOROUS_BOUNDS)}",
    )
    add(
        "--timeout",
        type=float,
        metavar="S",
        help=f"for each example, with such a bound (default: {DEFAULT_TIMEOUT:g} for complete)",
    )
    add(
        "--validation",
        type=int,
        metavar="N",
        help="hold out the last N training examples, and score them in place of the test set",
    )
    add(
        "--sample",
        type=int,
        metavar="N",
        help="give --bound only the first N held-out examples, and score those by IBP and PGD too",
    )
    add(
        "--tune",
        type=int,
        metavar="N",
        help="first try each method's settings on the last N training examples, then run its best",
    )
    add("--tune-bound", metavar="NAME", help="the bound whose error --tune lowers (default: ibp)")
    add("--keep-weights", action=switch, help="save the trained networks (default: yes)")
    add(
        "--checkpoint-seconds",
        type=float,
        metavar="S",
        help=f"time between checkpoints; 0 for every epoch (default: {Job.checkpoint_seconds:g})",
    )


def _flag(name: str, axis: Axis) -> dict[str, Any]:
    if axis.kind == "switch":
        return {"action": argparse.BooleanOptionalAction, "help": axis.help}
    if axis.kind == "set":
        return {"nargs": "*", "metavar": "NAME", "help": axis.help}
    default = "" if axis.default is None else f" (default: {shown(name, axis.default)})"
    if name == "objective":
        own = ", or FILE.py:NAME for your own; each may be followed by words such as shrink=0.4,0.6"
        return {"nargs": "+", "metavar": "NAME", "help": axis.help + own + default}
    if axis.kind == "word":
        return {"nargs": "+", "metavar": "NAME", "help": axis.help + default}
    metavar = _METAVARS.get(name, name.upper())
    return {"nargs": "+", "type": number, "metavar": metavar, "help": axis.help + default}


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    flags = {name: v for name in (*OPTIONS, *AXES) if (v := getattr(args, name)) is not None}
    if flags.get("diagnostics") == []:
        flags["diagnostics"] = True
    if "objective" in flags:
        flags["objective"] = objective_tables(flags["objective"])
    if len(numbers := flags.get("normalize", [])) % 2 and numbers != ["none"]:
        raise InputError("--normalize takes each channel's mean, and then each one's deviation")
    if half := len(numbers) // 2:
        flags["normalize"] = {"mean": numbers[:half], "std": numbers[half:]}
    return flags


def _dry_run(launch: Launch) -> int:
    jobs, survey = launch.jobs, Survey(launch.folder, launch.data)
    print(describe(jobs, survey), flush=True)
    pending = [job.spec for job in jobs if survey.standing(job).task != "nothing"]
    with closing(launch.executor):
        launch.executor.ask(require_feasible, pending)
    return 0


def _report(outcome: Outcome, folder: RunFolder) -> int:
    from ibpbench.suite.reports.figures import write_overview
    from ibpbench.suite.reports.summary import convergence_text

    records = list(outcome.records.values())
    print(convergence_text(records), flush=True)
    try:
        say(f"Figure: {write_overview(records, folder.path)}")
    except OSError as error:
        say(f"warning: cannot write the figure: {error}")
    if outcome.troubled:
        say(f"{len(outcome.troubled)} of {len(records)} runs failed or diverged.")
    return 1 if outcome.troubled else 0
