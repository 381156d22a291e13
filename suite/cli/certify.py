"""`ibpbench certify`: a verdict for each example of a data set, or the answers to properties."""

import argparse
import json
import math
from pathlib import Path

from ibpbench.backends.backend import REFERENCE
from ibpbench.errors import InputError
from ibpbench.suite.certification.output import competition as competition_report
from ibpbench.suite.certification.output import examples as report
from ibpbench.suite.certification.problems.archive import FILES, PROOFS_FILE
from ibpbench.suite.certification.problems.boxes import is_about_order
from ibpbench.suite.certification.problems.competition import ListRun, Solver, journal_of_list
from ibpbench.suite.certification.problems.journal import require_journal
from ibpbench.suite.certification.problems.properties import PROPERTY_EFFORT
from ibpbench.suite.certification.problems.saved_answers import (
    SavedAnswer,
    packed_evidence,
    write_answers,
)
from ibpbench.suite.certification.problems.saved_claims import ExamplesClaim
from ibpbench.suite.certification.problems.verdicts import (
    ARITHMETICS,
    certify_at,
    journal_of,
    limits_for_examples,
    write_proofs,
)
from ibpbench.suite.certification.search.limits import DEFAULT_TIMEOUT
from ibpbench.suite.certification.search.pgd import Effort
from ibpbench.suite.certification.search.verifier import VERIFIER_BOUNDS, VerifierBound
from ibpbench.suite.cli.backend_options import add_place_options, backend_from_options
from ibpbench.suite.cli.data_options import load_from_options
from ibpbench.suite.cli.example_options import (
    EXAMPLE_FLAGS,
    add_model_and_example_options,
    effort_from_options,
    specification_from_options,
)
from ibpbench.suite.cli.flags import refuse_flags
from ibpbench.suite.executor.pool import Place
from ibpbench.suite.files import OutputFolder
from ibpbench.suite.formats.instance_list import read_instances
from ibpbench.suite.formats.logits import Logits
from ibpbench.suite.formats.models import load_model, read_model
from ibpbench.suite.formats.native import network_digest
from ibpbench.suite.progress import say
from ibpbench.suite.render.table import FORMATS

_DATA_FLAGS = *EXAMPLE_FLAGS, "radii"
_MANY_FLAGS = "format", "workers", "scheduler"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags."""
    add = parser.add_argument
    add_model_and_example_options(parser, ", or an instances.csv that lists models and properties")
    add("--property", type=Path, metavar="FILE", help="answer this .vnnlib property instead")
    add(
        "--bound",
        choices=VERIFIER_BOUNDS,
        help="how far to go with what IBP and the attack leave (default: ibp for data, and "
        "complete for properties)",
    )
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"for each example or property, or inf (default: an instance's own, or else "
        f"{DEFAULT_TIMEOUT:g} for the complete search)",
    )
    add(
        "--radii",
        action="store_true",
        default=None,
        help="find each example's largest radius by the --bound, as far as alpha-crown, in about "
        "eight proofs (default: by IBP)",
    )
    add(
        "--arithmetic",
        choices=ARITHMETICS,
        help="certify the model as its stored precision runs it too, or only over the reals "
        "(default: stored; a property is always real)",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="save the results here, with the proofs that `ibpbench replay` checks (default for "
        "NAME.csv: NAME-results, beside it)",
    )
    add("--format", choices=(*FORMATS, "json"), help="(default: table)")
    add_place_options(parser)


def run(args: argparse.Namespace) -> int:
    """Print the verdicts. The status is 0 whatever they are, and 1 if a listed instance failed."""
    if args.backend == REFERENCE and args.bound not in (None, "ibp"):
        raise InputError(f"--bound {args.bound} needs --backend torch or jax")
    is_list = args.model.suffix.lower() == ".csv"
    if args.arithmetic == "stored" and (is_list or args.property is not None):
        raise InputError("a VNN-LIB property is about the reals: leave out --arithmetic stored")
    if is_list:
        refuse_flags(args, (*_DATA_FLAGS, "property"), "does not go with a list of instances")
        return _run_instances(args)
    if args.property is not None:
        refuse_flags(args, (*_DATA_FLAGS, *_MANY_FLAGS), "does not go with --property")
        _answer_property(args)
    elif args.eps is None:
        raise InputError("say what to certify: --eps E with --data, or --property FILE.vnnlib")
    else:
        _certify_examples(args)
    return 0


def _certify_examples(args: argparse.Namespace) -> None:
    effort, place = effort_from_options(args, Effort()), _place(args)
    limits = limits_for_examples(args.bound or "ibp", args.timeout)
    folder = None if args.out is None else OutputFolder(args.out, "certify")
    if folder is not None:
        folder.require_replaceable(PROOFS_FILE, *report.FILES)
    net = load_model(args.model)
    specification = specification_from_options(args, as_run=args.arithmetic != "real")
    data = load_from_options(args, args.split)
    problem = specification.problem(net, data, backend_from_options(args))
    title = f"{args.model.name} on {specification.description(net, data)}"
    if folder is not None:
        folder.path.mkdir(parents=True, exist_ok=True)  # a bad path should fail before the work
    # The report searches for each example's radius, so the journal is kept until it is printed.
    with journal_of(problem, effort, limits, args.out) as journal:
        results = list(
            certify_at(problem, effort, limits, journal, place=place, progress=True, warn=True)
        )
        if not args.radii:
            results = [result.with_ibp_radii() for result in results]
        if args.format == "json":
            print(json.dumps(report.as_json(results, effort, title)))
        else:
            print(report.verdict_text(results, effort, title, args.format or "table"))
    if step := report.next_step(results):
        say(step)
    if folder is None:
        say(
            "--out DIR saves each example's verdict and radius, counterexamples, proofs and a plot."
        )
        return
    with folder.replacing() as staged:
        report.write_files(results, problem.data, effort, title, staged)
        write_proofs(staged, ExamplesClaim.of(specification, net, data, results), results, journal)
    say(f"Wrote {', '.join(report.FILES)} and {PROOFS_FILE} in {folder.path}.")


def _answer_property(args: argparse.Namespace) -> None:
    net, solver = read_model(args.model), _solver(args)
    folder = None if args.out is None else OutputFolder(args.out, "certify --property")
    if folder is not None:
        folder.require_replaceable(FILES["property"])
    spec, answer = solver.answer(net, args.property)
    print(answer)
    if folder is not None:
        saved = SavedAnswer(
            1, args.model.name, args.property.name, network_digest(net), answer.result
        )
        with folder.replacing() as staged:
            write_answers(
                staged, "property", [saved], [packed_evidence(answer.inputs, answer.proofs)]
            )
    if spec is not None and isinstance(net, Logits) and is_about_order(spec):
        say(f"The final {net.squashing} keeps the outputs' order: the margin is of the logits.")
    if not math.isnan(answer.margin):
        say(f"IBP margin, less its rounding error: {answer.margin!r}")
    stage = report.STAGE_TITLES[answer.stage]
    if answer.result in ("unsat", "sat"):
        say(f"Decided by {stage}.")
    else:
        say(f"Not decided, as far as {stage}. {_further(solver)}".strip())


def _further(solver: Solver) -> str:
    """A sentence that names the flags that might decide an undecided property, if any."""
    if solver.backend.name == REFERENCE:
        return "To go further, give --backend torch or jax."
    steps = ["--bound complete"] * (solver.bound != "complete")
    if timeout := solver.limits().timeout:
        steps.append(f"a --timeout above the limit of {timeout:g} s")
    return f"To go further, give {', or '.join(steps)}." if steps else ""


def _run_instances(args: argparse.Namespace) -> int:
    instances, solver, place = read_instances(args.model), _solver(args), _place(args)
    out = args.out or args.model.with_name(f"{args.model.stem}-results")
    folder = OutputFolder(out, "certify LIST")
    competition_report.require_room(instances, folder)
    require_journal(out)
    out.mkdir(parents=True, exist_ok=True)
    with journal_of_list(solver, out) as journal:
        listed = ListRun(instances, args.model.parent, solver, journal)
        try:
            listed.run(place)
        finally:  # after Ctrl-C, the table has the instances that ended
            if (results := listed.results) or not instances:
                competition_report.write_results(listed, solver, folder)
    title = f"{args.model.name}, with {solver.backend.name} as far as the bound {solver.bound!r}."
    if args.format == "json":
        print(json.dumps(competition_report.results_json(results, solver, title)))
    elif args.format == "csv":
        print(competition_report.result_table(results, solver).render("csv"))
    else:
        print(
            competition_report.summary_table(results, solver, title).render(args.format or "table")
        )
    say(f"Wrote {out / competition_report.RESULTS_FILE}, which names the file of each witness.")
    return int(any(result.result == "error" for result in results))


def _place(args: argparse.Namespace) -> Place:
    return Place(args.workers, args.scheduler, any_gpu=args.device in ("cuda", "auto"))


def _solver(args: argparse.Namespace) -> Solver:
    """The solver that the flags ask for. The NumPy backend has no bound past IBP."""
    bound: VerifierBound = args.bound or ("ibp" if args.backend == REFERENCE else "complete")
    effort = effort_from_options(args, PROPERTY_EFFORT)
    return Solver(backend_from_options(args), effort, bound, args.timeout)
