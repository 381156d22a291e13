"""The extreme eigenvalues of Gram matrices, in float64 whatever computed the entries.

A large matrix is never decomposed in full. Lanczos iteration finds the eigenvalue of greatest
magnitude, and the same on the inverse finds the least.
"""

import math
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.suite.progress import progress_bar
from ibpbench.suite.theory.inputs import Floats

_DENSE_UP_TO = 256  # rows, for which all the eigenvalues are as quick to find as one
_ROUNDINGS = 8  # allowed for in an entry of a Gram matrix
_NORM_TOLERANCE = 1e-13  # relative
# As a share of the noise floor, and far below the tenth that is promised: an eigenvalue that has
# been missed adds to the residual only its distance times its share of the start vector, n^-1/2.
_LEAST_TOLERANCE = 1e-7


def noise_floor(gram: NDArray[Any]) -> float:
    """How far rounding can move an eigenvalue of `gram` (n, n), given its dtype.

    An entry is off by a few roundings of √(H_ii H_jj), and a matrix of such errors has at most the
    norm of as many roundings of the trace. The float64 eigenvalue solver adds √n more of its own.
    """
    entries = _ROUNDINGS * float(np.finfo(gram.dtype).eps)
    solver = math.sqrt(len(gram)) * math.ulp(1)
    return (entries + solver) * float(np.trace(gram, dtype=np.float64))


def spectral_norm(symmetric: Floats) -> float:
    """The greatest magnitude of an eigenvalue of `symmetric` (n, n), which is finite."""
    if len(symmetric) <= _DENSE_UP_TO:
        return float(np.abs(np.linalg.eigvalsh(symmetric)).max())
    return _dominant(symmetric.dot, len(symmetric), lambda value: _NORM_TOLERANCE * value)


def least_eigenvalue(gram: Floats, floor: float, *, progress: bool = False) -> float:
    """λ_min of `gram` (n, n) to within a tenth of its noise `floor`. It overwrites `gram`.

    The Cholesky factor of H + sI shows that λ_min > -s, and gives products with the inverse, whose
    greatest eigenvalue is 1 / (λ_min + s). With s at the floor, H may be singular.
    """
    if len(gram) <= _DENSE_UP_TO:
        return float(np.linalg.eigvalsh(gram)[0])
    if not gram.any(axis=1).all():  # an example with no gradient, as in most runs that collapse
        return 0.0
    from scipy.linalg.blas import dtrsv

    scale = float(max(gram.max(), -gram.min()))
    gram /= scale  # so that neither the inverse nor its square can overflow
    floor = max(floor / scale, math.ulp(1))
    with progress_bar("λ_min", None, " iterations", shown=progress) as bar:
        factor, shift = _shifted_cholesky(gram, floor)

        def solve(vector: Floats) -> Floats:
            bar.update()
            return dtrsv(factor, dtrsv(factor, vector, lower=True), lower=True, trans=True)

        greatest = _dominant(solve, len(gram), lambda value: _LEAST_TOLERANCE * floor * value**2)
    return scale * (1 / greatest - shift)


def _shifted_cholesky(symmetric: Floats, shift: float) -> tuple[Floats, float]:
    """The lower factor of `symmetric` + sI in its memory, and s: `shift`, or more if need be."""
    from scipy.linalg.lapack import dpotrf

    matrix = np.asfortranarray(symmetric.T)  # the same matrix in LAPACK's order, without a copy
    diagonal = matrix.diagonal().copy()
    while True:
        np.fill_diagonal(matrix, diagonal + shift)
        factor, failed = dpotrf(matrix, lower=True, clean=False, overwrite_a=True)
        if not failed:
            return factor, shift
        for column in range(len(matrix)):  # LAPACK has left the other triangle alone
            matrix[column:, column] = matrix[column, column:]
        shift *= 16


def _dominant(
    multiply: Callable[[Floats], Floats], size: int, tolerance: Callable[[float], float]
) -> float:
    """The greatest magnitude of an eigenvalue of a symmetric map, by Lanczos iteration.

    It stops once the residual, which bounds the distance to an eigenvalue, is within the
    `tolerance` for the value found. Library solvers take only a fixed relative tolerance, which
    is either too loose for a clear eigenvalue or out of reach in a cluster of rounding errors.
    """
    from scipy.linalg import eigh_tridiagonal, norm

    start = np.random.default_rng(0).standard_normal(size)
    basis = (start / norm(start))[None]
    diagonal: list[float] = []  # of the map in that basis, where it is tridiagonal
    beside: list[float] = []
    for step in count(1):
        vector = multiply(basis[-1])
        diagonal.append(basis[-1] @ vector)
        for _ in range(2):  # once leaves it short of orthogonal
            vector -= (basis @ vector) @ basis
        values, vectors = eigh_tridiagonal(diagonal, beside)
        index, length = np.abs(values).argmax(), norm(vector)
        value = abs(float(values[index]))
        if step == size or length * abs(vectors[-1, index]) <= tolerance(value):
            break
        beside.append(length)
        basis = np.vstack([basis, vector / length])
    return value
