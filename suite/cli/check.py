"""`ibpbench check`."""

import argparse

from tqdm import tqdm

from ibpbench.backends.interface import REFERENCE
from ibpbench.backends.registry import BACKENDS
from ibpbench.suite.check.compare import backends_to_check, compare, findings_table, imprecise
from ibpbench.suite.check.operations import operations
from ibpbench.suite.cli.backend_options import add_device_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [name for name in BACKENDS if name != REFERENCE]
    parser.add_argument(
        "--backend", nargs="+", choices=names, default=names, help="what to check (default: all)"
    )
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    backends = backends_to_check(args.backend, args.device)
    progress = tqdm(list(operations()), desc="checking", leave=False, disable=None)
    findings = [finding for operation in progress for finding in compare(operation, backends)]
    print(findings_table(findings))
    places = {f"{b.name} on {b.device} ({b.runtime.hardware()})": None for b in backends}
    print(f"Checked {' and '.join(places)}.")
    faults = imprecise(backends)
    print(*faults or ["Probed: every product has the full precision of its dtype."], sep="\n")
    failed = sum(not finding.passed for finding in findings)
    print(f"{len(findings) - failed} of {len(findings)} comparisons agree.")
    return 1 if failed or faults else 0
