"""The convergence theorem of Wang, Shi, Gu and Hsieh (2022), worked out for given data."""

from ibpbench.suite.theory.assessment import assess, rescale
from ibpbench.suite.theory.kernel import infinite_gram, lambda0
from ibpbench.suite.theory.separation import separation_radius

__all__ = ["assess", "infinite_gram", "lambda0", "rescale", "separation_radius"]
