"""`ibpbench check`."""

import argparse
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from ibpbench.backends.backend import REFERENCE
from ibpbench.backends.registry import get_backend
from ibpbench.errors import InputError, require_known
from ibpbench.suite.check.compare import (
    FRAMEWORKS,
    Finding,
    backends_to_check,
    cross_check,
)
from ibpbench.suite.check.operations import Operation, operations
from ibpbench.suite.check.own_model import model_operations
from ibpbench.suite.cli.backend_options import add_device_option
from ibpbench.suite.cli.example_options import (
    EXAMPLE_FLAGS,
    add_example_options,
    problem_from_options,
)
from ibpbench.suite.cli.flags import refuse_flags
from ibpbench.suite.formats.models import load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        type=Path,
        nargs="?",
        metavar="MODEL",
        help="a .safetensors or .onnx file (default: the built-in problems)",
    )
    parser.add_argument(
        "--backend",
        nargs="+",
        choices=FRAMEWORKS,
        default=FRAMEWORKS,
        help="what to check (default: all)",
    )
    parser.add_argument(
        "--all", action="store_true", help="list every comparison, and not only those that fail"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=["*"],
        metavar="NAME",
        help="make only these comparisons, such as 'MNIST: *' or '*gradient'",
    )
    add_device_option(parser)
    add_example_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.model is None:
        refuse_flags(args, EXAMPLE_FLAGS, "needs a MODEL")
        chosen = _matching(args.only, operations())
    elif args.eps is None:
        raise InputError("say what to check the model on: --eps E with --data")
    else:
        net = load_model(args.model)
        problem, title = problem_from_options(args, net, get_backend(REFERENCE))
        chosen = _matching(args.only, model_operations(problem))
        print(title)
    backends = backends_to_check(args.backend, args.device)
    places = {f"{b.name} on {b.device} ({b.runtime.hardware()})": None for b in backends}
    print(f"Checking {' and '.join(places)}.", flush=True)

    def show(finding: Finding) -> None:
        if args.all or not finding.passed:
            print(finding, flush=True)

    print(result := cross_check(chosen, backends, show))
    return 0 if result.passed else 1


def _matching(patterns: list[str], offered: Iterable[Operation]) -> list[Operation]:
    named = {str(operation): operation for operation in offered}
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in named):
            require_known("comparison", pattern, named)
    return [named[name] for name in named if any(fnmatchcase(name, p) for p in patterns)]
