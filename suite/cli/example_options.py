"""The flags that `certify`, `export` and `check` share."""

import argparse
from dataclasses import fields, replace
from pathlib import Path

from ibpbench.backends.backend import Backend
from ibpbench.backends.network.networks import Net
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.checks import non_negative
from ibpbench.errors import InputError
from ibpbench.suite.certification.problems.classifier import RobustnessProblem
from ibpbench.suite.certification.problems.expectations import ORDERS, Expectations
from ibpbench.suite.certification.problems.properties import PROPERTY_EFFORT
from ibpbench.suite.certification.problems.specification import Specification
from ibpbench.suite.certification.search.pgd import Effort
from ibpbench.suite.cli.backend_options import add_backend_options, backend_from_options
from ibpbench.suite.cli.data_options import DATA_FLAGS, add_data_options, load_from_options
from ibpbench.suite.cli.flags import clip_from_flag
from ibpbench.suite.radius import radius

_EXPECTATION_FLAGS = tuple(field.name for field in fields(Expectations))
EXAMPLE_FLAGS = ("eps", "eps_ratios", "norm", "clip", "split", *DATA_FLAGS, *_EXPECTATION_FLAGS)
EFFORT_FLAGS = ("restarts", "steps", "seed")


def add_model_and_example_options(parser: argparse.ArgumentParser, besides: str = "") -> None:
    """Add the flags for the model, the boxes, the attack and the backend.

    `besides` says what else may stand in the model's place.
    """
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help=f"a .safetensors or .onnx file{besides}")
    add_example_options(parser)
    add = parser.add_argument_group("attack").add_argument
    add("--no-attack", action="store_true", help="do not search for counterexamples")
    for name, meaning in (("restarts", "descents in each box"), ("steps", "in each descent")):
        usual, for_property = getattr(Effort, name), getattr(PROPERTY_EFFORT, name)
        defaults = f"(default: {usual}; for a property, {for_property})"
        add(f"--{name}", type=int, metavar="N", help=f"{meaning} {defaults}")
    add("--seed", type=int, help=f"of the random starts (default: {Effort.seed})")
    add_backend_options(parser)


def add_example_options(parser: argparse.ArgumentParser) -> None:
    """Add the `EXAMPLE_FLAGS`."""
    add = parser.add_argument
    add("--eps", type=radius, nargs="+", metavar="E", help="the radii, in the data's units")
    each = "gives each feature its own radius, in these proportions; --eps is the largest"
    add("--eps-ratios", type=number, nargs="+", metavar="R", help=each)
    add(
        "--norm",
        choices=("inf", "2"),
        help="of the radii (default: inf); export and check take only inf",
    )
    each = "cut each box to the range LOW HIGH; or give each feature's LOW, and then each HIGH"
    add("--clip", type=float, nargs="+", metavar="END", help=each)
    add("--split", choices=("train", "test"), help="(default: test, if the data has one)")
    add_data_options(parser)
    add_expectation_options(parser)


def add_expectation_options(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each field of `Expectations`."""
    add = parser.add_argument_group(
        "what the model expects",
        "An ORDER lists the axes channel, height and width, the slowest first: chw is PyTorch's, "
        "hwc has the channels last, and cwh is column by column.",
    ).add_argument
    add("--data-order", choices=ORDERS, metavar="ORDER", help="of the pixels in flat rows of data")
    add("--model-order", choices=ORDERS, metavar="ORDER", help="in which the model takes pixels")
    each = "one value, or one for each channel or input"
    add("--mean", type=number, nargs="+", metavar="M", help=f"it takes (x - M) / S: {each}")
    add(
        "--std", type=number, nargs="+", metavar="S", help="likewise; --eps stays in the units of x"
    )
    add(
        "--output-labels",
        nargs="+",
        metavar="LABEL",
        help="the label of each output; for one output, the positive label and then the other",
    )


def number(text: str) -> float:
    """A decimal or a fraction, as for `radius`. argparse puts this function's name in its error."""
    return radius(text)


def effort_from_options(args: argparse.Namespace, default: Effort) -> Effort | None:
    """The attack's restarts, steps and seed, or None with --no-attack."""
    given = {name: getattr(args, name) for name in EFFORT_FLAGS}
    effort = replace(default, **{name: value for name, value in given.items() if value is not None})
    if args.no_attack and effort != default:
        raise InputError("--restarts, --steps and --seed do not go with --no-attack")
    return None if args.no_attack else effort


def problem_from_options(
    args: argparse.Namespace, net: Net, backend: Backend | None = None
) -> tuple[RobustnessProblem, str]:
    """The problem that the flags set for `net`, and a description of it.

    The problem's network is `net` behind any normalisation, and the data is in the model's order.
    """
    specification = specification_from_options(args, as_run=False)
    data = load_from_options(args, args.split)
    problem = specification.problem(net, data, backend or backend_from_options(args))
    return problem, f"{args.model.name} on {specification.description(net, data)}"


def specification_from_options(args: argparse.Namespace, *, as_run: bool) -> Specification:
    """The sets of inputs that the flags describe, and what they say that the model expects."""
    kind = Perturbation.checked(0, clip_from_flag(args.clip), args.norm or "inf", args.eps_ratios)
    radii = sorted({non_negative("--eps", eps) + 0.0 for eps in args.eps})
    return Specification(kind, tuple(radii), expectations_from_options(args), as_run)


def expectations_from_options(args: argparse.Namespace) -> Expectations:
    """What the flags say that the model expects."""
    return Expectations(**{name: getattr(args, name) for name in _EXPECTATION_FLAGS})
