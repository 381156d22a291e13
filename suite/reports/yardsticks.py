"""Words for the training error that gave runs their status, which depends on their objective."""

from collections.abc import Iterable

from ibpbench.suite.reports.groups import Group
from ibpbench.suite.reports.settings import bound_title, training_label

CLEAN = "clean"
LEGEND = (
    "judged on train: each run's status and time to 0% follow what it was trained for. That is a "
    "bound where the bound itself is trained, and otherwise a brief attack, which proves nothing."
)


def judged_by(group: Group) -> str:
    """Such as "IBP" or "attack". At ε = 0 they all give the clean error, so it is "clean"."""
    return bound_title(group.settings["objective"].yardstick) if group.settings["eps"] else CLEAN


def all_judged_by(groups: Iterable[Group]) -> list[str]:
    """Each yardstick among `groups`, once. The clean error fits any, and alone counts as IBP's."""
    return [by for by in dict.fromkeys(map(judged_by, groups)) if by != CLEAN] or ["IBP"]


def label_among(group: Group, groups: Iterable[Group]) -> str:
    """The training of `group`, and its yardstick if `groups` have several."""
    label, by = training_label(group.settings), judged_by(group)
    return f"{label}, judged by {by}" if by != CLEAN and len(all_judged_by(groups)) > 1 else label


def only_by_ibp(groups: Iterable[Group]) -> bool:
    """Whether every group's own training error is the IBP-certified one."""
    return all_judged_by(groups) == ["IBP"]


def error_name(groups: Iterable[Group]) -> str:
    """What the own training error of `groups` is called, as on an axis."""
    first, *others = all_judged_by(groups)
    if others:
        return "own training error"
    return (
        "training error under attack" if first == "attack" else f"{first}-certified training error"
    )
