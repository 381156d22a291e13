"""A function or class from a script or a notebook, written out as a module that stands alone.

That module is what a sweep hashes and runs. It holds the definition's source, and the present value
of every outside name that it reads. Whatever cannot be written out faithfully is refused.

Stored runs' keys hold the hash of this text, so its form must not change. A pickle cannot take its
place: that holds a path and a random class id, and of an importable function only the name.
"""

import ast
import inspect
import re
import symtable
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ibpbench.errors import InputError
from ibpbench.suite.training.imported import ImportedObjective, explained
from ibpbench.suite.training.snapshot import Snapshot, Source, is_installed
from ibpbench.text import brief

_HEADER = "from __future__ import annotations\n"  # so that annotations read no names
_REMEDY = "put the objective in a file, and name it as 'file.py:name'"


def standalone(objective: Any) -> tuple[ImportedObjective, dict[str, Any]]:
    """The code of a function, a class or an instance, and the settings it holds."""
    if isinstance(objective, ImportedObjective):
        return objective, objective.settings
    if not callable(objective):
        raise InputError(f"objective must be a name, a table or a function, not {brief(objective)}")
    is_instance = not isinstance(objective, FunctionType | type)
    definition: Any = type(objective) if is_instance else objective
    module = definition.__module__.rpartition(".")[2]
    with explained(f"{module}:{definition.__name__}"):
        writer = _Writer()
        writer.bind(definition.__name__, definition, may_import=False)
        source = Source(f"<{definition.__name__}>", _HEADER + "\n".join(writer.statements))
        code = Snapshot.take(module, source, _home(definition))
        _require_as_written(code, besides=module)
        settings = _settings_of(objective) if is_instance else {}
    return ImportedObjective(module, definition.__name__, code), settings


class _Writer:
    """Collects statements, each after those that it needs."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self._bound: dict[str, Any] = {}

    def bind(self, name: str, value: Any, *, may_import: bool = True) -> None:
        """Give `name` its `value`."""
        if name in self._bound:
            if self._bound[name] is not value:
                raise InputError(f"it reads two different things called {name}: {_REMEDY}")
            return
        self._bound[name] = value
        if isinstance(value, ModuleType):
            self.statements.append(f"import {value.__name__} as {name}")
        elif may_import and _is_from_a_library(value):
            self.statements.append(f"from {value.__module__} import {value.__name__} as {name}")
        elif isinstance(value, FunctionType | type):
            self._define(name, value)
        else:
            self.statements.append(f"{name} = {_literal(name, value)}")

    def _define(self, name: str, definition: Any) -> None:
        if name != definition.__name__:
            self.bind(definition.__name__, definition, may_import=False)
            self.statements.append(f"{name} = {definition.__name__}")
            return
        text, scope = _source_of(definition), _scope_of(definition)
        for used in sorted(set(_outside_names(symtable.symtable(_HEADER + text, name, "exec")))):
            if used in scope:
                self.bind(used, scope[used])
        self.statements += [text, *_present_values(name, definition)]


def _source_of(definition: Any) -> str:
    name = definition.__name__
    if not name.isidentifier() or hasattr(definition, "__wrapped__"):
        raise InputError(f"{name} is not a plain def or class: write one, or {_REMEDY}")
    try:
        text = textwrap.dedent(inspect.getsource(definition))
    except (OSError, TypeError):
        raise InputError(f"Python has not kept the source of {name}: {_REMEDY}") from None
    if getattr(ast.parse(text).body[0], "name", None) != name:
        raise InputError(f"the file of {name} has changed since it was imported: {_REMEDY}")
    return text


def _functions_of(definition: Any) -> dict[str, FunctionType]:
    """The function itself, or the methods of a class, by how each follows the definition's name."""
    if isinstance(definition, FunctionType):
        return {"": definition}
    members = {f".{name}": member for name, member in vars(definition).items()}
    return {name: member for name, member in members.items() if isinstance(member, FunctionType)}


def _scope_of(definition: Any) -> dict[str, Any]:
    is_function = isinstance(definition, FunctionType)
    scope = dict(definition.__globals__ if is_function else vars(inspect.getmodule(definition)))
    for function in _functions_of(definition).values():
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope |= {name: cell.cell_contents for name, cell in cells}
    return scope


def _outside_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced())
    for child in table.get_children():
        yield from _outside_names(child)


def _present_values(name: str, definition: Any) -> Iterator[str]:
    """Defaults and class attributes, which running the source again might compute otherwise."""
    for suffix, function in _functions_of(definition).items():
        for kind in "__defaults__", "__kwdefaults__":
            if values := getattr(function, kind):
                yield f"{name}{suffix}.{kind} = {_literal(f'a default of {name}', values)}"
    for attribute, value in vars(definition).items():
        is_internal = attribute.startswith(("__", "_abc_"))
        if not (is_internal or inspect.isroutine(value) or inspect.isdatadescriptor(value)):
            yield f"{name}.{attribute} = {_literal(f'{name}.{attribute}', value)}"


def _literal(name: str, value: Any) -> str:
    with suppress(ValueError, SyntaxError):
        if type(copy := ast.literal_eval(repr(value))) is type(value) and copy == value:
            return repr(value)
    raise InputError(f"it reads {name}, a {type(value).__name__} and not a constant: {_REMEDY}")


def _is_from_a_library(value: Any) -> bool:
    module = sys.modules.get(getattr(value, "__module__", ""))
    if module is None or getattr(module, getattr(value, "__name__", ""), None) is not value:
        return False
    top, file = module.__name__.partition(".")[0], getattr(module, "__file__", None)
    return top in ("ibpbench", *sys.builtin_module_names) or bool(file and is_installed(Path(file)))


def _home(definition: Any) -> Path:
    """The folder from which the definition's module, or its package, was imported."""
    file = getattr(sys.modules.get(definition.__module__), "__file__", None)
    if file is None:
        return Path.cwd()
    path = Path(file).absolute()
    return path.parents[definition.__module__.count(".") + (path.stem == "__init__")]


def _require_as_written(code: Snapshot, besides: str) -> None:
    """Modules are copied from their files, which know nothing of a `config.alpha = 0.3` since."""
    for name, source in code.sources.items():
        module = sys.modules.get(name)
        if name == besides or getattr(module, "__file__", None) != str(code.folder / source.file):
            continue
        present, written = _contents(module), _contents(code.load(name))
        for attribute in sorted(present.keys() & written.keys()):
            if _outline(present[attribute]) != _outline(written[attribute]):
                raise InputError(
                    f"{name}.{attribute} is not what {source.file} makes it, and a sweep runs that "
                    "file: make it a setting of the objective, or reload the module"
                )


def _contents(value: Any) -> dict[str, Any]:
    return {n: item for n, item in vars(value).items() if not n.startswith(("__", "_abc_"))}


def _outline(value: Any, depth: int = 2) -> Any:
    """What two runs of the same source make alike: neither code nor an address in memory.

    A library's object is known by its `repr` alone, since its attributes may be caches.
    """
    if isinstance(value, ModuleType):
        return None
    text = re.sub(r"0x[0-9a-fA-F]+|ibpbench_snapshot_\w+\.", "", repr(value))
    kind = value if isinstance(value, type) else type(value)
    if depth and hasattr(value, "__dict__") and not _is_from_a_library(kind):
        return text, {name: _outline(item, depth - 1) for name, item in _contents(value).items()}
    return text


def _attributes(instance: Any) -> dict[str, Any]:
    slots = {name: getattr(instance, name) for name in getattr(instance, "__slots__", ())}
    return slots | getattr(instance, "__dict__", {})


def _settings_of(instance: Any) -> dict[str, Any]:
    """The arguments that make an equal instance."""
    state, taken = _attributes(instance), inspect.signature(type(instance)).parameters
    settings = {name: value for name, value in state.items() if name in taken}
    with suppress(TypeError, ValueError):
        if _attributes(type(instance)(**settings)) == state:
            return settings
    raise InputError(
        "its attributes are not just its arguments: give {'name': the class, setting: value}"
    )
