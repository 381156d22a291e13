"""CROWN's intermediate bounds: each unstable unit in turn, by the dual bound with CROWN's slopes.

There is nothing to search for, so the prover does this by itself.
"""

import math
from collections.abc import Generator, Iterator

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.network.activations import ReLU
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.dual_steps import DualSteps, Join, Sums
from ibpbench.suite.certification.prover.region import Region
from ibpbench.suite.certification.prover.rows import Rows

_FIRST_BLOCK = 8
_FEWEST_ROWS, _COEFFICIENTS = 48, 2**18  # in a block: enough for BLAS, and few for the cache
_MOST_COEFFICIENTS = 2**22
_BAND = 4  # rows of an image


def worth_narrowing(steps: DualSteps) -> list[int]:
    """The nonlinear nodes on whose input CROWN may improve IBP's bounds.

    It cannot if no other such node and at most one layer of weighted sums come first, since IBP
    is then exact. It is also not tried if no sum lies between the node and the one before.
    """

    def gains(index: int) -> bool:
        sums = others = 0
        while index := steps.source(index):
            is_sum = isinstance(step := steps[index], Join) and len(step.signs) > 1
            if index in steps.nonlinear and not sums:
                return False
            sums += is_sum or isinstance(step, Sums)
            others += is_sum or index in steps.nonlinear
        return sums + others > 1

    return [index for index in steps.nonlinear if gains(index)]


def narrow_all(region: Region) -> None:
    """`narrow` every node that is worth it, in order."""
    for index in worth_narrowing(region.steps):
        for _ in narrow(region, index):
            pass


def narrow(region: Region, index: int) -> Generator[None, None, None]:
    """Tighten the bounds on a nonlinear node's unstable inputs, pausing after each block of them.

    A caller that stops keeps the blocks so far, once it has closed the iterator.
    """
    steps = region.steps
    value = steps.source(index)
    wanted = steps.nonlinear[index].unstable(region.box(value))
    yield from narrow_units(region, value, wanted, -1)
    if isinstance(steps.graph.node(index).layer, ReLU):  # an inactive one needs no lower bound
        wanted &= region.box(value)[1] > 0
    yield from narrow_units(region, value, wanted, 1)


def narrow_units(
    region: Region, value: int, wanted: NDArray[np.bool_], sign: int
) -> Iterator[None]:
    """Likewise, for the lower bounds on sign · `value` at the units `wanted` (n, units)."""
    order = nearby_order(region.steps, value)
    units = order[np.argsort(~wanted[:, order], axis=1, kind="stable")]
    count, done, size = int(wanted.sum(axis=1).max()), 0, _FIRST_BLOCK
    bounds = np.full((len(units), count), -np.inf)
    positions = math.prod(region.steps.graph.shapes[value][1:])
    nearby = max(2 * _FIRST_BLOCK, 4 * count // positions)  # more would widen the block's patch
    try:
        while done < count:
            block = slice(done, min(done + size, count))
            bounds[:, block] = region.least(value, Rows.picking(units[:, block], sign), {})
            done, size = block.stop, min(4 * size, nearby, block_size(len(units) * region.widest))
            yield
    finally:
        entries = np.arange(len(units))[:, None], units[:, :count]
        bounds[~wanted[entries]] = -np.inf  # those only filled a block, and a replay may lack them
        if count:
            region.restrict(value, entries, *((bounds, np.inf) if sign > 0 else (-np.inf, -bounds)))


def nearby_order(steps: DualSteps, value: int) -> Indices:
    """The units of `value` position by position, so that a block's patches mostly coincide.

    The positions of an image go to and fro along bands of a few rows, which keeps a block compact.
    """
    channels, *sides = steps.graph.shapes[value]
    rows, columns = np.indices((math.prod(sides[:-1]), math.prod(sides[-1:]))).reshape(2, -1)
    bands = rows // _BAND
    positions = np.lexsort((rows, np.where(bands % 2, -columns, columns), bands))
    return np.arange(steps.sizes[value]).reshape(channels, -1).T[positions].ravel()


def block_size(coefficients: int) -> int:
    """How many rows to take at once, if each has so many `coefficients`."""
    most = max(1, _MOST_COEFFICIENTS // coefficients)
    return min(most, max(_FEWEST_ROWS, _COEFFICIENTS // coefficients))
