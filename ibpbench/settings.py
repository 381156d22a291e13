"""Declaring a setting. Its check, flag, key, help, saved form and heading all follow from this.

    ramp_shape: str = setting("linear", "how the radius rises", choice(...), needs=[RAMP])

This is written on dataclasses, and not on msgspec or pydantic. `Recipe` has to stay a dataclass,
and msgspec checks one only when it decodes it. pydantic would also check one that is constructed,
but it is a compiled package that every worker would need and every command would import. Both
would replace only the one-line checks of `checks`: neither has the flags, the frozen defaults of a
run's key, or the conditions under which a setting acts.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, cached_property, partial
from typing import Any, Literal

from ibpbench.checks import fraction, non_negative, positive, switch, whole_number
from ibpbench.errors import InputError, require_known


@dataclass(frozen=True)
class Kind:
    """What one value of a setting is.

    Attributes:
        check: takes the setting's name and a value, and returns the value as it is stored. Numbers
            are stored in one type, so that lr=10 and lr=10.0 are the same run.
        metavar: what `--help` calls the value.
        form: how it is typed. With "numbers" and "words", a list is one value and not an axis.
        choices: the words that `--help` lists.
    """

    check: Callable[[str, Any], Any]
    metavar: str = "NAME"
    form: Literal["number", "numbers", "word", "words", "switch"] = "number"
    choices: Collection[str] = ()


def choice(*words: str) -> Kind:
    """One of `words`."""

    def check(name: str, value: Any) -> Any:
        require_known(name, value, words)
        return value

    return Kind(check, form="word", choices=words)


def count(metavar: str = "N", *, minimum: int = 1, maximum: int | None = None) -> Kind:
    """A whole number."""
    return Kind(partial(whole_number, minimum=minimum, maximum=maximum), metavar)


def unchecked(_: str, value: Any) -> Any:
    """The check of a value that only the code that uses it can judge."""
    return value


SWITCH = Kind(switch, form="switch")
WORD = Kind(unchecked, form="word")
RADIUS = Kind(non_negative, "EPS")
EPOCHS = Kind(non_negative, "EPOCHS")
WEIGHT = Kind(non_negative, "WEIGHT")
SHARE = Kind(fraction, "SHARE")
POSITIVE = Kind(positive, "X")


@dataclass(frozen=True)
class Need:
    """A condition on a run. `holds` is given the settings that its parameters are named after."""

    what: str  # completes "kappa needs ..."
    holds: Callable[..., object]

    @cached_property
    def reads(self) -> list[str]:
        """The names of the settings that decide it."""
        return list(inspect.signature(self.holds).parameters)

    def is_met(self, values: Mapping[str, Any]) -> bool:
        """Whether it holds for a run with these `values`, in which an absent one is None."""
        return bool(self.holds(*map(values.get, self.reads)))

    def refusal(self, name: str, where: str = "") -> InputError:
        """The error for a setting that was given, and does nothing for want of this."""
        lack = f", which no run of {where} has" if where else ""
        return InputError(f"{name} needs {self.what}{lack}: add that, or leave {name} out")


@dataclass(frozen=True)
class Setting:
    """All that is declared of one setting.

    Attributes:
        none: what None means, such as "all", if that is more than "not set".
        only: the runs that take the setting. The other runs of a grid drop it.
        needs: what any value but the default needs in order to act. A run that lacks one keeps the
            value, as stored runs did, so a ramp is part of a standard run's key.
        heading: its name in a table, if that is not its own.
        was: its value in a stored run that does not mention it, which a run's key leaves out.
            That is the default, so adding a setting changes no key. Whoever changes a default must
            give the old one here, and runs with the new default then get new keys.
    """

    default: Any
    help: str
    kind: Kind
    none: str | None = None
    only: Sequence[Need] = ()
    needs: Sequence[Need] = ()
    heading: str | None = None
    was: Any = ...

    @property
    def frozen_default(self) -> Any:
        """See `was`."""
        return self.default if self.was is ... else self.was

    @property
    def takes_none(self) -> bool:
        """Whether its value may be None, which files and flags spell "none"."""
        return self.default is None or self.none is not None

    def checked(self, name: str, value: Any) -> Any:
        """`value` as it is stored."""
        return None if value is None and self.takes_none else self.kind.check(name, value)


def setting(default: Any, help: str, kind: Kind, **more: Any) -> Any:
    """A dataclass field that is a `Setting`, whose other attributes are the keywords."""
    return field(default=default, metadata={"help": help, "kind": kind, **more})


@cache
def declared(owner: type) -> dict[str, Setting]:
    """The settings among the fields of the dataclass `owner`."""
    return {f.name: Setting(f.default, **f.metadata) for f in fields(owner) if f.metadata}


def check_settings(instance: Any) -> None:
    """Check each setting of a frozen dataclass, and store what its check returns."""
    for name, declaration in declared(instance.__class__).items():
        object.__setattr__(instance, name, declaration.checked(name, getattr(instance, name)))


def unmet(needs: Sequence[Need], values: Mapping[str, Any]) -> Need | None:
    """The first of `needs` that a run with these `values` lacks."""
    return next((need for need in needs if not need.is_met(values)), None)


def require_taken(owner: type, values: Mapping[str, Any]) -> None:
    """Refuse a setting of `owner` that is not at its default, and is `only` for other runs."""
    for name, declaration in declared(owner).items():
        if (need := unmet(declaration.only, values)) and values[name] != declaration.default:
            raise need.refusal(name)


def idle(instance: Any) -> Iterator[tuple[str, Need]]:
    """Each setting of `instance` that is not at its default and does nothing, and what it needs."""
    values = vars(instance)
    for name, declaration in declared(instance.__class__).items():
        if values[name] != declaration.default and (need := unmet(declaration.needs, values)):
            yield name, need
