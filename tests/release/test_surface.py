"""The first release's names, arguments and flags are all still there. More may be added."""

import json
from pathlib import Path

import pytest

import ibpbench as ib
from tests.release import surface


def pinned(name):
    return json.loads((Path(__file__).parent / f"{name}.json").read_text())


def test_no_name_is_gone():
    names = {*ib.__all__, *(f"theory.{name}" for name in ib.theory.__all__)}
    assert set(pinned("names")) <= names


@pytest.mark.parametrize(("name", "members"), pinned("members").items())
def test_no_member_is_gone(name, members):
    assert set(members) <= set(surface.members(surface.resolve(name)))


@pytest.mark.parametrize(("name", "released"), pinned("signatures").items())
def test_every_call_still_means_the_same(name, released):
    now = {p[0]: p for p in surface.parameters(surface.resolve(name))}
    for position, (argument, kind, default) in enumerate(released):
        _, kind_now, default_now = now[argument]
        assert default in (None, default_now), f"the default of {argument} has changed"
        assert kind_now in (kind, "POSITIONAL_OR_KEYWORD")
        assert kind == "KEYWORD_ONLY" or list(now)[position] == argument, f"{argument} has moved"
    for argument in now.keys() - {p[0] for p in released}:
        _, kind, default = now[argument]
        assert default is not None or kind.startswith("VAR_"), f"{argument} needs a default"


@pytest.mark.parametrize(("command", "released"), pinned("flags").items())
def test_every_command_line_still_means_the_same(command, released):
    now = surface.flags(command)
    for flag, was in released.items():
        assert (now[flag]["nargs"], now[flag]["default"]) == (was["nargs"], was["default"]), flag
        if now[flag]["choices"]:
            assert was["choices"], f"{flag} took any value"
            assert set(was["choices"]) <= set(now[flag]["choices"]), flag
    for flag in (flag for flag in now if now[flag]["required"]):
        assert released.get(flag, {}).get("required"), f"{flag} was not required"
