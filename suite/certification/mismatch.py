"""Noticing that a model and its data do not fit each other."""

from ibpbench.backends.interface import Backend
from ibpbench.backends.networks import Net
from ibpbench.datasets.dataset import Dataset
from ibpbench.suite.certification.expectations import Expectations, near_chance_warning
from ibpbench.suite.evaluation import error_rate, inputs_of, labels_for


def mismatch_warning(net: Net, data: Dataset, stated: Expectations, backend: Backend) -> str | None:
    """`near_chance_warning`, for `net` and `data` as they were before `stated` was applied."""
    net, data = stated.applied(net, data)
    (clean,) = backend.rival_margins(net, inputs_of(data), labels_for(net, data), radii=[0.0])
    return near_chance_warning(error_rate(clean), data)
