"""`ibpbench check`."""

import argparse
from fnmatch import fnmatchcase

from ibpbench.backends.backend import REFERENCE
from ibpbench.backends.registry import BACKENDS
from ibpbench.errors import require_known
from ibpbench.suite.check.compare import backends_to_check, compare, precision_fault, worst_table
from ibpbench.suite.check.operations import Operation, operations
from ibpbench.suite.cli.backend_options import add_device_option
from ibpbench.suite.progress import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [name for name in BACKENDS if name != REFERENCE]
    parser.add_argument(
        "--backend", nargs="+", choices=names, default=names, help="what to check (default: all)"
    )
    parser.add_argument(
        "--all", action="store_true", help="list every comparison, and not only those that fail"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=["*"],
        metavar="NAME",
        help="make only these comparisons, such as 'dense: IBP step' or 'MNIST: *'",
    )
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    chosen = _matching(args.only)
    backends = backends_to_check(args.backend, args.device)
    places = {f"{b.name} on {b.device} ({b.runtime.hardware()})": None for b in backends}
    print(f"Checking {' and '.join(places)}.")
    faults = list(filter(None, map(precision_fault, backends)))
    exact = "Probed: every product has the full precision of its dtype."
    print(*faults or [exact], sep="\n", flush=True)
    findings = []
    for number, operation in enumerate(chosen, 1):
        findings += (latest := compare(operation, backends))
        for finding in latest:
            if args.all or not finding.passed:
                print(finding, flush=True)
        if not args.all:
            agreeing = sum(finding.passed for finding in latest)
            say(f"[{number}/{len(chosen)}] {operation}: {agreeing} of {len(latest)} agree")
    agreeing = sum(finding.passed for finding in findings)
    print(f"{agreeing} of {len(findings)} comparisons agree.\n\n{worst_table(findings)}")
    return 1 if faults or agreeing < len(findings) else 0


def _matching(patterns: list[str]) -> list[Operation]:
    named = {str(operation): operation for operation in operations()}
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in named):
            require_known("comparison", pattern, named)
    return [named[name] for name in named if any(fnmatchcase(name, p) for p in patterns)]
