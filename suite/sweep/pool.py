"""Where a sweep's jobs are done: the interface, and the plain case of this process."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar

from ibpbench.suite.runs.folder import RunFolder
from ibpbench.suite.runs.record import RunRecord
from ibpbench.suite.sweep.data import SweepData
from ibpbench.suite.sweep.job import Job, perform
from ibpbench.suite.sweep.station import Station

Answer = TypeVar("Answer")
OnProgress: TypeAlias = Callable[[Job, float], None]  # with the share of the job that is done


class Pool(Protocol):
    """Does jobs, and leaves their checkpoints and weights in the sweep's folder."""

    def ask(self, question: Callable[[Station, Any], Answer], subject: Any) -> Answer:
        """`question(station, subject)`, from an idle process of the kind that will do the jobs."""

    def has_room(self) -> bool:
        """Whether it can take another job now."""

    def start(self, job: Job) -> None:
        """Take a job."""

    def collect(self, on_progress: OnProgress) -> list[RunRecord]:
        """Wait for news, and return the records of the jobs that have ended, well or not."""

    def close(self) -> None:
        """Abandon what is still running."""


class SerialPool:
    """One job at a time, in this process. See `Pool`."""

    def __init__(self, data: SweepData, folder: RunFolder) -> None:
        self._station, self._folder = Station(data), folder
        self._jobs: list[Job] = []

    def ask(self, question: Callable[[Station, Any], Answer], subject: Any) -> Answer:
        return question(self._station, subject)

    def has_room(self) -> bool:
        return not self._jobs

    def start(self, job: Job) -> None:
        self._jobs.append(job)

    def collect(self, on_progress: OnProgress) -> list[RunRecord]:
        job = self._jobs.pop()
        files = self._folder.weights(job.key)
        return [perform(job, self._station, files, lambda share: on_progress(job, share))]

    def close(self) -> None:
        """Nothing runs outside `collect`."""
