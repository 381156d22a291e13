"""Proving robustness with rounding accounted for, and refuting it by attack."""
