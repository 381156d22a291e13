"""The GPU's path, taken on the CPU.

Within `rehearsal()`, torch and JAX each see a card, so `get_backend(name, "cuda", dtype)` and
`ibpbench sweep --device cuda` go through the product's own GPU branches. The device "cpu" is
unaffected. The fixture `rehearsed` gives each framework's "cuda" backend in float64.

A fall back to the plain path raises `FallbackWarning`, unless a test expects it with
`pytest.warns`.
"""

import warnings
from contextlib import contextmanager

import pytest

from ibpbench.backends.execution.guard import FallbackWarning
from ibpbench.suite.executor import worker
from ibpbench.suite.sweep.worker import environment
from tests.rehearsal import jax_card, torch_card

CARD_BYTES = 80 * 10**9


@contextmanager
def rehearsal():
    """Everything is put back afterwards, so a backend from within must not be used outside."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        torch_card.install(patch, CARD_BYTES)
        jax_card.install(patch, CARD_BYTES)
        _forget_backends()
        try:
            yield
        finally:
            _forget_backends()


def _forget_backends():
    worker.cached_backend.cache_clear()
    environment._probed.cache_clear()
