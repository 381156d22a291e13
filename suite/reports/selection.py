"""Choosing runs by their settings."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ibpbench.errors import InputError, require_known
from ibpbench.suite.reports.groups import data_names, model_names
from ibpbench.suite.reports.measures import device_kind
from ibpbench.suite.reports.objectives import CODE_DIGITS
from ibpbench.suite.reports.settings import Settings, frozen, shown, sort_key, with_batch_norm
from ibpbench.suite.runs.record import RunRecord


def select(records: Sequence[RunRecord], conditions: Iterable[str]) -> list[RunRecord]:
    """The runs that meet `conditions` such as "lr=10". Two on one name mean either."""
    wanted = defaultdict(list)
    for condition in conditions:
        name, equals, value = condition.partition("=")
        if not equals:
            raise InputError(f"--where takes NAME=VALUE, such as lr=10, not {condition!r}")
        wanted[name.strip().replace("-", "_")].append(value.strip())
    names, models = data_names(records), model_names(records)
    rows = [(run, _searchable(run, names[run.data.digest], models)) for run in records]
    known = dict.fromkeys(key for _, row in rows for key in row)
    met: list[str] = []
    for name, texts in wanted.items():
        require_known("setting", name, known)
        asked = f"{name} {' or '.join(texts)}"
        present = sorted({frozen(row.get(name)) for _, row in rows}, key=sort_key)
        rows = [(run, row) for run, row in rows if any(_is(name, row.get(name), t) for t in texts)]
        if not rows:
            found = ", ".join(shown(name, value) for value in present)
            among = f" with {' and '.join(met)}" if met else ""
            raise InputError(f"no run{among} has {asked}: the values are {found}")
        met.append(asked)
    return [run for run, _ in rows]


def _searchable(run: RunRecord, data: str, models: Mapping[Hashable, str]) -> Settings:
    outcome = {"data": data, "status": run.status, "device": device_kind(run)}
    if model := models.get(frozen(run.settings["model"])):
        outcome["model"] = model
    return {"objective": "ibp", **with_batch_norm(run.settings), **outcome}  # a flow is IBP's


def _is(name: str, value: Any, text: str) -> bool:
    with suppress(ValueError):
        if float(text) == value:
            return True
    spellings = [str(value), shown(name, frozen(value))]
    if name in ("data", "model"):  # without its digest, a name stands for all that share it
        spellings.append(re.sub(r" #[0-9a-f]+$", "", str(value)))
    if name == "objective":  # as a sweep took it
        spellings.append(value.replace(":", ".py:"))
    if name == "objective_code" and value:
        spellings += [value[:CODE_DIGITS], f"#{value[:CODE_DIGITS]}"]
    return text.lower() in map(str.lower, spellings)
