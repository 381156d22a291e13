"""`ibpbench certify`: a verdict for each example of a data set, or the answer to a property."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ibpbench.backends.networks import Net
from ibpbench.checks import non_negative
from ibpbench.datasets.dataset import Dataset
from ibpbench.errors import InputError
from ibpbench.suite.certification import report
from ibpbench.suite.certification.attack import Problem
from ibpbench.suite.certification.pgd import Effort
from ibpbench.suite.certification.properties import PROPERTY_EFFORT, check_property
from ibpbench.suite.certification.verdicts import certify_at
from ibpbench.suite.cli.backend_options import add_backend_options, backend_from_options
from ibpbench.suite.cli.data_options import add_data_options, load_from_options
from ibpbench.suite.formats.models import load_model
from ibpbench.suite.formats.vnnlib import read_property
from ibpbench.suite.reports.table import FORMATS

EXAMPLE_FLAGS = ("eps", "clip", "split", "data", "classes", "label_column", "limit", "scale")
EFFORT_FLAGS = ("restarts", "steps", "seed")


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


def add_model_and_example_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `export` shares: the model, the boxes, the attack and the backend."""
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a .safetensors or .onnx file")
    add("--eps", type=float, nargs="+", metavar="E", help="the radii, in the data's units")
    add("--clip", type=float, nargs=2, metavar=("LOW", "HIGH"), help="cut each box to this range")
    add("--split", choices=("train", "test"), help="(default: test, if the data has one)")
    add_data_options(parser)
    add = parser.add_argument_group("attack").add_argument
    add("--no-attack", action="store_true", help="do not search for counterexamples")
    for name, meaning in (("restarts", "descents in each box"), ("steps", "in each descent")):
        usual, for_property = getattr(Effort, name), getattr(PROPERTY_EFFORT, name)
        defaults = f"(default: {usual}; for a property, {for_property})"
        add(f"--{name}", type=int, metavar="N", help=f"{meaning} {defaults}")
    add("--seed", type=int, help=f"of the random starts (default: {Effort.seed})")
    add_backend_options(parser)


def refuse_flags(args: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    """Refuse any of these flags that was given, since it would be ignored."""
    for name in names:
        if getattr(args, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} {reason}")


def effort_from_options(args: argparse.Namespace, default: Effort) -> Effort | None:
    """How hard to attack, or None for not at all."""
    given = {name: getattr(args, name) for name in EFFORT_FLAGS}
    effort = replace(default, **{name: value for name, value in given.items() if value is not None})
    return None if args.no_attack else effort


def problem_from_options(args: argparse.Namespace, net: Net) -> tuple[Problem, Dataset, str]:
    """What the flags ask of `net`, its data, and a description of both."""
    for eps in args.eps:
        non_negative("--eps", eps)
    train, test = load_from_options(args)
    if args.split == "test" and test is None:
        raise InputError(f"{train.name} has no test split: leave out --split")
    data = train if args.split == "train" or test is None else test
    problem = Problem(net, data, args.clip, backend_from_options(args))
    sentences = [f"{args.model.name} on {data.description}"]
    if len(data.classes) < net.outputs:
        sentences.append(f"Each class is the output of that number, among {net.outputs}.")
    clipped = "not clipped" if problem.clip is None else "clipped to [{:g}, {:g}]"
    sentences.append(f"Boxes are {clipped.format(*problem.clip or ())}.")
    return problem, data, " ".join(sentences)


def _certify_examples(args: argparse.Namespace) -> None:
    effort = effort_from_options(args, Effort())
    problem, data, title = problem_from_options(args, load_model(args.model))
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
    net, spec = load_model(args.model), read_property(args.property)
    answer = check_property(net, spec, backend_from_options(args), effort)
    print(answer)
    print(f"IBP margin, less its rounding error: {answer.margin!r}", file=sys.stderr)
