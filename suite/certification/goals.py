"""The input boxes of a VNN-LIB property as goals to prove, and exact witnesses inside them."""

from decimal import Decimal
from fractions import Fraction

import numpy as np

from ibpbench.backends.networks import Network
from ibpbench.suite.certification.claims import Claim, Indices
from ibpbench.suite.certification.judge import Judge
from ibpbench.suite.certification.pgd import Targets
from ibpbench.suite.certification.prover import Mask
from ibpbench.suite.certification.rounding import Floats, floats_outside
from ibpbench.suite.formats.vnnlib import Interval, Property
from ibpbench.suite.formats.vnnlib.writer import is_decimal

# A witness cannot lie on an end of its interval that is open or has no finite decimal. It is moved
# this fraction of the way from there to the centre.
_INWARDS = Fraction(1, 10**12)


class Goal:
    """One input box of a property, on which the claim of `prover` is to be proved.

    Attributes:
        lower, upper: (d,), the least box of floats that contains the exact one.
        margin: the least IBP margin of a clause, less its rounding error.
        clauses: the indices of the clauses that IBP does not prove.
    """

    def __init__(self, judge: Judge, box: tuple[Interval, ...]) -> None:
        prover, self._judge = judge.prover, judge
        self.prover, self._box, self._cases = prover, box, np.zeros(1, np.int64)
        lower, upper = np.array([(side.lower, side.upper) for side in box], object).T
        self.lower, self.upper = floats_outside(lower, upper)
        (margins,) = prover.margins(self.lower[None], self.upper[None], self._cases)
        self.margin = float(margins.min())
        proved = margins > 0
        self.clauses = np.flatnonzero(~(proved if proved.all() else prover.proves(lower, upper, 0)))

    @property
    def centre(self) -> Floats:
        """(d,): the middle of the box."""
        return self.lower / 2 + self.upper / 2

    def targets(self, clauses: Indices) -> Targets:
        """The box, for an attack on some `clauses`."""
        unproved = np.isin(np.arange(self.prover.claim.clauses), clauses)
        return Targets((self.lower[None], self.upper[None]), self._cases, unproved[None])

    def witness(self, point: Floats) -> tuple[Fraction, ...]:
        """`point` (d,) in short decimals, moved into the exact box that the property states."""
        return tuple(map(_printable, point.tolist(), self._box))

    def is_refuted_at(self, point: Floats) -> bool:
        """Whether the `witness` for `point` (d,) is provably a counterexample."""
        return bool(self._judge.evidence(np.array([self.witness(point)], object), self._cases)[0])

    def first_refuted(self, points: Floats) -> Floats | None:
        """The first of `points` (n, d) whose `witness` is a proved counterexample, or None."""
        return next(filter(self.is_refuted_at, points), None)

    def confirm(self, boxes: Indices, points: Floats) -> Mask:
        """(n,): `is_refuted_at` for each of `points` (n, d), in the form that an attack calls."""
        return np.array([self.is_refuted_at(point) for point in points], bool)


def goals_of(spec: Property, net: Network) -> list[Goal]:
    """A goal for each region. The property is unsatisfiable if all of them are proved."""
    claims = [Claim.denying(spec.outputs, region.conjunctions) for region in spec.regions]
    judge, boxes = Judge(net, claims[0]), (region.box for region in spec.regions)
    return [Goal(judge.about(claim), box) for claim, box in zip(claims, boxes, strict=True)]


def _printable(x: float, side: Interval) -> Fraction:
    """A value of `side` next to `x`. It is a decimal, unless `side` is too narrow for that."""
    if side.holds(value := _short_decimal(x)):
        return value
    end = min(max(value, side.lower), side.upper)
    if side.holds(end) and is_decimal(end):
        return end
    inner = end + _INWARDS * ((side.lower + side.upper) / 2 - end)
    return value if side.holds(value := _short_decimal(float(inner))) else inner


def _short_decimal(x: float) -> Fraction:
    return Fraction(*Decimal(repr(x)).as_integer_ratio())
