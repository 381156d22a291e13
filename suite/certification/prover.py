"""The only source of verdicts: proofs that a claim holds on a box, or that it fails at a point."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.networks import Net
from ibpbench.suite.certification.claims import Claim, Indices
from ibpbench.suite.certification.enclosure import Enclosure
from ibpbench.suite.certification.exact import Fractions, exact_outputs, fractions
from ibpbench.suite.certification.rounding import Floats, floats_around

Mask: TypeAlias = NDArray[np.bool_]


class Prover:
    """Decides `claim` for `net`, where rounding allows. `cases` (n,) picks each row's case.

    A two-layer network's a / √m is rounded, but by one positive factor, which changes no sign.
    """

    def __init__(self, net: Net, claim: Claim) -> None:
        self.claim, self._net = claim, net.as_network()
        self._enclosure = Enclosure(self._net)
        self._gap_below, self._gap_above = floats_around(claim.gaps)

    def margins(self, lower: Floats, upper: Floats, cases: Indices) -> Floats:
        """(n, comparisons): IBP margins less their rounding error. A positive one is a proof."""
        least, _ = self._enclosure.differences(lower, upper, self.claim, cases)
        with np.errstate(over="ignore"):
            return least - self._gap_above  # a difference of floats has the right sign

    def refutes(self, points: NDArray[Any], cases: Indices) -> Mask:
        """(n,): whether the claim provably fails at `points` (n, d), of floats or of Decimals."""
        lower = upper = points
        if points.dtype == object:
            lower, upper = (ends.reshape(points.shape) for ends in floats_around(points.flat))
        least, most = self._enclosure.differences(lower, upper, self.claim, cases)
        fails = np.where(self.claim.ties_hold, most < self._gap_below, most <= self._gap_below)
        refuted = np.asarray(fails.any(axis=1))
        too_close = np.flatnonzero(~refuted & (least <= self._gap_above).any(axis=1))
        if too_close.size:
            for row, outputs in exact_outputs(self._net, points[too_close]).items():
                refuted[too_close[row]] = self._fails_exactly(outputs, cases[too_close[row], None])
        return refuted

    def _fails_exactly(self, outputs: Fractions, case: Indices) -> bool:
        margins = self.claim.differences(outputs, case) - fractions(np.array(self.claim.gaps))
        return bool(np.where(self.claim.ties_hold, margins < 0, margins <= 0).any())
