"""What a search proposes to the prover, and how the prover reads it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibpbench.errors import InputError
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.dual_steps import DualSteps
from ibpbench.suite.certification.prover.rounding import Box
from ibpbench.suite.certification.prover.rows import require_indices
from ibpbench.suite.certification.prover.terms import Choice


class Multipliers(NamedTuple):
    """The variables of k dual bounds. Any values give valid bounds.

    Attributes:
        columns: the ascending places of some units of nonlinear nodes. Others take CROWN's lines.
        mix: (k, width), the share of each comparison of a clause.
        slopes, betas: (k, columns), as in a `Choice`. So are any `shares`.
    """

    columns: Indices
    mix: NDArray[np.float32]
    slopes: NDArray[np.float16]
    betas: NDArray[np.float32]
    shares: NDArray[np.float16] | None = None

    @staticmethod
    def of_crown(count: int, width: int) -> "Multipliers":
        """Those of plain CROWN, with equal shares."""
        mix, none = np.ones((count, width), np.float32), np.zeros((count, 0), np.float32)
        return Multipliers(np.zeros(0, np.int64), mix, none.astype(np.float16), none)

    def take(self, rows: NDArray[Any] | slice) -> "Multipliers":
        shares = None if self.shares is None else self.shares[rows]
        return Multipliers(
            self.columns, self.mix[rows], self.slopes[rows], self.betas[rows], shares
        )

    def require_rows_for(self, *arrays: NDArray[Any]) -> None:
        """Refuse `arrays` that are not all (k,). Broadcasting would let one bound stand for two."""
        table = len(self.mix), len(self.columns)
        is_whole = self.mix.ndim == 2 and self.slopes.shape == self.betas.shape == table
        is_whole &= self.shares is None or self.shares.shape == table
        if not is_whole or any(array.shape != table[:1] for array in arrays):
            raise InputError("a step does not have one row of multipliers for each bound")

    def choices(
        self, steps: DualSteps, boxes: int = 1, box: Box | None = None
    ) -> dict[int, Choice]:
        """By node, for a region of one box, or of k `boxes`. The ends in `box` are (columns, k)."""
        choices = {}
        for index, span, units in by_node(steps, self.columns):

            def part(table: NDArray[Any], span: slice = span) -> NDArray[np.float64]:
                return (
                    table[span].astype(np.float64, "C").reshape(span.stop - span.start, boxes, -1)
                )

            own = box and (part(box[0]), part(box[1]))
            shares = None if self.shares is None else part(self.shares.T)
            choices[index] = Choice(units, part(self.slopes.T), part(self.betas.T), own, shares)
        return choices


def by_node(steps: DualSteps, columns: Indices) -> Iterator[tuple[int, slice, Indices]]:
    """Each nonlinear node that has some of the `columns`, with their span and their units."""
    require_indices("column", columns, steps.starts[-1])
    if (np.diff(columns) <= 0).any():
        raise InputError("a step's columns do not ascend")
    for index, (start, stop) in enumerate(pairwise(columns.searchsorted(steps.starts).tolist())):
        if start < stop:
            if index not in steps.nonlinear:
                raise InputError("a step has multipliers for a linear node")
            yield index, slice(start, stop), columns[start:stop] - steps.starts[index]
