"""Experiments: the settings of a sweep, as a TOML file and the command line give them."""

import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ibpbench.checks import require_flat, whole_number
from ibpbench.datasets.load import NAMED
from ibpbench.errors import InputError, require_known, too_new
from ibpbench.suite.runs.settings import AXES
from ibpbench.suite.sweep.spec.settings import MAX_LEVELS, OPTIONS, Axes, axes_from
from ibpbench.text import brief

FORMAT = 1
MAX_BYTES = 1_000_000
SHIPPED = Path(__file__).parents[1] / "experiments"
# With no experiment named, any of these describes a grid of the user's own.
OWN_GRID = "model", "width", "depth", "method", "eps"

_HEADING = ("format", "description", "grid")
_KEY_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
# tomllib takes time and memory that grow with the square of the number of parts in a dotted key.
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{MAX_LEVELS}}}")
_SYNTAX = r"""write lines such as eps = [0, "8/255"], backend = "jax" and data = 'C:\data.csv'"""


@dataclass(frozen=True)
class Experiment:
    """One or more grids of runs, and the `options` that hold for all of them.

    A grid's own axes replace the `shared` ones, and the `overrides` from flags replace both. The
    files that the grids and the shared axes name are relative to `folder`. `flags` names the
    options and axes that were given as flags or keywords.
    """

    name: str
    description: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    shared: Axes = field(default_factory=dict)
    grids: tuple[Axes, ...] = ({},)
    overrides: Axes = field(default_factory=dict)
    folder: Path = Path()
    flags: frozenset[str] = frozenset()

    def overridden(self, flags: Mapping[str, Any]) -> "Experiment":
        """A copy in which the settings in `flags` replace those of the file."""
        options, axes = _options(flags), axes_from(flags)
        names = frozenset(options | axes)
        return replace(self, options=self.options | options, overrides=axes, flags=names)

    def option(self, name: str) -> Any:
        """The value of one of `OPTIONS`, given or by default."""
        return self.options.get(name, OPTIONS[name].default)


def shipped_names() -> list[str]:
    """The experiments that come with the package."""
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def chosen_experiment(source: str | None, settings: Mapping[str, Any]) -> Experiment:
    """The experiment that `source` names, overridden by `settings`.

    Without a `source` it is the default experiment, unless the settings make a grid of their own.
    """
    if source is None and settings.keys() & OWN_GRID:
        return Experiment("custom").overridden(settings)
    return load_experiment("default" if source is None else source).overridden(settings)


def load_experiment(source: str) -> Experiment:
    """The shipped experiment of this name, or else the one in this file."""
    path = SHIPPED / f"{source}.toml" if source in shipped_names() else Path(source)
    if not path.is_file():
        if source == path.stem:
            here = [f"{source}.toml"] if Path(f"{source}.toml").is_file() else []
            require_known("experiment", source, [*shipped_names(), *here])
        raise InputError(f"{source} is not a file: give a TOML file or a shipped experiment's name")
    try:
        return _experiment(_read_toml(path), path)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"it is past the limit of {MAX_BYTES:,} bytes for an experiment file")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if _LONG_KEY.search(text):
            raise InputError(f"it has a dotted key past the limit of {MAX_LEVELS} parts")
        document = tomllib.loads(text)
        require_flat("it", document, levels=MAX_LEVELS)
        return json.loads(json.dumps(document))  # settings are saved as JSON
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"it is nested past the limit of {MAX_LEVELS} levels") from None
    except TypeError:
        raise InputError("it holds a date or a time, which no setting takes: quote it") from None
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text, as TOML must be: save it as UTF-8") from None
    except ValueError as error:
        raise InputError(f"it is not valid TOML: {error}: {_SYNTAX}") from None


def _experiment(document: dict[str, Any], path: Path) -> Experiment:
    if (version := whole_number("format", document.get("format", FORMAT))) > FORMAT:
        raise InputError(too_new(version, FORMAT))
    if not document:
        raise InputError("it holds no settings: write some, such as width = [128, 512]")
    for key in document:
        require_known("key", key, [*_HEADING, *OPTIONS, *AXES])
    description = document.get("description", "")
    if not isinstance(description, str):
        raise InputError(f"description must be text in quotes, not {brief(description)}")
    options = _options(document)
    if options.get("data") and options["data"] not in NAMED:
        # A file and its data move together, wherever the command is given.
        source = options["data"]
        options["data"] = source if source.startswith("~") else path.parent / source
    shared, grids = axes_from(document), tuple(map(axes_from, _grid_tables(document)))
    return Experiment(path.stem, description, options, shared, grids, folder=path.parent)


def _options(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: OPTIONS[name].checked(name, values[name]) for name in OPTIONS if name in values}


def _grid_tables(document: dict[str, Any]) -> list[dict[str, Any]]:
    given = document.get("grid", {})
    tables = given if isinstance(given, list) else [given]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise InputError("grid must be one or more tables, each under a line [[grid]]")
    for key in (key for table in tables for key in table):
        require_known("key", key, [*AXES, *OPTIONS, *_HEADING])
        if key not in AXES:
            raise InputError(f"{key} holds for the whole sweep: move it above the first [[grid]]")
    return tables
