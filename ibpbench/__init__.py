"""Certified robust training with interval bound propagation, on PyTorch and JAX."""

__version__ = "0.1.0"
