"""One batch of boxes, taken through a network by IBP, and the bounds that follow from that."""

from typing import Literal, TypeAlias, get_args

from ibpbench.backends.bounds.ball import ball_intervals
from ibpbench.backends.bounds.crown_ibp import linear_spread
from ibpbench.backends.bounds.interval import interval, intervals
from ibpbench.backends.bounds.margins import centre_margins, difference_rows, interval_margins
from ibpbench.backends.compute.forward import apply, channels_last
from ibpbench.backends.compute.ops import Box, Ops
from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.head import as_logits, split_head
from ibpbench.backends.network.layers import Array

Bound: TypeAlias = Literal["ibp", "crown-ibp"]
BOUNDS: tuple[Bound, ...] = get_args(Bound)
AnyBound: TypeAlias = Literal[Bound, "crown"]


class Propagation:
    """IBP up to the last layer of `graph`, from a `box` whose corners are (n, *input_shape).

    The graph ends in a `Dense`, and its batch norms are folded. `boxes` has the box of each value
    before that layer, and `last` is the one that enters it. See `intervals` for `relu_shrink`.
    With `ball`, the inputs are those of the ℓ2 ball that is inscribed in `box`.
    """

    def __init__(
        self, ops: Ops, graph: Graph, box: Box, relu_shrink: float = 1.0, *, ball: bool = False
    ) -> None:
        self._ops, (self._body, self._head) = ops, split_head(graph)
        first = channels_last(ops, box[0]), channels_last(ops, box[1])
        if ball:
            self.boxes = list(ball_intervals(ops, self._body, first))
        else:
            self.boxes = list(intervals(ops, self._body, first, relu_shrink))
        self.last, self._ball = self.boxes[-1], ball

    def margins(self, labels: Array, bound: Bound) -> Array:
        """(n, rivals): lower bounds on logit[label] - logit[k]."""
        ops = self._ops
        head = as_logits(self._head, ops.concatenate)
        if bound == "ibp":
            return interval_margins(ops, head, self.last, labels)
        spread = self.linear_spread(difference_rows(ops, head, labels))
        return centre_margins(ops, head, self.last, labels) - spread

    def output_bounds(self, bound: Bound) -> Box:
        """Lower and upper bounds on the outputs, each (n, outputs)."""
        ops, head, (lower, upper) = self._ops, self._head, self.last
        if bound == "ibp":
            return interval(ops, head, self.last)
        centre = apply(ops, head, (upper + lower) / 2)
        rows = head.weight[None] + ops.full((len(centre), 1, 1), 0.0, centre)
        return centre - self.linear_spread(rows), centre + self.linear_spread(-rows)

    def linear_spread(self, rows: Array) -> Array:
        """See `crown_ibp.linear_spread`, for `rows` on the value that enters the last layer."""
        return linear_spread(self._ops, self._body, self.boxes, rows, ball=self._ball)
