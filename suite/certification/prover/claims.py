"""What is to be proved of a network's outputs, for a classifier or a VNN-LIB property."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ibpbench.suite.certification.prover.rounding import Floats, floats_around
from ibpbench.suite.formats.vnnlib.meaning import Comparison, Conjunction

Indices: TypeAlias = NDArray[np.int64]

MOST_MARGINS = 2**21  # the most that are held at once, for a block of boxes or points


class Claim(ABC):
    """A specification of a network's outputs y, as a conjunction of clauses.

    A *clause* holds where at least one of its comparisons does. Comparison k says that w · y > gap,
    or w · y ≥ gap if `ties_hold[k]`. The weights w may depend on a *case*, which for a classifier
    is the example's true class. A VNN-LIB property has only the case 0.

    Attributes:
        outputs: the length of y.
        members: (clauses, width), the indices of each clause's comparisons. A short clause repeats
            its last.
        gap_below, gap_above: (comparisons,), the floats on either side of each gap.
        ties_hold: (comparisons,), whether equality satisfies the comparison.
        is_difference: (comparisons,), whether w has at most two terms, each of them ±1.
    """

    outputs: int
    members: Indices
    gap_below: Floats
    gap_above: Floats
    ties_hold: NDArray[np.bool_]
    is_difference: NDArray[np.bool_]

    @staticmethod
    def of_classifier(outputs: int) -> "Claim":
        """The claim that the true class has a greater logit than each other class.

        The case is the true class, and there is a clause for each other class. A single output f
        stands for the logits (f, 0).
        """
        return _ClassWins(outputs)

    @staticmethod
    def denying(outputs: int, conjunctions: Sequence[Conjunction]) -> "Claim":
        """The claim that none of a property's `conjunctions` is true, with a clause for each."""
        return _Denial(outputs, conjunctions)

    @property
    def clauses(self) -> int:
        """How many clauses each case has."""
        return len(self.members)

    @property
    def width(self) -> int:
        """How many comparisons the longest clause has."""
        return self.members.shape[1]

    @property
    def block_size(self) -> int:
        """How many boxes or points to take at once, so that their margins need little memory."""
        return max(1, MOST_MARGINS // max(self.members.size, self.outputs))

    def linear(self, case: int, clauses: Indices) -> tuple[Floats, Floats]:
        """The weights (len(clauses), width, outputs) and the gaps (len(clauses), width).

        A weight is the float nearest to the true one, and a gap is rounded up. A clause holds
        where one of its comparisons has weights · y > gap, for the true weights.
        """
        members = self.members[clauses]
        weights = self.weights(np.full(members.size, case), members.ravel()).toarray()
        return weights.reshape(*members.shape, self.outputs), self.gap_above[members]

    def best_of_clauses(self, values: NDArray[Any]) -> NDArray[Any]:
        """(n, clauses): the greatest of each clause's `values` (n, comparisons)."""
        return values[:, self.members].max(axis=2)

    def holds_for(self, least: Floats) -> NDArray[np.bool_]:
        """(..., comparisons): which comparisons hold if their left sides are at `least` this."""
        return np.where(self.ties_hold, least >= self.gap_above, least > self.gap_above)

    def breaks_a_clause(self, fails: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """(n,): whether `fails` (n, comparisons) marks every comparison of some clause."""
        return np.asarray(~self.best_of_clauses(~fails).all(axis=1))

    @abstractmethod
    def weights(self, cases: Indices, comparisons: Indices) -> csr_array:
        """(n, outputs): the floats nearest to w, for n pairs of a case and a comparison."""

    @abstractmethod
    def sides(self, outputs: NDArray[Any], cases: Indices) -> NDArray[Any]:
        """The left sides w · y (n, comparisons) for `outputs` (n, outputs), rounded as usual."""

    @abstractmethod
    def side_errors(self, errors: Floats, cases: Indices) -> Floats:
        """|w| · e (n, comparisons): how far `errors` e (n, outputs) can move the left sides."""

    @abstractmethod
    def opposite(self, case: int, comparison: int) -> Comparison:
        """The exact condition under which one comparison fails."""


class _ClassWins(Claim):
    """Comparison k is with the k-th of the other classes. Nothing is stored for a case."""

    def __init__(self, outputs: int) -> None:
        rivals = max(1, outputs - 1)
        self.outputs, self.members = outputs, np.arange(rivals)[:, None]
        self.gap_below = self.gap_above = np.zeros(rivals)
        self.ties_hold, self.is_difference = np.zeros(rivals, bool), np.ones(rivals, bool)

    def weights(self, cases: Indices, comparisons: Indices) -> csr_array:
        count, places = len(cases), np.column_stack([cases, _rivals(cases, comparisons)]).ravel()
        entries = np.tile([1.0, -1.0], count), places, 2 * np.arange(count + 1)
        return csr_array(entries, (count, self.clauses + 1))[:, : self.outputs]

    def sides(self, outputs: NDArray[Any], cases: Indices) -> NDArray[Any]:
        return np.subtract(*self._own_and_rivals(outputs, cases))

    def side_errors(self, errors: Floats, cases: Indices) -> Floats:
        return np.add(*self._own_and_rivals(errors, cases))

    def _own_and_rivals(self, outputs: NDArray[Any], cases: Indices) -> tuple[Any, Any]:
        y, own = np.hstack([outputs, np.zeros_like(outputs[:, :1])]), cases[:, None]
        rivals = _rivals(own, self.members.T)
        return np.take_along_axis(y, own, axis=1), np.take_along_axis(y, rivals, axis=1)

    def opposite(self, case: int, comparison: int) -> Comparison:
        signs = sorted([(case, Fraction(1)), (_rivals(case, comparison), Fraction(-1))])
        return Comparison(tuple(signs[: self.outputs]), Fraction(0), strict=False)


def _rivals(cases: Any, comparisons: Any) -> Any:
    return comparisons + (comparisons >= cases)


class _Denial(Claim):
    """The claim of `Claim.denying`. A comparison that several clauses share is bounded once."""

    def __init__(self, outputs: int, conjunctions: Sequence[Conjunction]) -> None:
        numbers: dict[Comparison, int] = {}
        clauses = [[numbers.setdefault(c, len(numbers)) for c in each] for each in conjunctions]
        width = max(map(len, clauses))
        self.members = np.array([each + each[-1:] * (width - len(each)) for each in clauses])
        self.outputs, self._opposites = outputs, list(numbers)
        sums, gaps, strict = zip(*numbers, strict=True)
        self.gap_below, self.gap_above = floats_around(gaps)
        self.ties_hold = np.array(strict)
        self.is_difference = np.array(
            [len(terms) <= 2 and all(abs(weight) == 1 for _, weight in terms) for terms in sums]
        )
        places = np.array([place for terms in sums for place, _ in terms], np.int64)
        weights = np.array([float(weight) for terms in sums for _, weight in terms])
        starts = np.cumsum([0, *map(len, sums)])
        self._weights = csr_array((weights, places, starts), (len(sums), outputs))

    def weights(self, cases: Indices, comparisons: Indices) -> csr_array:
        return self._weights[comparisons]

    def sides(self, outputs: NDArray[Any], cases: Indices) -> NDArray[Any]:
        return (self._weights @ outputs.T).T

    def side_errors(self, errors: Floats, cases: Indices) -> Floats:
        return (abs(self._weights) @ errors.T).T

    def opposite(self, case: int, comparison: int) -> Comparison:
        return self._opposites[comparison]
