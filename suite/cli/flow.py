"""`ibpbench flow`: integrate the gradient flow, and print its history."""

import argparse
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ibpbench.errors import InputError
from ibpbench.settings import Setting, declared, require_taken
from ibpbench.suite.cli.backend_options import add_backend_options, backend_from_options
from ibpbench.suite.cli.data_options import add_data_options, load_from_options
from ibpbench.suite.cli.objective_flag import number
from ibpbench.suite.diagnostics.request import GROUPS, Diagnostics
from ibpbench.suite.flow.loop import FlowRecipe, FlowRun, Progress, integrate
from ibpbench.suite.models.architectures import Architecture
from ibpbench.suite.progress import progress_bar
from ibpbench.suite.radius import radius
from ibpbench.suite.render.table import FORMATS
from ibpbench.suite.reports.flow import flow_report
from ibpbench.suite.sweep.spec.saved_model import SavedModel, model_from

_EXAMPLES, _WIDTH = 128, 128
_NETWORK = {name: each for name, each in declared(Architecture).items() if name != "normalize"}
_NETWORK["width"] = replace(_NETWORK["width"], default=_WIDTH, help="neurons in a hidden layer")
_DEFAULTS = FlowRecipe(eps=0.005, time=8.0, evaluations=32)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags."""
    parser.epilog = (
        f"Without --data, it takes the first {_EXAMPLES} examples of mnist-2v5. Without --time, it "
        "stops as soon as every example is certified."
    )
    add = parser.add_argument
    for name, setting in declared(FlowRecipe).items():
        _add_flag(parser, name, setting, getattr(_DEFAULTS, name))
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
    network = parser.add_argument_group("network")
    for name, setting in _NETWORK.items():
        _add_flag(network, name, setting, setting.default)
    network.add_argument("--seed", type=int, default=0, help="of the initial weights (default: 0)")
    add_data_options(parser)
    add_backend_options(parser, "float64")  # float32 rounds small steps away


def run(args: argparse.Namespace) -> int:
    """Print the history, and under it the status, the steps and the estimated error."""
    recipe, diagnostics = _recipe(args), _diagnostics(args)
    data = load_from_options(args, default_limit=None if args.data else _EXAMPLES)
    start = _architecture(args)
    net = start.build(data.shape, len(data.classes), args.seed)
    backend = backend_from_options(args)
    with _time_bar(recipe.time) as progress:
        result = integrate(
            net, data, recipe, backend=backend, diagnostics=diagnostics, progress=progress
        )
    width = start.settings()["width"]
    title = (
        f"{data.description} Gradient flow of {args.model or 'two-layer'} at ε = {recipe.eps:g}"
        f"{' (clipped)' if recipe.clip else ''}{f' and width {width:,}' if width else ''}, "
        f"on {backend.name} ({backend.device}, {backend.dtype})."
    )
    print(
        _json(result) if args.format == "json" else flow_report(result, recipe, title, args.format)
    )
    return 0


def _add_flag(group: argparse._ActionsContainer, name: str, setting: Setting, default: Any) -> None:
    """Add a flag whose value is None unless it is given."""
    kind, flag, text = setting.kind, f"--{name.replace('_', '-')}", setting.help
    if kind.form == "switch":
        action = argparse.BooleanOptionalAction if default is None else "store_true"
        group.add_argument(flag, action=action, default=None, help=text)
        return
    text += f": {', '.join(kind.choices)}" if kind.choices else ""
    text += "" if default is None else f" (default: {default})"
    read = radius if name == "eps" else str if kind.form == "word" else number
    several = "+" if kind.form == "numbers" else None
    group.add_argument(flag, type=read, nargs=several, metavar=kind.metavar, help=text)


def _architecture(args: argparse.Namespace) -> Architecture | SavedModel:
    given: dict[str, Any] = {name: vars(args).get(name) for name in declared(Architecture)}
    given["model"] = model = model_from(args.model or Architecture.model, Path())
    if not isinstance(model, SavedModel):
        model = replace(Architecture(**given), width=_WIDTH if args.width is None else args.width)
    elif args.seed:
        raise InputError("--seed draws the initial weights, but a model's file has its own")
    require_taken(Architecture, given)
    return model


def _recipe(args: argparse.Namespace) -> FlowRecipe:
    given = vars(args) | {"stop_early": args.stop_early or args.time is None}
    values: dict[str, Any] = {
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
