"""What a task is, and what an executor does with it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from ibpbench.errors import UnavailableError
from ibpbench.suite.executor.worker import BackendChoice, Worker

Answer = TypeVar("Answer")
Choice = TypeVar("Choice", bound=BackendChoice)
OnProgress: TypeAlias = Callable[[str, float], None]  # with a task's key, and its share done


class Context(NamedTuple):
    """What a running task is given besides its worker.

    It keeps its files in `folder`, and gives `report` the share of its work that is done. It calls
    `checkpointed` whenever it could start again from those files. On a cluster that call does not
    return: the files are sent home, and the task starts again from them, on any worker.
    """

    folder: Path | None
    report: Callable[[float], None]
    checkpointed: Callable[[], None] = lambda: None


class Task(NamedTuple):
    """A `function` to call on some worker. It and its result must pickle.

    Its files, if it has any, lie directly in `folder`. That is on this machine, need not exist yet,
    and belongs to this task alone.
    """

    key: str
    function: Callable[[Worker[Any], Context], Any]
    folder: Path | None = None


class Ended(NamedTuple):
    """The `result` of a task, or the `error` that it ended with."""

    key: str
    result: Any = None
    error: Exception | None = None


class WorkerDiedError(UnavailableError):
    """A worker died under a task. The other tasks go on."""


class Executor(Protocol):
    """Runs tasks on workers that each hold a copy of some data. Use it from one thread."""

    def ask(
        self, question: Callable[[Worker[Any], Sequence[Choice]], Answer], choices: Sequence[Choice]
    ) -> Answer:
        """Return `question(worker, choices)` from one worker, while no task is running.

        There is a choice for each task that is to come. They decide how many local workers start,
        and which GPUs those may open. The others start only with their tasks, so a question can
        refuse work that would not fit before they take any memory.
        """

    def has_room(self) -> bool:
        """Whether it can take another task now."""

    def start(self, task: Task) -> None:
        """Take a task."""

    def collect(self, on_progress: OnProgress) -> list[Ended]:
        """Wait briefly for progress, and return the tasks that have ended."""

    def close(self) -> None:
        """Abandon what is still running. Nothing writes in a task's folder afterwards."""
