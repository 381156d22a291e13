"""Finding out what precision a device's products really have."""

import numpy as np

from ibpbench.backends.backend import Backend

_SIDE = 256  # large enough that a GPU would use its tensor cores if it were allowed to


def probe_precision(backend: Backend, *, tf32: bool = False) -> str:
    """Measure the precision of a matrix product, and return "float64", "float32" or "tf32".

    It multiplies numbers just above 1 by the identity, and sees which of their bits survive.
    """
    runtime = backend.runtime
    values = np.resize([1 + 2.0**-22, 1 + 2.0**-51], (_SIDE, _SIDE))
    with runtime.scope(tf32=tf32):
        product = np.array(
            runtime.get(runtime.put(values) @ runtime.put(np.eye(_SIDE))), np.float64
        )
    if np.array_equal(product, values):
        return "float64"
    return "float32" if np.array_equal(product, values.astype(np.float32)) else "tf32"
