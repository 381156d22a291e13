"""The errors that a user can put right. The command line prints them without a traceback."""

from collections.abc import Collection
from difflib import get_close_matches


class InputError(ValueError):
    """An argument or a file is wrong. The message names the cause and the remedy."""


class UnavailableError(InputError):
    """This machine lacks the framework, device or memory that was asked for."""


def require_known(kind: str, name: object, known: Collection[str]) -> None:
    """Refuse a `name` that is not among `known`, suggesting the nearest one."""
    if isinstance(name, str) and name in known:
        return
    nearest = get_close_matches(str(name), known, n=1)
    hint = f"did you mean {nearest[0]!r}? The choices are" if nearest else "choose from"
    raise InputError(f"unknown {kind} {name!r}: {hint} {', '.join(known)}")
