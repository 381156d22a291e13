"""The convergence theorem of Wang, Shi, Gu and Hsieh (2022), worked out for given data."""

from ibpbench.suite.theory.kernel import infinite_gram, lambda0

__all__ = ["infinite_gram", "lambda0"]
