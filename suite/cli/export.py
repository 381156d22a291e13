"""`ibpbench export`: a model as ONNX, with VNN-LIB properties for a complete verifier."""

import argparse
from pathlib import Path

import numpy as np

from ibpbench.backends.networks import Net
from ibpbench.checks import positive
from ibpbench.errors import InputError
from ibpbench.suite.certification.attack import Problem
from ibpbench.suite.certification.instances import INSTANCES_FILE, MODEL_FILE, write_instances
from ibpbench.suite.certification.pgd import Effort
from ibpbench.suite.certification.verdicts import certify_at
from ibpbench.suite.cli.example_options import (
    EFFORT_FLAGS,
    EXAMPLE_FLAGS,
    add_model_and_example_options,
    effort_from_options,
    problem_from_options,
)
from ibpbench.suite.cli.messages import plain_warnings, refuse_flags
from ibpbench.suite.formats.models import NATIVE_SUFFIX, ONNX_SUFFIX, read_model, save_model
from ibpbench.suite.reports.escaping import plain

_TIMEOUT = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags."""
    add = parser.add_argument
    add_model_and_example_options(parser)
    add(
        "--out",
        type=Path,
        required=True,
        metavar="PATH",
        help=f"a folder for {MODEL_FILE}, and with --eps for the properties and {INSTANCES_FILE}; "
        f"or a {ONNX_SUFFIX} or {NATIVE_SUFFIX} file, for the model alone",
    )
    add(
        "--all",
        action="store_true",
        default=None,
        help="write a property for every example, not only for the undecided ones",
    )
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"for each instance in {INSTANCES_FILE} (default: {_TIMEOUT})",
    )


def run(args: argparse.Namespace) -> int:
    """Write the files, and say what they are."""
    to_file = args.out.suffix.lower() in (ONNX_SUFFIX, NATIVE_SUFFIX)
    target = args.out if to_file else args.out / MODEL_FILE
    if args.eps is None:
        flags = (*EXAMPLE_FLAGS, *EFFORT_FLAGS, "all", "timeout")
        refuse_flags(args, flags, "is for properties: add --eps E")
    elif to_file:
        raise InputError(f"properties need a folder, but --out names the file {args.out}")
    with plain_warnings("export", UserWarning):
        net = read_model(args.model)  # saving it will say if a squashing was dropped
    if target.exists() and target.samefile(args.model):
        raise InputError(f"{target} is the model itself: choose another --out")
    if args.eps is None:
        _save(net, target)
        print(f"Wrote {target}.")
    else:
        _export_instances(args, net)
    return 0


def _export_instances(args: argparse.Namespace, net: Net) -> None:
    effort = effort_from_options(args, Effort())
    timeout = positive("--timeout", _TIMEOUT if args.timeout is None else args.timeout)
    asked, data, title = problem_from_options(args, net)
    print(plain(title))
    # An earlier list must not outlive its model.
    (args.out / INSTANCES_FILE).unlink(missing_ok=True)
    _save(net, args.out / MODEL_FILE)
    # The verdicts must be those of the file, whose weights may have been rounded.
    problem = Problem(read_model(args.out / MODEL_FILE), data, asked.clip, asked.backend)
    chosen = [
        (int(index), result.eps)
        for result in certify_at(problem, args.eps, None if args.all else effort, progress=True)
        for index in np.flatnonzero((result.verdicts == "undecided") | bool(args.all))
    ]
    count = write_instances(problem, chosen, args.out, timeout)
    properties = f"{count:,} propert{'y' if count == 1 else 'ies'}"
    which = "all the examples" if args.all else "the examples that are undecided"
    print(f"Wrote {MODEL_FILE}, {INSTANCES_FILE} and {properties} in {args.out}, for {which}.")


def _save(net: Net, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with plain_warnings("export", UserWarning):
        save_model(net, path)
