"""Matrix products and convolutions, at the precision that the runtime's scope has set."""

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.jit
def product(left: Array, right: Array) -> Array:
    """left rightᵀ, for `left` (n, k) and `right` (m, k)."""
    return left @ right.T


def gated_sums_on_tensor_cores(gates: Array, rows: Array) -> Array:
    """gates @ rows in float32, for boolean `gates` (t, n) and `rows` (n, d).

    The gates are 0 or 1, and a float32 is exactly the sum of three bfloat16s. So the tensor cores
    multiply without any rounding, and add up in float32. Unlike TF32, this drops no bit.
    """
    pieces = []
    for _ in range(3):
        # XLA may drop a conversion there and back, but it must keep this.
        pieces.append(lax.reduce_precision(rows, exponent_bits=8, mantissa_bits=7))
        rows = rows - pieces[-1]
    return jnp.dot(
        jnp.tile(gates, (1, 3)).astype(jnp.bfloat16),
        jnp.concatenate(pieces[::-1]).astype(jnp.bfloat16),
        precision=lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )
