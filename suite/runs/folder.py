"""A folder of runs, as a sweep writes it. Any number of sweeps may share one."""

from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from ibpbench.suite.runs.encoding import DamagedError
from ibpbench.suite.runs.record import RunRecord
from ibpbench.suite.runs.store import LOCKS, SUFFIX, read_record, write_record
from ibpbench.suite.runs.weights import WeightFiles


@dataclass(frozen=True)
class RunFolder:
    """KEY.run.json is a run's result, and weights/KEY holds its large files."""

    path: Path

    def weights(self, key: str) -> WeightFiles:
        """The large files of a run."""
        return WeightFiles(self.path / "weights" / key)

    def result(self, key: str) -> Path:
        """The file of a run's record."""
        return self.path / f"{key}{SUFFIX}"

    def record(self, key: str) -> RunRecord | None:
        """The saved result of a run, if there is one. Raises DamagedError."""
        path = self.result(key)
        record = read_record(path) if path.exists() else None
        if record and record.key != key:  # a file copied or renamed by hand
            raise DamagedError(path, f"it holds {record.key}")
        return record

    def save(self, record: RunRecord) -> None:
        """Save a result, and only then drop the checkpoint that it makes needless."""
        write_record(record, self.path)
        files = self.weights(record.key)
        if record.status != "failed":
            files.checkpoint.unlink(missing_ok=True)
        files.tidy()

    def claim(self, key: str) -> BaseFileLock | None:
        """Acquire and return the lock of a run, or return None if another sweep holds it.

        The system releases it when its process dies, so a killed sweep leaves no run locked.
        """
        lock = FileLock(self.path / LOCKS / key)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return None
        return lock
