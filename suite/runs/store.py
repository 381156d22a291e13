"""The results in a folder of runs: one small file each, which is all that a report needs."""

import warnings
from pathlib import Path

from ibpbench.errors import InputError
from ibpbench.suite.files import replacing
from ibpbench.suite.formats.native import NewerFormatError
from ibpbench.suite.runs.encoding import MALFORMED, DamagedError, decode, encode
from ibpbench.suite.runs.record import RunRecord

SUFFIX = ".run.json"
LOCKS = ".locks"  # a sweep makes this folder as its first run starts


def write_record(record: RunRecord, folder: Path) -> Path:
    """Save `record` as KEY.run.json. An interruption leaves the old file or the new one."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{record.key}{SUFFIX}"
    with replacing(path) as temporary:
        temporary.write_text(encode(record), encoding="utf-8")
    return path


def read_record(path: Path) -> RunRecord:
    """The record in one file. Raises DamagedError, or NewerFormatError."""
    try:
        return decode(path.read_bytes())
    except NewerFormatError as error:
        raise NewerFormatError(f"cannot read {path}: {error}") from None
    except MALFORMED as error:
        raise DamagedError(path, "it is cut short, was edited, or is not a saved run") from error


def read_records(folder: str | Path) -> list[RunRecord]:
    """Every run in `folder`, in the order of their keys. A damaged one is named and left out."""
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder: give one that `ibpbench sweep` wrote")
    records = []
    # Names that begin with a dot are half-written files, or metadata that an archiver added.
    for path in sorted(folder.glob(f"[!.]*{SUFFIX}")):
        try:
            records.append(read_record(path))
        except DamagedError as error:
            warnings.warn(f"{error}: left out; repeat the sweep to replace it", stacklevel=2)
    if not records and (folder / LOCKS).is_dir():
        raise InputError(f"{folder} holds no finished runs yet: wait for its sweep, or repeat it")
    if not records:
        below = min(folder.glob(f"*/[!.]*{SUFFIX}"), default=None)
        raise InputError(
            f"{folder} holds no saved runs: give a folder that `ibpbench sweep` wrote"
            + (f", such as {below.parent}" if below else "")
        )
    return records
