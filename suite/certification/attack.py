"""What sweeps import, until they use `verdicts.certifications`."""

from ibpbench.backends.inputs import Clip
from ibpbench.backends.interface import Backend
from ibpbench.backends.networks import Net
from ibpbench.backends.perturbation import Perturbation
from ibpbench.datasets.dataset import Dataset
from ibpbench.suite.certification.pgd import Effort
from ibpbench.suite.certification.problem import RobustnessProblem
from ibpbench.suite.certification.verdicts import certifications

__all__ = ["RobustnessProblem", "attack_error"]


def attack_error(
    net: Net, data: Dataset, *, eps: float, clip: Clip = None, backend: Backend, seed: int = 0
) -> float:
    """The share of examples that are misclassified, or have a confirmed counterexample."""
    (result,) = certifications(net, data, [Perturbation(eps, clip)], backend, Effort(seed=seed))
    return result.attack_error
