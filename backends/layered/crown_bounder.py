"""`bound="crown"`: the verifier's CROWN stage, in the backend's precision and with no proof."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ibpbench.backends.execution.interface import Examples
from ibpbench.backends.layered.linear_bounder import Ascent, LinearBounder, Proposal, Values
from ibpbench.backends.layered.model import LayeredBounder
from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.inputs import Inputs
from ibpbench.backends.network.perturbation import Perturbation

_ROWS_FOR_A_BOX = 64  # in a block: enough to share the cost of its lines


@dataclass(frozen=True)
class CrownBounder:
    """See `interface.Bounder`. The examples stay on the host, since bounding outweighs copying.

    Every bound is the better of CROWN's and IBP's, on the way and at the end.
    """

    linear: LinearBounder
    ibp: LayeredBounder
    perturbation: Perturbation

    def examples(self, x: Inputs, labels: NDArray[np.int64]) -> Examples:
        return Examples(x.floats(), labels)

    def bounds(self, lower: NDArray[Any], upper: NDArray[Any]) -> NDArray[Any]:
        rows, (low, high) = _both_ways(self.linear.graph.outputs), self.ibp.bounds(lower, upper)
        parts = [
            self._least(lower[some], upper[some], np.broadcast_to(rows, (count, *rows.shape)))
            for some, count in self._blocks(len(lower), len(rows))
        ]
        least, most = np.split(np.concatenate(parts), 2, axis=1)
        return np.stack([np.fmax(low, least), np.fmin(high, -most)])

    def margins(self, examples: Examples, radii: Sequence[float]) -> NDArray[Any]:
        outputs = self.linear.graph.outputs
        logits, parts = np.eye(max(2, outputs), outputs), []
        places = np.arange(len(logits) - 1)
        for some, _ in self._blocks(len(examples.y), len(places)):
            x, labels = examples.block(some)
            rows = logits[labels, None] - logits[places + (places >= labels[:, None])]
            boxes = [self.perturbation.at(eps).box(x) for eps in radii]
            parts.append(
                [np.fmax(self._least(*b, rows), self.ibp.box_margins(*b, labels)) for b in boxes]
            )
        return np.concatenate(parts, axis=1)

    def _blocks(self, count: int, rows: int) -> list[tuple[slice, int]]:
        size = max(1, self.linear.rows_at_a_time // max(rows, _ROWS_FOR_A_BOX))
        return [(some, some.stop - some.start) for some in blocks(count, size)]

    def _least(self, lower: Values, upper: Values, rows: Values) -> Values:
        """(n, k): lower bounds on `rows` (n, k, outputs) · outputs, over boxes (n, d)."""
        linear, boxes = self.linear, [(lower, upper)]
        members = np.arange(len(lower))[:, None]
        worthwhile = linear.worth_tightening
        if self.perturbation.is_ball:  # `interval` knows only its box
            worthwhile = {node.index for node in linear.nonlinear}
        for node in linear.graph.nodes:
            if node.index in worthwhile:
                low, high = (ends.copy() for ends in boxes[node.sources[0]])
                for units, found in linear.bound_unstable(boxes.__getitem__, node):
                    least, most = np.split(self._over_the_set(found, upper - lower), 2, axis=1)
                    low[members, units] = np.fmax(low[members, units], least)
                    high[members, units] = np.fmin(high[members, units], -most)
                boxes[node.sources[0]] = low, np.maximum(low, high)
            boxes.append(linear.interval(node, [boxes[source] for source in node.sources]))
        parts = []
        for some in blocks(rows.shape[1], max(1, linear.rows_at_a_time // len(lower))):
            block, last = rows[:, some, None], linear.graph.last
            found = linear.propose(boxes.__getitem__, last, block, 0 * block[..., 0], Ascent())
            parts.append(self._over_the_set(found, upper - lower))
        return np.concatenate(parts, axis=1)

    def _over_the_set(self, found: Proposal, widths: Values) -> Values:
        """The bounds that were `found` over boxes, or those over the balls inscribed in them."""
        if not self.perturbation.is_ball:
            return found.bounds
        moves = np.abs(found.on_input) * widths[:, None] / 2
        return found.bounds + moves.sum(axis=2) - np.linalg.norm(moves, axis=2)


def _both_ways(count: int) -> Values:
    """(2 count, count): the identity above its negative, as a view of one short vector."""
    diagonals = np.zeros(3 * count - 1)
    diagonals[[count - 1, 2 * count - 1]] = -1, 1
    return sliding_window_view(diagonals, count)[::-1]
