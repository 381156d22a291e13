"""`ibpbench flow`: integrate the gradient flow, and print its history."""

import argparse
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

from ibpbench.backends.network.networks import TwoLayerNet
from ibpbench.errors import InputError
from ibpbench.suite.cli.backend_options import add_backend_options, backend_from_options
from ibpbench.suite.cli.data_options import add_data_options, load_from_options
from ibpbench.suite.diagnostics.request import GROUPS, Diagnostics
from ibpbench.suite.flow.loop import FlowRecipe, FlowRun, Progress, integrate
from ibpbench.suite.progress import progress_bar
from ibpbench.suite.radius import radius
from ibpbench.suite.render.table import FORMATS
from ibpbench.suite.reports.flow import flow_report

_EXAMPLES = 128
_DEFAULTS = FlowRecipe(eps=0.005, time=8.0, evaluations=32)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags."""
    parser.epilog = (
        f"Without --data, it takes the first {_EXAMPLES} examples of mnist-2v5. Without --time, it "
        "stops as soon as every example is certified."
    )
    add = parser.add_argument
    add("--width", type=int, default=128, help="hidden neurons (default: %(default)s)")
    add("--seed", type=int, default=0, help="of the initial weights (default: %(default)s)")
    for field in fields(FlowRecipe):
        flag, meaning = "--" + field.name.replace("_", "-"), field.metadata["help"]
        default = getattr(_DEFAULTS, field.name)
        if field.type is bool:
            add(flag, action="store_true", help=meaning)
        elif default is None:
            add(flag, type=float, metavar="TIME", help=meaning)
        else:
            kind = radius if field.name == "eps" else type(default)
            add(flag, type=kind, help=f"{meaning} (default: {default:g})")
    add(
        "--diagnostics",
        nargs="*",
        metavar="GROUP",
        help=f"also record these, or all if none is named: {', '.join(GROUPS)}",
    )
    add(
        "--diagnostic-examples",
        type=int,
        metavar="N",
        help=f"take diagnostics on the first N examples (default: {Diagnostics.examples})",
    )
    add("--format", choices=(*FORMATS, "json"), default="table", help="(default: %(default)s)")
    add_data_options(parser)
    add_backend_options(parser, "float64")  # float32 rounds small steps away


def run(args: argparse.Namespace) -> int:
    """Print the history, and under it the status, the steps and the estimated error."""
    recipe, diagnostics = _recipe(args), _diagnostics(args)
    data, _ = load_from_options(args, default_limit=None if args.data else _EXAMPLES)
    net = TwoLayerNet.random(args.width, data.x.shape[1], args.seed)
    backend = backend_from_options(args)
    with _time_bar(recipe.time) as progress:
        result = integrate(
            net, data, recipe, backend=backend, diagnostics=diagnostics, progress=progress
        )
    title = (
        f"{data.description} Gradient flow at ε = {recipe.eps:g} and width {net.width:,}, "
        f"on {backend.name} ({backend.device}, {backend.dtype})."
    )
    print(
        _json(result) if args.format == "json" else flow_report(result, recipe, title, args.format)
    )
    return 0


def _recipe(args: argparse.Namespace) -> FlowRecipe:
    given = vars(args) | {"stop_early": args.stop_early or args.time is None}
    values = {
        name: default if given[name] is None else given[name]
        for name, default in vars(_DEFAULTS).items()
    }
    return FlowRecipe(**values)


def _diagnostics(args: argparse.Namespace) -> Diagnostics | None:
    count = args.diagnostic_examples
    if args.diagnostics is not None:
        return Diagnostics(
            args.diagnostics or None, Diagnostics.examples if count is None else count
        )
    if count is not None:
        raise InputError("--diagnostic-examples needs --diagnostics: add that flag")
    return None


@contextmanager
def _time_bar(end: float) -> Iterator[Progress]:
    layout = "{desc}: time {n:.3g} of {total:g} |{bar}| {elapsed}"
    with progress_bar("", end, bar_format=layout, miniters=0) as bar:

        def show(time: float, step: float) -> None:
            bar.set_description_str(f"step {step:.3g}", refresh=False)
            bar.n = bar.last_print_n = time  # `update` would ignore the way back at a halving
            bar.update(0)

        yield show


def _json(result: FlowRun) -> str:
    history = {
        name: [value if math.isfinite(value) else None for value in column.tolist()]
        for name, column in result.history.items()
    }
    summary = {
        "status": result.status,
        "tol_reached": result.tol_reached,
        "fallback": result.fallback,
    }
    return json.dumps(summary | {"history": history}, indent=2)
