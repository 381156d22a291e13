"""The public signatures and flags of whichever ibpbench is imported, as plain data."""

import argparse
import dataclasses
import importlib
import inspect

import ibpbench as ib
from ibpbench.suite.cli.main import COMMANDS


def parameters(function):
    """Each as [name, kind, the repr of its default or None]."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = {*dir(kind), *(field.name for field in fields)}
    return sorted(name for name in names if not name.startswith("_"))


def resolve(dotted):
    found = ib
    for name in dotted.split("."):
        found = getattr(found, name)
    return found


def flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"ibpbench.suite.cli.{command}").add_arguments(parser)
    return {
        name: {
            "nargs": action.nargs,
            "default": repr(action.default),
            "required": action.required,
            "choices": action.choices and list(action.choices),
        }
        for action in parser._actions
        for name in action.option_strings or [action.dest]
    }


def all_flags():
    return {command: flags(command) for command in COMMANDS}
