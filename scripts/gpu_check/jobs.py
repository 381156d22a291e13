"""What a stage is made of: jobs, which each run in a process of their own."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ibpbench.suite.cli.main import main

ROOT = Path(__file__).resolve().parents[2]

_Size = TypeVar("_Size")


@dataclass(frozen=True)
class Setup:
    """What every job is told. `scratch` is an empty folder, whose saved runs are kept."""

    backends: Sequence[str]
    scratch: Path
    rehearsal: bool

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    def size(self, full: _Size, *, tiny: _Size) -> _Size:
        return tiny if self.rehearsal else full

    def share_of_cores(self) -> int:
        """The number of workers for a job that runs beside one for each other backend."""
        return self.size(max(1, len(os.sched_getaffinity(0)) // len(self.backends)), tiny=1)


@dataclass(frozen=True)
class Job:
    """`run` prints what it finds, and fails by raising. `environment` is set before it starts."""

    name: str
    run: Callable[[], object]
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """A stage's jobs. They run `together`, or else in turn, each for its `share` of the time."""

    jobs: Sequence[Job]
    together: bool = False
    share: float = 1.0


def ibpbench(flags: str, *words: str | Path) -> None:
    """Run a command in this process, with `words` after its `flags`. A failure is raised."""
    command = [*flags.split(), *map(str, words)]
    print("$ ibpbench", shlex.join(command))
    if status := main(command):
        raise SystemExit(f"ibpbench exited with status {status}")
