"""Old names, until their importers have moved to `suite.executor`."""

from ibpbench.suite.executor.worker import Worker, cached_backend
from ibpbench.suite.sweep.data import SweepData
from ibpbench.suite.sweep.environment import _probed

Station = Worker[SweepData]
_backend, _environment = cached_backend, _probed
