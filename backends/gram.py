"""Gram matrices, computed as the blocks of their lower triangle."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations_with_replacement
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ibpbench.backends.layers import Array
from ibpbench.backends.seam import Examples, Runtime

Neurons: TypeAlias = Sequence[tuple[Any, Array]]  # some tiles, each with its output signs
Block: TypeAlias = tuple[slice, slice, NDArray[Any]]  # rows, columns, entries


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

    Q = A ∘ (s ∘ X sign(W)ᵀ - (ε/2) k), where k counts each neuron's nonzero weights. H is a sum
    over the `groups` of neurons, and `spans` cuts up the examples. X Xᵀ is computed again for each
    group, so that the result is the only n × n array.
    """
    parts = [examples.block(rows) for rows in spans]
    signed = [part.x * part.y[:, None] for part in parts]

    def terms(neurons: Neurons) -> Iterator[Block]:
        factors = [kernels.gram_factors(neurons, part, eps or None) for part in parts]
        for j, i in combinations_with_replacement(range(len(spans)), 2):
            term = kernels.product(signed[i], signed[j])
            term *= kernels.product(factors[i][0], factors[j][0])
            if eps:
                half = kernels.product(factors[i][1], factors[j][0])
                other = half.T if i == j else kernels.product(factors[i][0], factors[j][1])
                term -= eps * (half + other)
            yield spans[i], spans[j], runtime.get(term / width)

    all_terms = chain.from_iterable(map(terms, groups))
    return symmetric_from_blocks(len(examples.y), runtime.dtype, all_terms)


def symmetric_from_blocks(
    count: int, dtype: DTypeLike, lower_triangle: Iterable[Block]
) -> NDArray[Any]:
    """The exactly symmetric (count, count) matrix whose lower triangle is these blocks' sum."""
    matrix = np.zeros((count, count), dtype)
    for rows, columns, block in lower_triangle:
        if rows == columns:
            matrix[rows, rows] += (block + block.T) / 2
        else:
            matrix[rows, columns] += block
            matrix[columns, rows] += block.T
    return matrix
