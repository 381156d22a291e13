"""What runs were trained for, read from their saved settings alone: no user's code is imported."""

import json
from collections.abc import Hashable, Sequence
from typing import Any

from ibpbench.backends.objectives.methods import METHODS
from ibpbench.suite.reports.settings import Objective, Settings, sort_key, varying

_PREFIX = "objective."
CODE_DIGITS = 8


def describes_objective(name: str) -> bool:
    """Whether the setting `name` is the objective, one of its settings, or its code's digest."""
    return name in ("objective", "objective_code") or name.startswith(_PREFIX)


def objectives_of(all_settings: Sequence[Settings]) -> list[Objective]:
    """The objective of each of `all_settings`, with a label that tells it from the others."""
    identities = list(map(_identity, all_settings))
    distinct = sorted(dict(zip(identities, all_settings, strict=True)).values(), key=_order)
    namesakes: dict[str, list[Settings]] = {}
    for settings in distinct:
        namesakes.setdefault(_name(settings), []).append(settings)
    titles = {name: _titles(same) for name, same in namesakes.items()}
    objectives = {}
    for rank, settings in enumerate(distinct):
        name, code, own = _name(settings), settings.get("objective_code"), _written(settings)
        title, varied = titles[name][code]
        objectives[_identity(settings)] = Objective(
            rank=rank,
            title=title,
            label=" ".join([title, *(f"{n}={own[n]}" for n in own if n in varied)]),
            shared=" ".join(f"{n}={own[n]}" for n in own if n not in varied),
            code=code and code[:CODE_DIGITS],
            yardstick=yardstick(settings),
        )
    return [objectives[identity] for identity in identities]


def yardstick(settings: Settings) -> str:
    """What gave a run its status, as `Loss.yardstick` chose it: a bound's name, or "attack"."""
    name = _name(settings)
    if name == "crown-ibp":
        return name if settings.get("objective.beta_end") else "ibp"
    return "ibp" if name == "ibp" else "attack"


def _titles(namesakes: Sequence[Settings]) -> dict[str | None, tuple[str, list[str]]]:
    """For each version of one objective's code: its title, and the settings that vary in it."""
    name = _name(namesakes[0])
    codes = {settings.get("objective_code") for settings in namesakes}
    titles = {}
    for code in codes:
        title = name.upper() if name in METHODS else name
        if code and len(codes) > 1:
            title += f" #{code[:CODE_DIGITS]}"
        version = [settings for settings in namesakes if settings.get("objective_code") == code]
        titles[code] = title, varying(map(_written, version))
    return titles


def _name(settings: Settings) -> str:
    return str(settings.get("objective", "ibp"))  # a gradient flow has none, and is IBP's


def _own(settings: Settings) -> dict[str, Any]:
    return {n.removeprefix(_PREFIX): v for n, v in settings.items() if n.startswith(_PREFIX)}


def _written(settings: Settings) -> dict[str, str]:
    """The objective's settings as JSON, in which 1, 1.0, true and "1" all differ."""
    return {n: json.dumps(v, ensure_ascii=False, sort_keys=True) for n, v in _own(settings).items()}


def _identity(settings: Settings) -> Hashable:
    return _name(settings), settings.get("objective_code"), frozenset(_written(settings).items())


def _order(settings: Settings) -> tuple[Any, ...]:
    """The built-in objectives in their usual order, and then users' by name."""
    name, own = _name(settings), _own(settings)
    place = list(METHODS).index(name) if name in METHODS else len(METHODS)
    values = [(key, sort_key(own[key])) for key in sorted(own)]
    return place, name, settings.get("objective_code") or "", values
