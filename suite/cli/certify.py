"""`ibpbench certify`: a verdict for each example of a data set, or the answer to a property."""

import argparse
import json
import sys
from pathlib import Path

from ibpbench.errors import InputError
from ibpbench.suite.certification import report
from ibpbench.suite.certification.pgd import Effort
from ibpbench.suite.certification.properties import PROPERTY_EFFORT, check_property, is_about_order
from ibpbench.suite.certification.verdicts import certify_at
from ibpbench.suite.cli.backend_options import backend_from_options
from ibpbench.suite.cli.example_options import (
    EXAMPLE_FLAGS,
    add_model_and_example_options,
    effort_from_options,
    problem_from_options,
)
from ibpbench.suite.cli.messages import plain_warnings, refuse_flags
from ibpbench.suite.formats.logits import Logits
from ibpbench.suite.formats.models import load_model, read_model
from ibpbench.suite.formats.vnnlib import read_property
from ibpbench.suite.reports.table import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags."""
    add = parser.add_argument
    add_model_and_example_options(parser)
    add("--property", type=Path, metavar="FILE", help="answer this .vnnlib property instead")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="save each example's verdicts and radius, the counterexamples and the plot here",
    )
    add("--format", choices=(*FORMATS, "json"), help="(default: table)")


def run(args: argparse.Namespace) -> int:
    """Print the verdicts. The status is 0 whatever they are."""
    if args.property is not None:
        refuse_flags(args, (*EXAMPLE_FLAGS, "out", "format"), "does not go with --property")
        _answer_property(args)
    elif args.eps is None:
        raise InputError("say what to certify: --eps E with --data, or --property FILE.vnnlib")
    else:
        _certify_examples(args)
    return 0


def _certify_examples(args: argparse.Namespace) -> None:
    effort = effort_from_options(args, Effort())
    with plain_warnings("certify", UserWarning):
        net = load_model(args.model)
    problem, data, title = problem_from_options(args, net)
    if args.out is not None:
        args.out.mkdir(parents=True, exist_ok=True)  # a bad path should fail before the work
    results = list(certify_at(problem, args.eps, effort, progress=True))
    if args.format == "json":
        print(json.dumps(report.as_json(results, effort, title)))
    else:
        print(report.verdict_table(results, effort, title).render(args.format or "table"))
    if args.out is None:
        message = "--out DIR saves each example's verdict and radius, counterexamples and a plot."
    else:
        report.write_examples(results, data, args.out / "examples.csv")
        report.write_counterexamples(results, data, args.out / "counterexamples.npz")
        figure = report.draw_accuracy(results, effort, title, args.out)
        message = f"Wrote {figure}, with its PDF, examples.csv and counterexamples.npz beside it."
    print(message, file=sys.stderr)


def _answer_property(args: argparse.Namespace) -> None:
    effort = effort_from_options(args, PROPERTY_EFFORT)
    with plain_warnings("certify", UserWarning):
        net, spec = read_model(args.model), read_property(args.property)
    answer = check_property(net, spec, backend_from_options(args), effort)
    print(answer)
    if isinstance(net, Logits) and is_about_order(spec):
        note = f"The final {net.squashing} keeps the outputs' order: the margin is of the logits."
        print(note, file=sys.stderr)
    print(f"IBP margin, less its rounding error: {answer.margin!r}", file=sys.stderr)
