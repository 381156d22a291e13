"""The figures of a Gram matrix's spectrum. They are NaN for a run on its way to diverging."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.suite.theory.eigenvalues import least_eigenvalue, noise_floor, spectral_norm


def spectrum_figures(gram: NDArray[Any]) -> dict[str, float]:
    """The extreme eigenvalues of `gram` (n, n), and the size below which one means nothing."""
    floor, least, greatest = noise_floor(gram), np.nan, np.nan
    if _is_bounded(gram):
        precise = gram.astype(np.float64)
        greatest = spectral_norm(precise)
        least = least_eigenvalue(precise, floor)
    return {"lambda_min": least, "lambda_max": greatest, "noise_floor": floor}


def spectral_distance(first: NDArray[Any], second: NDArray[Any]) -> float:
    """‖first - second‖₂ for symmetric matrices: no eigenvalue differs by more (Weyl)."""
    difference = np.subtract(first, second, dtype=np.float64)
    return spectral_norm(difference) if _is_bounded(difference) else np.nan


def _is_bounded(matrix: NDArray[Any]) -> bool:
    """Whether the entries are finite, and too small for a row's sum to overflow in float64."""
    return bool(np.isfinite(len(matrix) * (float(matrix.max()) - min(float(matrix.min()), 0))))
