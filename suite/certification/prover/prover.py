"""Rigorous checks that IBP proves a claim on a box, and that a claim fails at a point."""

import copy
from fractions import Fraction
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.networks import Net
from ibpbench.suite.certification.prover.ball import Balls
from ibpbench.suite.certification.prover.claims import Claim, Indices
from ibpbench.suite.certification.prover.enclosure import Enclosure
from ibpbench.suite.certification.prover.exact import Fractions, exact_least, exact_outputs
from ibpbench.suite.certification.prover.rounding import Floats, floats_outside

Mask: TypeAlias = NDArray[np.bool_]

_NEAR = 1e-9  # a margin this close to 0, as a share of its bounds' size, is worth exact arithmetic


class Prover:
    """Decides `claim` for `net`, where rounding allows.

    An argument `cases` (n,) gives the claim's case for each box or point. A two-layer network's
    output weights a / √m are rounded, but all by one positive factor, which changes no sign.
    """

    def __init__(self, net: Net, claim: Claim) -> None:
        self.claim, self._net = claim, net.as_network()
        self._enclosure = Enclosure(self._net)

    def about(self, claim: Claim) -> Self:
        """A prover of another claim, which shares this one's copy of the network."""
        other = copy.copy(self)
        other.claim = claim
        return other

    def margins(
        self,
        lower: Floats,
        upper: Floats,
        cases: Indices,
        balls: Balls | None = None,
        *,
        as_run: bool = False,
    ) -> Floats:
        """(n, clauses): lower bounds on each clause's margin over the boxes (n, d), by IBP.

        A clause's margin is the greatest w · y - gap among its comparisons. Rounding errors are
        accounted for, so a positive bound proves the clause: over the reals, and with `as_run` for
        any run in the network's stored precision too. With `balls`, each box is cut to its ball.
        """
        claim, enclosure = self.claim, self._enclosure
        margins = np.empty((len(cases), claim.clauses))
        for rows in blocks(len(cases), claim.block_size):
            asked = lower[rows], upper[rows], claim, cases[rows], balls and balls.take(rows)
            least = enclosure.least_as_run(*asked) if as_run else enclosure.differences(*asked)[0]
            with np.errstate(over="ignore"):  # a difference of floats has the right sign
                margins[rows] = claim.best_of_clauses(least - claim.gap_above)
        return margins

    def nearly_proves(self, lower: Floats, upper: Floats, cases: Indices) -> Mask:
        """A mask (n,) of the boxes (n, d) on which `proves` may prove more than `margins` does."""
        least, most = self._enclosure.differences(lower, upper, self.claim, cases)
        return np.asarray(
            (self._is_near(least, most) & (least <= self.claim.gap_above)).any(axis=1)
        )

    def proves(self, lower: Fractions, upper: Fractions, case: int) -> Mask:
        """A mask (clauses,) of those that IBP proves on one box, whose corners are Fractions (d,).

        Unlike `margins`, it decides ties: on a small network, by IBP in exact arithmetic.
        """
        claim, (below, above) = self.claim, floats_outside(lower[None], upper[None])
        (least,), (most,) = self._enclosure.differences(below, above, claim, np.array([case]))
        holds = claim.holds_for(least)
        near = self._is_near(least, most)
        undecided = np.unique(claim.members[~holds[claim.members].any(axis=1)])
        if chosen := undecided[near[undecided]].tolist():
            opposites = [claim.opposite(case, comparison) for comparison in chosen]
            sums = [opposite.terms for opposite in opposites]
            if (exact := exact_least(self._net, lower, upper, sums)) is not None:
                holds[chosen] = [not c.admits(y) for c, y in zip(opposites, exact, strict=True)]
        return np.asarray(holds[claim.members].any(axis=1))

    def refutes(self, points: NDArray[Any], cases: Indices) -> Mask:
        """A mask (n,) of the `points` (n, d) that are proved to be counterexamples."""
        return self.fails_at(points, cases)[0]

    def fails_at(self, points: NDArray[Any], cases: Indices) -> tuple[Mask, Mask]:
        """Two masks (n,) of the `points` (n, d): where the claim surely fails, and where it may.

        It fails where every comparison of some clause does. The points are floats or Fractions.
        """
        surely, maybe = np.empty((2, len(cases)), bool)
        for rows in blocks(len(cases), self.claim.block_size):
            masks = self._failing_comparisons(points[rows], cases[rows])
            surely[rows], maybe[rows] = map(self.claim.breaks_a_clause, masks)
        return surely, maybe

    @np.errstate(over="ignore", invalid="ignore")
    def _is_near(self, least: Floats, most: Floats) -> Mask:
        return least + _NEAR * (1 + np.abs(least) + np.abs(most)) >= self.claim.gap_below

    def _failing_comparisons(self, points: NDArray[Any], cases: Indices) -> tuple[Mask, Mask]:
        claim = self.claim
        lower, upper = (
            floats_outside(points, points) if points.dtype == object else (points, points)
        )
        least, most = self._enclosure.differences(lower, upper, claim, cases)
        surely = np.where(claim.ties_hold, most < claim.gap_below, most <= claim.gap_below)
        maybe = ~claim.holds_for(least)
        too_close = np.flatnonzero(claim.breaks_a_clause(maybe) & ~claim.breaks_a_clause(surely))
        if too_close.size:
            for place, (outputs,) in exact_outputs(self._net, points[too_close]).items():
                row = too_close[place]
                for comparison in np.flatnonzero(maybe[row]).tolist():
                    opposite = claim.opposite(int(cases[row]), comparison)
                    products = (weight * outputs[index] for index, weight in opposite.terms)
                    surely[row, comparison] = opposite.admits(sum(products, Fraction(0)))
                maybe[row] = surely[row]
        return surely, maybe
