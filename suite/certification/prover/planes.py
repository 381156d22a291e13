"""Cutting planes: upper bounds on a ReLU that are linear in the input and in earlier units."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.activations import ReLU
from ibpbench.errors import InputError
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.dual_steps import DualSteps
from ibpbench.suite.certification.prover.outward import magnitude
from ibpbench.suite.certification.prover.rounding import Box, Floats
from ibpbench.suite.certification.prover.rows import Rows, require_indices
from ibpbench.suite.certification.prover.terms import Choice

MOST_ENTRIES = 2**22  # of one node's planes, since every later bound pays for them
_BLOCK = 32  # planes of nearby units, whose patches mostly coincide

# (rows by value, choices) → lower bounds (1, k) on their sums
Least: TypeAlias = Callable[[dict[int, Rows], Mapping[int, Choice]], Floats]


class Slopes(NamedTuple):
    """What a search proposes for some `units` of one node: a sparse row g for each.

    Row i has the next `counts[i]` of the `values`, on the outputs at those `places`.
    """

    units: Indices
    counts: Indices
    places: Indices
    values: NDArray[np.float16]

    def matrix(self, steps: DualSteps, index: int) -> csr_array:
        """(units, places before the node), once it is checked."""
        if index not in steps.nonlinear or not isinstance(steps.graph.node(index).layer, ReLU):
            raise InputError("a step has planes for a node that is no ReLU")
        require_indices("unit", self.units, steps.sizes[index])
        require_indices("count", self.counts, len(self.places) + 1)
        require_indices("place", self.places, steps.starts[index])
        is_whole = self.places.shape == self.values.shape == (self.counts.sum(),)
        if not (is_whole and len(np.unique(self.units)) == len(self.units) == len(self.counts)):
            raise InputError("a step does not have one row for each plane")
        if len(self.places) > MOST_ENTRIES:
            raise InputError(f"a step's planes have over {MOST_ENTRIES:,} entries")
        entries = self.values.astype(np.float64), self.places, np.append(0, self.counts.cumsum())
        matrix = csr_array(entries, (len(self.units), steps.starts[index]), copy=True)
        matrix.sum_duplicates()
        return matrix


class Planes:
    """Proved bounds y ≤ g·v + offset on the outputs y of some units of one ReLU node, in one box.

    Since y is 0 or z, the offset is the greater of the dual bounds on -g·v and on z - g·v. Those
    bound each unit that g names by its own box, even where g is 0. Only `offsets` may be infinite.
    """

    def __init__(
        self,
        steps: DualSteps,
        index: int,
        slopes: Slopes,
        box: Callable[[int], Box],
        least: Least,
    ) -> None:
        matrix, self.offsets = slopes.matrix(steps, index), np.empty(len(slopes.units))
        for block in blocks(len(slopes.units), _BLOCK):
            units, pending, choices = slopes.units[block], {}, {}
            for value, read, part in _by_value(steps, matrix[block]):
                pending[value] = Rows(read, np.tile(part.toarray(), 2)[:, None])
                if value in steps.nonlinear:
                    choices[value] = Choice(read, *np.zeros((2, len(read), 1, 2 * len(units))))
            signs, source = np.repeat([0.0, -1.0], len(units)), steps.source(index)
            on_z = Rows.picking(np.tile(units, 2)[None], signs)
            pending[source] = pending[source] + on_z if source in pending else on_z
            self.offsets[block] = -least(pending, choices).reshape(2, -1).min(axis=0)
        is_proved = np.isfinite(self.offsets)
        self._units, self._offsets = slopes.units[is_proved], self.offsets[is_proved]
        self._parts = list(_by_value(steps, matrix[is_proved]))
        sizes = (magnitude(box(value))[0, read] @ abs(part) for value, read, part in self._parts)
        self._sizes = sum(sizes, np.abs(self._offsets))

    def backward(self, rows: Rows, choice: Choice) -> tuple[Rows, list[tuple[int, Rows]], Floats]:
        """Add γ (y - g·v - offset) ≤ 0 to `rows`, where γ ≥ 0 is the chosen share of a negative μ.

        It returns the rows on this node, those on earlier values, and the tally, as a `Term` does.
        """
        assert choice.shares is not None
        units, planes, chosen = np.intersect1d(self._units, choice.units, True, return_indices=True)
        rows = rows.including(units)
        own, values = np.searchsorted(rows.units, units), rows.values.copy()
        gammas = np.zeros((len(self._units), values.shape[2]))
        gammas[planes] = np.fmax(-values[own, 0] * choice.shares[chosen, 0], 0)
        if not gammas.any():
            return rows, [], np.zeros((3, *values.shape[1:]))
        values[own, 0] += gammas[planes]
        parts = [(v, Rows(read, -(part @ gammas)[:, None])) for v, read, part in self._parts]
        constant, size = -self._offsets @ gammas, self._sizes @ gammas
        return Rows(rows.units, values), parts, np.stack([constant, size, 0 * size])[:, None]


def _by_value(steps: DualSteps, matrix: csr_array) -> Iterator[tuple[int, Indices, csr_array]]:
    """Each value that `matrix` names, with those units and the transpose (units, rows) on them."""
    transpose = matrix.T.tocsr()
    places = np.flatnonzero(np.diff(transpose.indptr))
    values = np.searchsorted(steps.starts, places, "right") - 1
    for value in np.unique(values).tolist():
        own = places[values == value]
        yield value, own - steps.starts[value], transpose[own]
