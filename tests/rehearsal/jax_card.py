"""A card for JAX that is really the CPU, with a driver that answers for its memory."""

import jax

from ibpbench.backends import cards
from ibpbench.backends.jax import loops

# The CPU's machine code says nothing of a card's, and optimising it is most of what a test costs.
_QUICKLY_COMPILED_SCAN = jax.jit(
    loops.scan_steps,
    static_argnames="step",
    donate_argnames="state",
    compiler_options={"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False},
)


def install(patch, total_bytes):
    """Make JAX and the driver show one card, until `patch` is undone."""
    devices = jax.devices
    patch.setattr(jax, "devices", lambda kind=None: devices("cpu" if kind == "cuda" else kind))
    patch.setattr(loops, "scan_steps", _QUICKLY_COMPILED_SCAN)
    patch.setattr(cards, "count", lambda: 1)
    patch.setattr(cards, "memory", lambda gpu: (total_bytes, total_bytes))
