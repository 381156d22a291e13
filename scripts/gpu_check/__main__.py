"""The command line of `scripts/check-gpu`."""

import argparse
import signal
import sys
from pathlib import Path

from scripts.gpu_check.runner import STAGE_SECONDS, Outcome, Report, run_stage
from scripts.gpu_check.stages import STAGES

_BACKENDS = ["torch", "jax"]


def main(argv: list[str]) -> int:
    stages = "\n".join(f"  {name:<10}{plan.__doc__}" for name, plan in STAGES.items())
    parser = argparse.ArgumentParser(
        prog="scripts/check-gpu",
        description=f"Check and time the suite on a GPU. A stage has {STAGE_SECONDS} s.",
        epilog=f"stages, the most telling first:\n{stages}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "folder",
        nargs="?",
        default="gpu-report",
        help="where report.txt and runs.zip are added to (default: %(default)s)",
    )
    parser.add_argument(
        "--stage", nargs="+", choices=STAGES, default=STAGES, metavar="NAME", help="default: all"
    )
    parser.add_argument("--backend", nargs="+", choices=_BACKENDS, default=_BACKENDS)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at a tiny size")
    args = parser.parse_args(argv)
    if args.folder in STAGES:
        parser.error(f"{args.folder} is a stage: give --stage {args.folder}")

    report = Report(Path(args.folder))
    outcomes: dict[str, Outcome] = {}
    for stage in args.stage:
        outcomes |= run_stage(stage, args.backend, report, rehearsal=args.rehearse)
    for job, outcome in outcomes.items():
        report.write("summary", f"{job}: {outcome}")
    return 0 if all(outcome.passed for outcome in outcomes.values()) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are stopped too
    sys.exit(main(sys.argv[1:]))
