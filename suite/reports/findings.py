"""Plain sentences about groups of one data set and method. Each is computed, or is not said.

The effect of ε, the ramp or the width is only ever read from rows that differ in nothing else.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from ibpbench.suite.reports import convergence
from ibpbench.suite.reports.columns import counted, span_of
from ibpbench.suite.reports.groups import Group, differing, partition, runs_of, split_by
from ibpbench.suite.reports.measures import error, first_zero, is_flow, is_sound
from ibpbench.suite.reports.settings import (
    TRAINING,
    ends_before_target,
    is_standard,
    phrase,
    shown,
    training_label,
)
from ibpbench.suite.reports.table import percent

_CERTIFIED = error("certified", "train")


def findings(groups: Sequence[Group]) -> list[str]:
    """What the table shows."""
    parts = (_convergence, _delay, _collapse, _ramp, _width, _best, _agreement)
    return [sentence for part in parts for sentence in part(groups)]


def _convergence(groups: Sequence[Group]) -> Iterator[str]:
    for standard, name in ((True, "Standard"), (False, "IBP")):
        chosen = [group for group in groups if is_standard(group.settings) == standard]
        if not (runs := runs_of(chosen)):
            continue
        converged = [run for run in runs if run.status == "converged"]
        text = f"{name} training converged in {len(converged)} of {counted(len(runs), 'run')}"
        if times := [time for run in converged if (time := first_zero(run)) is not None]:
            where = "" if standard else f" ({_radii(_ending(chosen, 'converged'))})"
            unit = "flow time" if is_flow(runs[0]) else "epoch"
            text += f"{where}, first reaching 0% at {unit} {span_of(times)}"
        if rest := [_CERTIFIED(run) or 0 for run in runs if run.status == "unfinished"]:
            text += f"; {len(rest)} ended unfinished, at {span_of(rest, percent)} certified error"
        yield text + "."


def _delay(groups: Sequence[Group]) -> Iterator[str]:
    verdicts: Counter[str] = Counter()
    for standard, *others in split_by(groups, differing(groups, TRAINING)):
        baseline = _time_to_zero(standard)
        if is_standard(standard.settings) and baseline is not None:
            rivals = [g for g in others if not is_standard(g.settings)]
            verdicts.update(
                _compare_times(g, baseline) for g in rivals if all(map(is_sound, g.runs))
            )
    if verdicts:
        counts = _joined([f"{word} in {counted(n, 'row')}" for word, n in sorted(verdicts.items())])
        yield f"Where standard training reached 0%, IBP on the same network {counts}."


def _time_to_zero(group: Group) -> float | None:
    """The mean, if every run got there."""
    reached = all(is_sound(run) and first_zero(run) is not None for run in group.runs)
    return group.mean(first_zero) if reached else None


def _compare_times(group: Group, baseline: float) -> str:
    time = _time_to_zero(group)
    if time is None:
        return "had not by the end" if group.mean(first_zero) is None else "did in only some runs"
    return "did so " + ("later" if time > baseline else "sooner" if time < baseline else "as soon")


def _collapse(groups: Sequence[Group]) -> Iterator[str]:
    trainings = [same for same in split_by(groups, TRAINING) if _ending(same, "collapsed")]
    parts = []
    for same in trainings:
        runs = runs_of(same)
        count = sum(run.status == "collapsed" for run in runs)
        parts.append(
            f"{training_label(same[0].settings)} in {count} of {counted(len(runs), 'run')}"
        )
    if parts:
        yield f"Training collapsed: {'; '.join(parts)}."


def _ramp(groups: Sequence[Group]) -> Iterator[str]:
    pairs = [
        (fixed, ramped)
        for fixed, *others in split_by(groups, differing(groups, ["ramp"]))
        if not fixed.settings.get("ramp") and set(fixed.statuses()) == {"collapsed"}
        for ramped in others
        if not ends_before_target(ramped.settings)  # it never met the radius that collapses
    ]
    rescued = [pair for pair in pairs if _trained(pair[1]) and _error(pair[1]) < _error(pair[0])]
    if not pairs:
        return
    text = f"Ramping ε avoided the collapse in {len(rescued)} of {counted(len(pairs), 'row')}"
    if rescued:
        sides = zip(*rescued, strict=True)
        before, after = (span_of([_error(group) for group in side], percent) for side in sides)
        text += f": certified training error {after}, in place of {before}"
    yield text + "."


def _width(groups: Sequence[Group]) -> Iterator[str]:
    """Compares each setting's own narrowest and widest network: a ragged grid must hide none."""
    sized = [g for g in groups if g.settings.get("width") and not is_standard(g.settings)]
    verdicts: Counter[str] = Counter()
    spans = set()
    for line in split_by(sized, differing(sized, ["width"])):
        line.sort(key=lambda group: group.settings["width"])
        narrow, wide = line[0], line[-1]
        if len(line) > 1 and _trained(narrow) and _trained(wide):
            change = _error(wide) - _error(narrow)
            verdicts["rose" if change > 0 else "fell" if change < 0 else "did not change"] += 1
            spans.add(f"width {narrow.settings['width']} to {wide.settings['width']}")
    if verdicts:
        span = spans.pop() if len(spans) == 1 else "each setting's least width to its greatest"
        counts = _joined([f"{word} in {count}" for word, count in verdicts.most_common()])
        yield (
            f"From {span}, certified training error {counts} of "
            f"{counted(verdicts.total(), 'IBP setting')} that did not collapse."
        )


def _best(groups: Sequence[Group]) -> Iterator[str]:
    split = convergence.held_out(groups)
    for eps in convergence.common_radii(groups)[-1:]:
        measure = error("certified", split, eps)
        scored = [(value, g) for g in groups if (value := g.mean(measure)) is not None]
        parts = []
        sides = partition(scored, lambda pair: is_standard(pair[1].settings))
        lows = [(min(value for value, _ in side), standard) for standard, side in sides.items()]
        for lowest, standard in sorted(lows):
            best = [group for value, group in sides[standard] if value == lowest]
            name = "standard training" if standard else "IBP"
            if len(best) == 1 and not standard:
                name = row_name(best[0], groups)
            parts.append(f"{percent(lowest)} ({name})")
        if parts:
            radius = shown("eps", eps)
            yield f"Lowest certified {split} error at ε={radius}: {', against '.join(parts)}."


def _agreement(groups: Sequence[Group]) -> Iterator[str]:
    errors = convergence.error_columns(groups)
    gaps = [gap for g in groups if (gap := convergence.backend_gap(g, errors)) is not None]
    seeds = (partition(group.runs, lambda run: run.settings["seed"]) for group in groups)
    matched = [runs for by_seed in seeds for runs in by_seed.values() if len(runs) > 1]
    if gaps:
        agreed = sum(len({run.status for run in runs}) == 1 for runs in matched)
        points = percent(max(gaps)).removesuffix("%")
        apart = f"differ by at most {points} points" if max(gaps) else "are identical"
        yield (
            f"The backends end with the same status in {agreed} of "
            f"{counted(len(matched), 'case')}, and their errors {apart}."
        )


def row_name(group: Group, groups: Sequence[Group]) -> str:
    """What tells `group` from the other `groups`."""
    rest = phrase(group.settings, differing(groups, TRAINING))
    return ", ".join(filter(None, [training_label(group.settings), rest]))


def _joined(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _trained(group: Group) -> bool:
    return set(group.statuses()) <= {"converged", "unfinished"}


def _ending(groups: Sequence[Group], status: str) -> list[Group]:
    return [group for group in groups if status in group.statuses()]


def _radii(groups: Sequence[Group]) -> str:
    radii = sorted({group.settings["eps"] for group in groups})
    return "ε=" + ", ".join(shown("eps", eps) for eps in radii)


def _error(group: Group) -> float:
    value = group.mean(_CERTIFIED)
    return float("nan") if value is None else value
