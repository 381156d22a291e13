"""VNN-COMP's instances.csv, whose lines are a model, a property and a time limit, with commas."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ibpbench.datasets.csv_table import text_rows
from ibpbench.datasets.split import text_lines
from ibpbench.errors import InputError
from ibpbench.suite.files import require_file

_LAYOUT = "a line is MODEL.onnx,PROPERTY.vnnlib,SECONDS"


@dataclass(frozen=True)
class Instance:
    """One `line` of a list, counted from 1. The files are named relative to the list's folder."""

    line: int
    model: str
    property: str
    timeout: float | None  # seconds; None where the line gives none


def read_instances(path: Path) -> list[Instance]:
    """The instances in a list, which may have none.

    Lines that begin with # are skipped, and so is a header: a first row with no point or digit.
    """
    require_file(path)
    lines = ("" if line.lstrip().startswith("#") else line for line in text_lines(path))
    try:
        rows = list(text_rows(lines, ","))
        if rows and not re.search(r"[.\d]", "".join(rows[0][1])):
            del rows[0]
        return [_instance(line, cells) for line, cells in rows]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _instance(line: int, cells: list[str]) -> Instance:
    if len(cells) not in (2, 3) or not all(cells):
        raise InputError(f"line {line} reads {','.join(cells)[:200]!r}, but {_LAYOUT}")
    return Instance(line, cells[0], cells[1], _seconds(line, cells[2]) if cells[2:] else None)


def _seconds(line: int, text: str) -> float:
    with suppress(ValueError):
        if (seconds := float(text)) > 0:
            return seconds
    raise InputError(f"line {line}: {text[:200]!r} is no positive number of seconds: {_LAYOUT}")
