"""Eigenvalues of Gram matrices, in float64 whatever computed the entries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.suite.theory.kernel import noise_floor


def spectrum_figures(gram: NDArray[Any]) -> dict[str, float]:
    """The extreme eigenvalues of `gram` (n, n), and the size below which one means nothing."""
    least, greatest = _extremes(gram.astype(np.float64, copy=False))
    return {"lambda_min": least, "lambda_max": greatest, "noise_floor": noise_floor(gram)}


def spectral_distance(first: NDArray[Any], second: NDArray[Any]) -> float:
    """‖first - second‖₂ for symmetric matrices: no eigenvalue differs by more (Weyl)."""
    return max(map(abs, _extremes(np.subtract(first, second, dtype=np.float64))))


def _extremes(symmetric: NDArray[np.float64]) -> tuple[float, float]:
    if not np.isfinite(symmetric).all():  # a run on its way to diverging
        return np.nan, np.nan
    eigenvalues = np.linalg.eigvalsh(symmetric)
    return float(eigenvalues[0]), float(eigenvalues[-1])
