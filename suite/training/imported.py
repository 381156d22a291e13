"""A user's objective that is named by its import path, with a copy of its code."""

import inspect
import json
import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ibpbench.backends.network.layers import Array
from ibpbench.backends.objectives.batch import Batch, Objective
from ibpbench.checks import require_type
from ibpbench.errors import InputError, error_line
from ibpbench.suite.files import file_digest, require_file
from ibpbench.suite.training.snapshot import Snapshot, Source, places_of, read_file, read_module

_DIGESTS = "<input_files>"


@dataclass(frozen=True)
class ImportedObjective:
    """The class or function `attribute` of `module`. It pickles, with a copy of its code."""

    module: str
    attribute: str
    code: Snapshot
    settings_json: str = "{}"
    input_files: tuple[str, ...] = ()  # the paths that it declares, whose digests `code` holds

    @classmethod
    def from_path(cls, path: str, folder: Path = Path()) -> Self:
        """Read "file.py:name", relative to `folder`, or "package.module:name", but run nothing."""
        place, _, attribute = path.rpartition(":")
        if not (place and attribute.isidentifier()):
            raise InputError(f"objective {path!r} must be file.py:name or package.module:name")
        with explained(path):
            find = _find_file if place.endswith(".py") else _find_module
            module, source, root = find(place, folder)
            return cls(module, attribute, Snapshot.take(module, source, root.absolute()))

    @property
    def name(self) -> str:
        """Its "module:name", which holds no path."""
        return f"{self.module}:{self.attribute}"

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that it is given."""
        return json.loads(self.settings_json)

    def with_settings(self, given: Mapping[str, Any]) -> Self:
        """A copy with the keyword settings `given`, and the code's own defaults for the rest.

        This runs the user's code, to check that it accepts them and to read its `input_files`.
        """
        with explained(self.name, self.code):
            defaults = _defaults(self._target())
            for name, value in given.items():
                if not is_plain(value):
                    raise InputError(f"{name} must be a finite number, text or a list: {value!r}")
        chosen = replace(self, settings_json=json.dumps(defaults | dict(given), sort_keys=True))
        with explained(self.name, self.code):
            paths = _declared_files(chosen._instantiate()[0])
            # As one more source, the digests join the code's hash. And since a module is imported
            # once for each hash, one that reads a file as it loads never keeps an older file's.
            sources = self.code.sources | ({_DIGESTS: _digests(paths)} if paths else {})
        return replace(chosen, code=replace(self.code, sources=sources), input_files=paths)

    def require_same_files(self) -> None:
        """Refuse to go on if a declared file, on this machine, is not the one in the run's key."""
        with explained(self.name):
            if self.input_files and _digests(self.input_files) != self.code.sources[_DIGESTS]:
                raise InputError(
                    f"its input_files ({', '.join(self.input_files)}) are not as they were at the "
                    "start: start again, with the same files on every machine"
                )

    def build(self) -> Objective:
        """A function of a batch for one run: a class is instantiated afresh."""
        self.require_same_files()
        with explained(self.name, self.code):
            function, keywords = self._instantiate()

        def objective(batch: Batch) -> Array:
            with explained(self.name, self.code):
                return function(batch, **keywords)

        vars(objective)["frozen_network"] = getattr(function, "frozen_network", None)
        return objective

    def __call__(self, batch: Batch) -> Array:
        return self.build()(batch)

    def _instantiate(self) -> tuple[Any, dict[str, Any]]:
        """What is called with a batch, and the keywords that follow the batch."""
        function, keywords = self._target(), self.settings
        if isinstance(function, type):
            function, keywords = function(**keywords), {}
        inspect.signature(function).bind("batch", **keywords)
        return function, keywords

    def _target(self) -> Any:
        target = getattr(self.code.load(self.module), self.attribute, None)
        if not callable(target):
            file = self.code.sources[self.module].file
            raise InputError(f"{file} has no class or function called {self.attribute}")
        return target


def is_plain(value: Any) -> bool:
    """Whether `value` comes back from strict JSON as it is, and so can be a saved setting."""
    with suppress(TypeError, ValueError):
        return bool(json.loads(json.dumps(value, allow_nan=False)) == value)
    return False


@contextmanager
def explained(name: str, code: Snapshot | None = None) -> Iterator[None]:
    """Turn whatever the user's code raises into one line, which says where in that code."""
    try:
        yield
    except (Exception, SystemExit) as error:
        message = error_line(error)
        if code:
            message = message.replace(f"{code.package}.", "") + _place(error, code)
        raise InputError(f"objective {name}: {message}") from error


def _place(error: BaseException, code: Snapshot) -> str:
    files = {str(code.folder / source.file): source.file for source in code.sources.values()}
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if file := files.get(frame.f_code.co_filename):
            return f" ({file}, line {line})"
    return ""


def _defaults(target: Any) -> dict[str, Any]:
    parameters = list(inspect.signature(target).parameters.values())
    settings = parameters if isinstance(target, type) else parameters[1:]
    return {p.name: p.default for p in settings if is_plain(p.default)}


def _declared_files(objective: Any) -> tuple[str, ...]:
    # Not `getattr` with a default, which would take a property's AttributeError for no files.
    declared = objective.input_files if "input_files" in dir(objective) else ()
    paths = [declared] if isinstance(declared, str | Path) else declared
    if (frozen := getattr(objective, "frozen_network", None)) is not None:
        require_type("frozen_network", frozen, str | Path, "a saved model's path, for a run's key")
        paths = [*paths, frozen]
    return tuple(os.fspath(path) for path in paths)


def _digests(paths: tuple[str, ...]) -> Source:
    for path in paths:
        require_file(Path(path))
    return Source(_DIGESTS, f"# {[file_digest(Path(path)) for path in paths]}")


def _find_file(place: str, folder: Path) -> tuple[str, Source, Path]:
    path = folder / Path(place).expanduser()
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    return path.stem.replace(".", "_"), read_file(path.name, path.parent), path.parent


def _find_module(module: str, folder: Path) -> tuple[str, Source, Path]:
    if all(part.isidentifier() for part in module.split(".")):
        for root in _roots(module.partition(".")[0], folder):
            if source := read_module(module, root):
                return module, source, root
    raise InputError(f"there is no module {module} with Python source: a file's name ends in .py")


def _roots(package: str, folder: Path) -> Iterator[Path]:
    """`folder`, and then wherever Python would import `package` from."""
    yield folder
    yield from (place.parent for place in places_of(package))
