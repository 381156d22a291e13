"""A JAX array as a `Chain`, whose axes are only moved once a layer needs that.

Flax keeps the channels last, and `vmap` puts the batch anywhere. Following each such move would
part a convolution from its bias, and put two permutations around it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.network.layers import Shape, Upsample
from ibpbench.suite.formats.onnx.chain import Chain


class Held(NamedTuple):
    """An array of `shape`, for a batch of one. `chain` has its axes longer than 1 in `order`."""

    chain: Chain
    shape: Shape
    order: list[int]

    def laid(self, axes: Iterable[int], shape: Shape) -> Chain:
        """The chain, with the array transposed to `axes` and then reshaped to `shape`."""
        places, order = long_axes(self.chain.shape), list(range(len(self.chain.shape)))
        for place, axis in zip(places, long_axes(self.shape, axes), strict=True):
            order[place] = places[self.order.index(axis)]
        self.chain.transpose(order)
        self.chain.reshape(shape)
        return self.chain

    def plain(self) -> Chain:
        """The chain in the array's own shape, with a batch axis before it if it has none there."""
        shape = self.shape if self.shape[:1] == (1,) else (1, *self.shape)
        return self.laid(range(len(self.shape)), shape)

    def reshaped(self, shape: Shape) -> "Held":
        """The same values in the same order, as an array of `shape`."""
        old, new = long_axes(self.shape), long_axes(shape)
        if sides(self.shape, old) == sides(shape, new):
            return Held(self.chain, shape, [new[old.index(axis)] for axis in self.order])
        return held(self.laid(old, (1, *(sides(shape, new) or [1]))), shape)

    def repeated(self, shape: Shape) -> "Held":
        """The array, broadcast to a `shape` with as many axes."""
        if shape == self.shape:
            return self
        axis = next(axis for axis, side in enumerate(shape) if side != self.shape[axis])
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        chain = self.laid(range(len(shape)), (1, math.prod(before), 1, math.prod(after)))
        chain.add_shaped(Upsample((1, shape[axis], 1)))
        return held(chain, (*before, shape[axis], *after)).repeated(shape)

    def aligned(self, constant: NDArray[Any]) -> NDArray[Any]:
        """`constant`, broadcast against the array, in the shape of the chain."""
        whole = np.broadcast_to(constant, self.shape)
        return np.moveaxis(whole, self.order, range(len(self.order))).reshape(self.chain.shape)


def held(chain: Chain, shape: Shape, axes: Iterable[int] | None = None) -> Held:
    """An array of `shape`, whose values are in the order of `chain` once transposed to `axes`."""
    order = long_axes(shape, axes)
    if sides(chain.shape, long_axes(chain.shape)) != sides(shape, order):
        chain.reshape((1, *sides(shape, order)))
    return Held(chain, shape, order)


def long_axes(shape: Shape, axes: Iterable[int] | None = None) -> list[int]:
    """Those of `axes`, by default all, that are longer than 1."""
    return [axis for axis in (range(len(shape)) if axes is None else axes) if shape[axis] > 1]


def other_axes(shape: Shape, axes: Sequence[int]) -> list[int]:
    """The axes of `shape` that are not among `axes`."""
    return [axis for axis in range(len(shape)) if axis not in axes]


def sides(shape: Shape, axes: Iterable[int]) -> Shape:
    """The lengths of `axes`."""
    return tuple(shape[axis] for axis in axes)
