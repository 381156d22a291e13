"""A board as tables: its rows, the settings that they won with, and the published results."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ibpbench.suite.leaderboard.boards import ELSEWHERE, Board, Row
from ibpbench.suite.radius import radius
from ibpbench.suite.render.table import Cell, Table, percent
from ibpbench.suite.reports import statistics
from ibpbench.suite.reports.query.groups import differing, flattened, partition
from ibpbench.suite.reports.query.settings import bound_title, frozen, phrase, radius_label
from ibpbench.suite.reports.tables.columns import ABSENT, Column
from ibpbench.suite.reports.tables.comparisons import bolded
from ibpbench.suite.reports.tables.quantities import error_quantity, quantity
from ibpbench.suite.sweep.spec.experiment import load_experiment, shipped_names
from ibpbench.suite.sweep.spec.track import NETWORK, track_of
from ibpbench.text import counted

_FIGURES = {"certified": "interval", "attack": "none", "clean": "none", "undecided": "none"}
_ABOUT = (
    "Accuracies are means over seeds, in real arithmetic. The true robust accuracy lies between "
    "the certified and the attack's, and the gap is undecided."
)
_PROOFS = (
    "Only the first seed keeps its proofs, which --recheck replays. If they hold, the figure is "
    "its certified accuracy, proved again from its weights. The other seeds, the training and the "
    "times are as each entry states them."
)
_UNRANKED = "A row that fails, or lacks a seed, comes last and is never bold."
_ELSEWHERE = f"A model {ELSEWHERE} had its own network and budget, and is never bold."


def title_of(board: Board) -> str:
    """The track's name, and how the board departs from a shipped track of that name."""
    name, protocol = str(board.track.name), board.track.protocol
    shipped = track_of(load_experiment(name)) if name in shipped_names() else None
    if shipped is None:
        return f"{name} (not a shipped track)"
    changed = [n for n in shipped.protocol | protocol if shipped.protocol.get(n) != protocol.get(n)]
    return f"Not {name}, since it differs in {', '.join(changed)}" if changed else name


def protocol_of(board: Board) -> str:
    """What the rows share, in words."""
    given, run = {n: frozen(v) for n, v in board.track.protocol.items()}, board.sample_run
    (score,), seeds = run.scores, board.track.protocol["seed"]
    limit = "no time limit" if score.timeout is None else f"{score.timeout:g} s for each"
    trained = (row.group.runs[0] for row in board.rows if not row.is_elsewhere)
    if len(names := {str(each.settings.get("model_name") or "") for each in trained} - {""}) == 1:
        given["model"] = names.pop()
    tuning = "none"
    if given.get("tune"):
        tuning = (
            f"{given.get('trials', 'any number of')} trials a method, judged by "
            f"{bound_title(str(given.get('tune_bound')))} on {given['tune']} held-out examples"
        )
    return (
        f"{given.get('data')} #{str(run.data.digest)[:8]} at {radius_label(score.eps)} "
        f"({phrase(given, ['norm', 'clip', 'eps_ratios', 'limit'])}). "
        f"Training: {phrase(given, NETWORK)}, {given.get('epochs')} epochs in batches of "
        f"{given.get('batch_size', 'all')}, {counted(len(seeds), 'seed')}. Tuning: {tuning}. "
        f"Verifier: {bound_title(score.bound)}, on {len(score.verdicts or ''):,} test examples, "
        f"with {limit}."
    )


def names_of(board: Board) -> dict[Row, str]:
    """Each row's method, with what tells it from others of that name in its folder."""
    names = {}
    for same in partition(board.rows, lambda row: (_method(row), row.folder)).values():
        groups = flattened([row.group for row in same])
        apart = differing(groups, ["training"])
        for row, group in zip(same, groups, strict=True):
            names[row] = ", ".join(filter(None, [_method(row), phrase(group.settings, apart)]))
    return names


def ranking(board: Board) -> Table:
    """The board's rows, with the most certified first."""
    rows, names = board.in_order(), names_of(board)
    groups = [row.group for row in rows]
    rivals = [row.group for row in rows if row.is_ranked and not row.is_elsewhere]
    columns, notes = [], [_ABOUT, statistics.INTERVAL]
    for kind, spread in _FIGURES.items():
        figure = error_quantity(board.metric(kind), accuracy=True)
        column = bolded(Column(kind, figure.column(groups, spread).cell), figure, rivals)
        columns.append(column)
        notes += column.notes
    notes += [statistics.ONE_SEED] * any(len(group.runs) == 1 for group in groups)
    trained = [row.group for row in rows if not row.is_elsewhere]
    seconds = quantity("seconds", groups).column(trained, "none")
    kinds = dict.fromkeys(str(run.environment.hardware) for g in groups for run in g.runs)
    marks = {kind: f"H{number}" for number, kind in enumerate(kinds, 1)}
    body = []
    for row in rows:
        used = dict.fromkeys(marks[str(run.environment.hardware)] for run in row.group.runs)
        cost = seconds.cell(row.group) if len(used) == 1 and not row.is_elsewhere else ABSENT
        figures = [column.cell(row.group) for column in columns]
        name = names[row] + " (FAILS)" * bool(row.faults)  # on a phone, `proofs` is out of view
        body.append([name, *figures, cost, " ".join(used), _proofs(row), row.entry])
    notes += [*seconds.notes, *(f"{mark}: {kind}." for kind, mark in marks.items()), _PROOFS]
    notes += [_ELSEWHERE] * (len(trained) < len(rows))
    notes += [_UNRANKED] * (not all(row.is_ranked for row in rows))
    notes += [line for row in rows for line in _remarks(row, names[row])]
    headers = ["method", *_FIGURES, seconds.header, "hardware", "proofs", "entry"]
    return Table(headers, body, notes=list(dict.fromkeys(notes)), labels=1)


def chosen_settings(board: Board) -> Table | None:
    """What tuning chose for each row, and from which range."""
    rows, names = [], names_of(board)
    for row in board.in_order():
        run = row.group.runs[0]
        for name, tried in run.tuning.ranges.items() if run.tuning else ():
            value = run.settings.get(name)
            chosen = f"{value:.3g}" if isinstance(value, float) else value
            rows.append([names[row], name.removeprefix("objective."), chosen, tried, row.entry])
    return Table(["method", "setting", "chosen", "range", "entry"], rows) if rows else None


def published(board: Board) -> Table | None:
    """Others' results for the board's data and radius, if there are any."""
    known = tomllib.loads(Path(__file__).with_name("published.toml").read_text("utf-8"))
    protocol, rows = board.track.protocol, list[list[Any]]()
    for each in known["settings"]:
        wanted = {"data": each["data"], "eps": radius(each["eps"]), "norm": "inf", "classes": None}
        if all(protocol.get(name) == value for name, value in wanted.items()):
            rows += [
                [m, f"{cert:.2f}%", f"{clean:.2f}%", by] for m, by, clean, cert in each["rows"]
            ]
    title = "Published for CNN7 at this radius, under other protocols, and not checked here."
    notes = [f"{source}: {known['sources'][source]}" for *_, source in rows]
    return Table(["method", "certified", "clean", "source"], rows, title, notes) if rows else None


def _method(row: Row) -> str:
    if row.is_elsewhere:
        return f"{row.group.runs[0].settings.get('name')} ({ELSEWHERE})"
    seeds, name = len(row.group.runs), str(row.group.settings["objective"])
    return name if seeds == row.seeds_wanted else f"{name} ({seeds} of {row.seeds_wanted} seeds)"


def _proofs(row: Row) -> Cell:
    if row.faults or not row.proved:
        return Cell("FAILS" if row.faults else "not checked")
    accuracy = 1 - row.proved[0].scores[0].certified_error
    if row.is_replayed:
        return Cell(f"holds: {percent(accuracy)}", {"": "holds", "certified": round(accuracy, 12)})
    return Cell("saved")


def _remarks(row: Row, name: str) -> Iterator[str]:
    for fault in row.faults:
        yield f"{name} ({row.entry}) fails: {fault.rstrip('.')}."
    if (tuning := row.group.runs[0].tuning) and tuning.edges:
        edges = ", ".join(edge.removeprefix("objective.") for edge in tuning.edges)
        yield f"{name} ({row.entry}) was tuned to an edge of its range, and may do better: {edges}."
