"""Each node's term of the Lagrangian dual bound, in float64. It is valid for any multipliers.

Given coefficients μ on its output y, a term gives coefficients λ on its input z and a constant,
such that μ·y ≥ λ·z + constant for every z in the input's box. That holds up to a rounding error,
which is at most a small multiple of the term's *size*, a bound on the sum of the magnitudes of its
products. docs/proofs.md derives the multiple: change both together.
"""

from typing import Any, NamedTuple

import numpy as np

from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.dual_steps import DualStep, Join, Pointwise, Sums
from ibpbench.suite.certification.prover.outward import guarded, magnitude
from ibpbench.suite.certification.prover.polygons import Bilinear, paired_mean
from ibpbench.suite.certification.prover.rounding import FLOOR, Box, Floats
from ibpbench.suite.certification.prover.rows import Rows, dot

OFFSET, LOSS, SIZE, ALLOWANCE = range(4)


class Choice(NamedTuple):
    """What a search proposes for some ascending `units` of a nonlinear node: λ = μ slope - β.

    `slopes` and `betas` are (len(units), n, k), and a slope of NaN stands for CROWN's. So are the
    corners of `box`, if each row has intervals of its own. They lie within the node's input's box.
    So are any `shares`: the part of a negative μ that takes the unit's cutting plane.
    """

    units: Indices
    slopes: Floats
    betas: Floats
    box: Box | None = None
    shares: Floats | None = None

    def take(self, rows: slice) -> "Choice":
        """That of some of the k rows, which have no `box`."""
        shares = None if self.shares is None else self.shares[..., rows]
        return Choice(self.units, self.slopes[..., rows], self.betas[..., rows], None, shares)


class Term:
    """A node's term on n boxes. Its `weights` are (4, n, units).

    μ costs OFFSET·μ - LOSS·|μ|, its size is SIZE·|μ|, and a run may lose ALLOWANCE·|μ| more.
    """

    def __init__(self, offset: Any, loss: Any, size: Floats, allowance: Floats | None) -> None:
        parts = offset, loss, size, 0 if allowance is None else allowance
        self.weights = np.stack(np.broadcast_arrays(*parts))

    def tally(self, rows: Rows) -> Floats:
        """(3, n, k): the constant, the size and the allowance of some `rows`."""
        return _tally(self.weights.take(rows.units, 2), rows.values, np.abs(rows.values))


class Lines(Term):
    """The term of a `Pointwise` node, which lies between two lines on each unit's interval.

    μ takes the lower line where it is positive and else the upper, so λ = μ `slope` + |μ| `tilt`.
    Those are (units, n).
    """

    def __init__(self, step: Pointwise, box: Box, allowance: Floats | None) -> None:
        self._step, self._box = step, box
        self._polygons = polygons = step.polygons(box)
        below, above = step.slopes(box, polygons)
        bottom, top = polygons.least(1, below), -polygons.least(-1, -above)
        self.slope, self.tilt = (below + above) / 2, (below - above) / 2
        self._most = magnitude(box)
        size = np.abs(polygons.y).max(axis=0) + polygons.error + FLOOR
        size += (magnitude((below, above)) + FLOOR) * self._most.T
        super().__init__((top + bottom).T / 2, (top - bottom).T / 2, size.T, allowance)

    def backward(self, rows: Rows, choice: Choice | None) -> tuple[Rows, Floats]:
        """λ, and the `tally`. The units of a `choice` take their multipliers from it."""
        rows = rows.including(choice.units) if choice else rows
        own_allowance: Any = None
        if isinstance(self._step, Bilinear):  # its halves are equal, and its lines hold in pairs
            rows = rows.including(self.partners(rows.units))
            own_allowance = self.tally(rows)[2]  # but each is disturbed by itself
            rows = Rows(rows.units, paired_mean(rows.values))
        units, values, sizes = rows.units, rows.values, np.abs(rows.values)
        weights = self.weights.take(units, 2)
        multipliers = values * self.slope.take(units, 0)[..., None]
        if (tilt := self.tilt.take(units, 0)[..., None]).any():
            multipliers += sizes * tilt
        if choice:
            chosen = np.searchsorted(units, choice.units)
            weights[OFFSET][:, chosen] = weights[LOSS][:, chosen] = 0
        tally = _tally(weights, values, sizes)
        if choice:
            # Whether a dead unit's μ is dropped depends on the other boxes, which a replay lacks.
            is_dead = ~self._polygons.y[:, choice.units, :, None].any(axis=0)
            on_output, is_crowns = values[chosen], np.isnan(choice.slopes) | is_dead
            own = np.where(is_crowns, multipliers[chosen], on_output * choice.slopes) - choice.betas
            multipliers[chosen] = own
            tally[:2] += self._at_corners(choice, on_output, own)
        if own_allowance is not None:
            tally[2] = own_allowance
        return Rows(units, multipliers), tally

    def partners(self, units: Indices) -> Indices:
        """For a product, the other factor of each of `units`, in ascending order."""
        return np.sort((units + len(self.slope) // 2) % len(self.slope))

    def _at_corners(self, choice: Choice, on_output: Floats, on_input: Floats) -> Floats:
        """(2, n, k): the constant of the chosen units, and what they add to the size."""
        units, polygons = choice.units, self._polygons.of(choice.units)
        if polygons.is_paired and not np.array_equal(units, self.partners(units)):
            return np.full((2, *on_input.shape[1:]), np.nan)
        least = polygons.least(on_output, on_input)
        (size,) = dot(self._most[None, :, units], np.abs(on_input))
        if choice.box:
            lower, upper = choice.box
            is_cut = (lower > polygons.z[0]) | (upper < polygons.z[-1])
            is_cut = paired_mean(is_cut.astype(float)) > 0 if polygons.is_paired else is_cut
            if (cut := is_cut.nonzero())[0].size:
                narrower = self._step.polygons((lower[cut][None], upper[cut][None]))
                least[cut] = narrower.least(on_output[cut][:, None], on_input[cut][:, None])[:, 0]
                np.add.at(size, cut[1:], 2 * np.abs(on_output[cut]) * narrower.error[:, 0])
        return np.stack([least.sum(axis=0), size])


def term_of(step: DualStep, boxes: list[Box], allowance: Floats | None) -> Term | None:
    """The term of a node whose sources lie in `boxes`, or None if it only reshapes one."""
    sizes = list(map(magnitude, boxes))
    if isinstance(step, Join):
        return Term(0, 0, sum(sizes[1:], sizes[0]), allowance) if len(boxes) > 1 else None
    if isinstance(step, Sums):
        reach = magnitude(guarded(step.rule, (-sizes[0], sizes[0])))
        return Term(step.bias, 0, reach, allowance)
    return Lines(step, boxes[0], allowance)


def term_of_input(box: Box) -> Term:
    """The least of λ·x on a box is λ·centre - |λ|·radius."""
    lower, upper = box[0] / 2, box[1] / 2
    return Term(upper + lower, upper - lower, magnitude(box) + FLOOR, None)


def _tally(weights: Floats, values: Floats, sizes: Floats) -> Floats:
    tally = dot(weights[LOSS:], sizes)
    tally[0] = dot(weights[:LOSS], values)[0] - tally[0]
    return tally
