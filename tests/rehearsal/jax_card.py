"""A card for JAX that is really the CPU, with a driver that answers for its memory."""

import jax

from ibpbench.backends.machine import cards


def install(patch, total_bytes):
    """Make JAX and the driver show one card, until `patch` is undone."""
    devices = jax.devices
    patch.setattr(jax, "devices", lambda kind=None: devices("cpu" if kind == "cuda" else kind))
    patch.setattr(type(devices("cpu")[0]), "compute_capability", "9.0", raising=False)
    patch.setattr(cards, "count", lambda: 1)
    patch.setattr(cards, "memory", lambda gpu: (total_bytes, total_bytes))
