"""Choose a command, run it, and turn a user's mistake into one line and exit status 2."""

import argparse
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from difflib import get_close_matches

from ibpbench import __version__
from ibpbench.errors import InputError

COMMANDS = {
    "sweep": "train a grid of networks, save each run and print the convergence table",
    "report": "print saved runs as a table, Markdown, LaTeX, CSV, JSON or a web page",
    "check": "compare every backend with the float64 reference",
    "flow": "integrate the gradient flow of the two-layer network",
    "theory": "test the convergence theorem's assumptions and limits on a data set",
    "speed": "time the backends against plain autodiff, other tools and the hardware's floor",
    "certify": "prove or refute a model's robustness, example by example",
    "export": "write a model as ONNX, with VNN-LIB properties for a complete verifier",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    args = parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # an encoding may lack ε, or a class's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return args.run(args)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        print(f"ibpbench {args.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"ibpbench {args.command}: interrupted", file=sys.stderr)
        return 130


def parse(words: Sequence[str]) -> argparse.Namespace:
    """The flags among `words`, and as `run` the command that takes them."""
    parser = argparse.ArgumentParser(
        prog="ibpbench",
        description="Certified robust training with interval bound propagation (IBP).",
    )
    parser.add_argument("--version", action="version", version=f"ibpbench {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in words[:1]:  # importing only this one keeps --help quick
            module = importlib.import_module(f"ibpbench.suite.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args, unknown = parser.parse_known_args(words)
    if unknown:
        command = commands.choices[args.command]
        flags = re.findall(r"--[\w-]+", command.format_help())
        nearest = get_close_matches(unknown[0].partition("=")[0], flags, n=1)
        remedy = f"did you mean {nearest[0]}?" if nearest else "see --help"
        parser.exit(2, f"{command.prog}: error: unknown argument {unknown[0]!r}: {remedy}\n")
    return args
