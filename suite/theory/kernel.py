"""H∞, the Gram matrix of standard training at infinite width, and its least eigenvalue λ0."""

import numpy as np
from numpy.typing import ArrayLike

from ibpbench.backends.execution.footprint import gram_bytes
from ibpbench.backends.machine.memory import blocks, require_memory
from ibpbench.checks import finite_array
from ibpbench.errors import InputError
from ibpbench.suite.progress import progress_bar
from ibpbench.suite.theory.eigenvalues import least_eigenvalue, noise_floor
from ibpbench.suite.theory.inputs import Floats, flat_examples

_BLOCK_VALUES = 2**21  # in each temporary
_NEARLY_PARALLEL = 1 - 1e-4  # beyond this cosine, arccos loses more than two digits


def infinite_gram(x: ArrayLike, y: ArrayLike | None = None, *, progress: bool = False) -> Floats:
    """(n, n): H∞_ij = y_i y_j (x_i·x_j) (π - θ_ij) / 2π, for the angles θ between the examples.

    The labels `y` are ±1, and all +1 by default. They do not change the eigenvalues.
    """
    x = flat_examples(x)
    count = len(x)
    signs = np.ones(count) if y is None else finite_array("y", y)
    if signs.shape != (count,) or (np.abs(signs) != 1).any():
        raise InputError(f"y must hold +1 or -1 for each of the {count:,} examples")
    require_room_for_infinite_gram(x)
    norms = np.linalg.norm(x, axis=1)
    directions = x / np.where(norms > 0, norms, 1)[:, None]
    lengths, gram = signs * norms, np.empty((count, count))
    with progress_bar("H∞", count, " examples", shown=progress) as bar:
        for rows in blocks(count, max(1, _BLOCK_VALUES // count)):
            earlier = slice(rows.stop)
            block = _unit_kernel(directions[rows], directions[earlier])
            block *= np.outer(lengths[rows], lengths[earlier])
            block[:, rows] = (block[:, rows] + block[:, rows].T) / 2
            gram[rows, earlier], gram[earlier, rows] = block, block.T
            bar.update(len(block))
    return gram


def lambda0(x: ArrayLike, *, progress: bool = False) -> float:
    """λ0 = λ_min(H∞) for the examples `x` (n, d), or 0 if rounding cannot tell it from 0."""
    gram = infinite_gram(x, progress=progress)
    floor = noise_floor(gram)
    least = least_eigenvalue(gram, floor, progress=progress)
    return least if least > floor else 0.0


def require_room_for_infinite_gram(x: Floats) -> None:
    """Refuse examples (n, d) whose H∞ cannot fit."""
    needed = gram_bytes(len(x), "float64") + x.nbytes + 8 * 8 * _BLOCK_VALUES
    task = f"the Gram matrix H∞ of {len(x):,} examples"
    require_memory(needed, task, "take a subset with --limit N, or x[:N]")


def _unit_kernel(left: Floats, right: Floats) -> Floats:
    """cos θ (π - θ) / 2π between each unit vector of `left` and each of `right`."""
    cosines = (left @ right.T).clip(-1, 1)
    angles = np.arccos(cosines)
    rows, columns = np.nonzero(np.abs(cosines) > _NEARLY_PARALLEL)
    for part in blocks(len(rows), max(1, _BLOCK_VALUES // left.shape[1])):
        u, v = left[rows[part]], right[columns[part]]
        chords = np.linalg.norm(u - v, axis=1), np.linalg.norm(u + v, axis=1)
        angles[rows[part], columns[part]] = 2 * np.arctan2(*chords)
    return cosines * (np.pi - angles) / (2 * np.pi)
