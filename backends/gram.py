"""Gram matrices, computed as the blocks of their lower triangle."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ibpbench.backends.layers import Array
from ibpbench.backends.seam import Examples, Runtime

Neurons: TypeAlias = Sequence[tuple[Any, Array]]  # some tiles, each with its output signs


class GramKernels(Protocol):
    """What the two-layer network's Gram matrix needs of a framework."""

    def gram_factors(self, neurons: Neurons, examples: Examples, eps: Any) -> tuple[Array, ...]:
        """The gates A as floats, with a row for each example, and then Q unless ε is None."""

    def product(self, left: Array, right: Array) -> Array:
        """left rightᵀ."""


def two_layer_gram(
    kernels: GramKernels,
    runtime: Runtime,
    groups: Sequence[Neurons],
    width: int,
    examples: Examples,
    eps: float,
    spans: Sequence[slice],
) -> NDArray[Any]:
    """H = [(y yᵀ) ∘ (X Xᵀ) ∘ (A Aᵀ) - ε (Q Aᵀ + A Qᵀ)] / m, which needs no Jacobian.

    Q = A ∘ (s ∘ X sign(W)ᵀ - (ε/2) k), where k counts each neuron's nonzero weights. Both A Aᵀ and
    the bracket with Q are sums over the `groups` of neurons; `spans` cuts up the examples.
    """
    parts = [examples.block(rows) for rows in spans]
    pairs = [(i, j) for i in range(len(spans)) for j in range(i + 1)]
    overlap: dict[tuple[int, int], Array] = dict.fromkeys(pairs, 0)
    cross: dict[tuple[int, int], Array] = dict.fromkeys(pairs, 0)
    for neurons in groups:
        factors = [kernels.gram_factors(neurons, part, eps or None) for part in parts]
        for i, j in pairs:
            overlap[i, j] += kernels.product(factors[i][0], factors[j][0])
            if eps:
                half = kernels.product(factors[i][1], factors[j][0])
                other = half.T if i == j else kernels.product(factors[i][0], factors[j][1])
                cross[i, j] += half + other
        del factors  # before the next group's are made

    def lower_triangle() -> Iterator[tuple[slice, slice, NDArray[Any]]]:
        signed = [part.x * part.y[:, None] for part in parts]
        for i, j in pairs:
            inner = kernels.product(signed[i], signed[j])
            block = (inner * overlap.pop((i, j)) - eps * cross.pop((i, j))) / width
            yield spans[i], spans[j], runtime.get(block)

    return symmetric_from_blocks(len(examples.y), runtime.dtype, lower_triangle())


def symmetric_from_blocks(
    count: int, dtype: DTypeLike, lower_triangle: Iterable[tuple[slice, slice, NDArray[Any]]]
) -> NDArray[Any]:
    """The exactly symmetric (count, count) matrix with these (rows, columns, block) entries."""
    matrix = np.empty((count, count), dtype)
    for rows, columns, block in lower_triangle:
        if rows == columns:
            matrix[rows, rows] = (block + block.T) / 2
        else:
            matrix[rows, columns], matrix[columns, rows] = block, block.T
    return matrix
