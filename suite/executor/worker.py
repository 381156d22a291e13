"""One process that runs tasks: the data that they share, and its turn at the machine's GPUs."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from ibpbench.backends.backend import Backend
from ibpbench.backends.machine import cards
from ibpbench.backends.registry import get_backend

Data = TypeVar("Data")

cached_backend = functools.cache(get_backend)  # so that tasks share what has been compiled


class BackendChoice(Protocol):
    """The arguments of `get_backend` for a task."""

    @property
    def backend(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def dtype(self) -> str: ...


@dataclass(frozen=True)
class Worker(Generic[Data]):
    """The `data`, and this process's `rank` among the `workers` that share its machine.

    Dask kills a worker that holds more bytes than its `memory_limit`.
    """

    data: Data
    rank: int = 0
    workers: int = 1
    memory_limit: int | None = None

    def backend(self, choice: BackendChoice) -> Backend:
        """The chosen backend. Where any GPU will do, the workers take them in turn."""
        gpu = self.rank % self._gpus(choice)
        return cached_backend(choice.backend, f"cuda:{gpu}" if gpu else choice.device, choice.dtype)

    def sharers(self, choice: BackendChoice) -> int:
        """How many workers use the device that this one does."""
        gpus = self._gpus(choice)
        return len(range(self.rank % gpus, self.workers, gpus))

    def _gpus(self, choice: BackendChoice) -> int:
        if choice.device != "cuda" or self.workers == 1:
            return 1
        return max(1, cards.count())


def jax_variables(choices: Iterable[BackendChoice], rank: int) -> dict[str, str]:
    """The environment in which the worker of this `rank` opens only the GPUs that it will use.

    Left to itself, JAX takes memory on every GPU, even to work on the CPU.
    """
    devices = {choice.device for choice in choices if choice.backend == "jax"} - {"cpu"}
    if not (devices and (count := cards.count())):
        return {"JAX_PLATFORMS": "cpu"}
    gpus = {int(device.partition(":")[2] or rank) % count for device in devices}
    return {"JAX_CUDA_VISIBLE_DEVICES": ",".join(map(str, sorted(gpus)))}
