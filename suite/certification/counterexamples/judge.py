"""Deciding whether a claim fails at a point, however deep the network.

The prover's rounding bound grows with every layer, and past a dozen or so it settles nothing. So
the prover has the last word where it has one, and elsewhere the network is run.
"""

import copy
from dataclasses import replace
from enum import IntEnum
from functools import cache, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.backend import REFERENCE
from ibpbench.backends.layered.model import LayeredBounder
from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.networks import Net
from ibpbench.backends.registry import get_backend
from ibpbench.suite.certification.prover.claims import Claim, Indices
from ibpbench.suite.certification.prover.prover import Mask, Prover
from ibpbench.suite.certification.prover.rounding import Floats, limits_of

_SPARE = 16  # times the rounding error that one run shows, for runtimes that sum in another order


class Evidence(IntEnum):
    """How surely a claim fails at a point. Any but `NONE` makes the point a counterexample."""

    NONE = 0
    REAL = 1  # in real arithmetic, though rounding to the stored precision undoes the failure
    NARROW = 2  # proved, and it fails in float32 too, but by a tie or by little
    CLEAR = 3  # it fails in float32 and float64 by far more than they round, and no proof denies it


class Judge:
    """Judges points for the `claim` about `net`, with a `prover` and with the NumPy reference.

    Points are (n, d), as floats or Fractions, and `cases` (n,) gives the claim's case for each.
    """

    def __init__(self, net: Net, claim: Claim) -> None:
        self.prover, self.precision = Prover(net, claim), net.as_network().precision
        self._reference = cache(partial(_reference_in, net))

    def about(self, claim: Claim) -> Self:
        """A judge of another claim, which shares this one's copies of the network."""
        other = copy.copy(self)
        other.prover = self.prover.about(claim)
        return other

    def fails(self, points: Floats, cases: Indices) -> Mask:
        """(n,): whether the claim fails, by proof, or else when the network is run in float64."""
        fails, may_fail = self.prover.fails_at(points, cases)
        for rows in self._in_blocks(may_fail & ~fails):
            fails[rows] = self._breaks(self._run(points[rows], np.float64), cases[rows])
        return fails

    def evidence(self, points: NDArray[Any], cases: Indices) -> Indices:
        """(n,): the `Evidence` that each point is a counterexample."""
        proved, may_fail = self.prover.fails_at(points, cases)
        evidence = np.zeros(len(cases), np.int64)
        spacing = max(float(limits_of(self.precision).eps), float(np.finfo(np.float32).eps))
        for rows in self._in_blocks(may_fail):
            single, double = (self._run(points[rows], dtype) for dtype in (np.float32, np.float64))
            with np.errstate(all="ignore"):
                errors = _SPARE * (np.abs(single - double) + spacing * np.abs(double))
            evidence[rows] = np.select(
                [
                    self._breaks_clearly(double, errors, cases[rows]),
                    proved[rows] & self._breaks(single, cases[rows]),
                    proved[rows],
                ],
                [Evidence.CLEAR, Evidence.NARROW, Evidence.REAL],
            )
        return evidence

    @np.errstate(all="ignore")
    def _run(self, points: NDArray[Any], dtype: type) -> Floats:
        return self._reference(dtype).outputs(points.astype(np.float64)).astype(np.float64)

    @np.errstate(all="ignore")
    def _breaks(self, outputs: Floats, cases: Indices) -> Mask:
        """(n,): whether the `outputs` (n, outputs) break a clause. NaN meets no comparison."""
        claim = self.prover.claim
        return claim.breaks_a_clause(~claim.holds_for(claim.sides(outputs, cases)))

    @np.errstate(all="ignore")
    def _breaks_clearly(self, outputs: Floats, errors: Floats, cases: Indices) -> Mask:
        """(n,): whether all values within `errors` of the `outputs` break a clause, with no tie."""
        claim = self.prover.claim
        most = claim.sides(outputs, cases) + claim.side_errors(errors, cases)
        return claim.breaks_a_clause(most < claim.gap_below)

    def _in_blocks(self, chosen: Mask) -> list[Indices]:
        rows = np.flatnonzero(chosen)
        return [rows[block] for block in blocks(len(rows), self.prover.claim.block_size)]


def _reference_in(net: Net, dtype: type) -> LayeredBounder:
    loader = get_backend(REFERENCE).loader
    return replace(loader, runtime=loader.framework.runtime(None, np.dtype(dtype))).layered(net)
