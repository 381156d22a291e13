"""Choosing runs by their settings."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from ibpbench.errors import InputError, require_known
from ibpbench.suite.radius import radius
from ibpbench.suite.reports.query.groups import OF_ONE_RUN, named_settings, rates
from ibpbench.suite.reports.query.settings import Settings, frozen, shown, sort_key, with_batch_norm
from ibpbench.suite.reports.query.trainings import CODE_DIGITS, labels
from ibpbench.suite.runs.record import RunRecord

_Run = TypeVar("_Run")


def select(records: Sequence[RunRecord], conditions: Iterable[str]) -> list[RunRecord]:
    """The runs that meet `conditions` such as "lr=10" or "eps!=0". Two on a name mean either."""
    parsed = [condition(text, "--where") for text in conditions]
    if not parsed:
        return list(records)
    described = list(named_settings(records))
    searchable = map(_searchable, records, described, labels(described))
    return meeting(list(zip(records, searchable, strict=True)), parsed)


def meeting(rows: list[tuple[_Run, Settings]], conditions: Iterable[tuple[str, str]]) -> list[_Run]:
    """The runs whose settings, beside them in `rows`, meet what `condition` has parsed."""
    wanted = defaultdict(list)
    for name, value in conditions:
        wanted[name.removesuffix("!").strip(), name.endswith("!")].append(value)
    known = dict.fromkeys(key for _, row in rows for key in row)
    met: list[str] = []
    for (name, negated), texts in wanted.items():
        require_known("setting", name, known)
        asked = f"{name} {'other than ' * negated}{' or '.join(texts)}"
        present = sorted({frozen(row.get(name)) for _, row in rows}, key=sort_key)
        rows = [
            (run, row)
            for run, row in rows
            if any(matches(name, row.get(name), text) for text in texts) != negated
        ]
        if not rows:
            found = ", ".join(shown(name, value) for value in present)
            among = f" with {' and '.join(met)}" if met else ""
            raise InputError(f"no run{among} has {asked}: the values are {found}")
        met.append(asked)
    return [run for run, _ in rows]


def condition(text: str, flag: str) -> tuple[str, str]:
    """The name and the value in `text`, which was given to `flag` as NAME=VALUE."""
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{flag} takes NAME=VALUE, such as lr=10, not {text!r}")
    return name.strip().replace("-", "_"), value.strip()


def _searchable(run: RunRecord, settings: Settings, labelled: Settings) -> Settings:
    """The values that a table would show for `run`, so that a condition agrees with its rows."""
    outcome = {"status": run.status} | {name: read(run) for name, read in OF_ONE_RUN.items()}
    return {**with_batch_norm(settings), **labelled, **outcome, **rates(settings)}


def matches(name: str, value: Any, text: str) -> bool:
    """Whether `text` is a way to write this `value` of the setting `name`."""
    with suppress(ValueError):
        if radius(text) == value:
            return True
    spellings = [str(value), shown(name, frozen(value))]
    if name in ("data", "model", "objective"):  # a name without its digest stands for them all
        spellings.append(re.sub(r" #[0-9a-f]+$", "", str(value)))
    if name == "objective":  # as a sweep took it
        spellings.append(spellings[-1].replace(":", ".py:"))
    if name == "training":
        spellings.append(str(value).removesuffix(" ε=0"))
    if name == "objective_code" and value:
        spellings += [value[:CODE_DIGITS], f"#{value[:CODE_DIGITS]}"]
    return text.lower() in map(str.lower, spellings)
