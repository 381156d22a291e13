"""Running tasks in this process."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ibpbench.suite.executor.interface import Answer, Choice, Context, Ended, OnProgress, Task
from ibpbench.suite.executor.worker import Worker


class SerialExecutor:
    """An `Executor` that runs one task at a time, during `collect`."""

    def __init__(self, data: object) -> None:
        self._worker = Worker(data)
        self._tasks: list[Task] = []

    def ask(
        self, question: Callable[[Worker[Any], Sequence[Choice]], Answer], choices: Sequence[Choice]
    ) -> Answer:
        return question(self._worker, choices)

    def has_room(self) -> bool:
        return not self._tasks

    def start(self, task: Task) -> None:
        self._tasks.append(task)

    def collect(self, on_progress: OnProgress) -> list[Ended]:
        if not self._tasks:
            return []
        key, function, folder = self._tasks.pop()
        try:
            return [Ended(key, function(self._worker, Context(folder, partial(on_progress, key))))]
        except Exception as error:  # whatever it is, the other tasks must go on
            return [Ended(key, error=error)]

    def close(self) -> None:
        self._tasks.clear()
