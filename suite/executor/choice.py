"""The executor that `workers` and `scheduler` ask for."""

from ibpbench.checks import whole_number
from ibpbench.errors import InputError
from ibpbench.suite.executor.cluster import ClusterExecutor
from ibpbench.suite.executor.interface import Executor
from ibpbench.suite.executor.serial import SerialExecutor


def executor_for(data: object, workers: int | None, scheduler: str | None) -> Executor:
    """A cluster, several processes or this one, whose workers hold `data`. The caller closes it."""
    if scheduler is not None and workers is not None:
        raise InputError("give workers or a scheduler, and not both")
    if scheduler is not None:
        return ClusterExecutor(data, scheduler)
    if workers is not None and whole_number("workers", workers) > 1:
        from ibpbench.suite.executor.processes import ProcessExecutor  # joblib is slow to import

        return ProcessExecutor(data, workers)
    return SerialExecutor(data)
