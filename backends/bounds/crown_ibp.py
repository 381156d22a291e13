"""CROWN-IBP: one backward pass of linear bounds, with IBP's boxes as the intermediate bounds.

Each value's anchor is the centre c of its box, so a linear function of z is kept as
A (z - c) + constant. At the input, A (x - c) is at least -|A| r for the radius r.
"""

from collections.abc import Sequence

from ibpbench.backends.bounds.ball import ball_spread
from ibpbench.backends.bounds.linear import backward, box_spread, dot, on_inputs
from ibpbench.backends.bounds.lines import lines_around
from ibpbench.backends.compute.forward import apply
from ibpbench.backends.compute.ops import Box, Ops
from ibpbench.backends.network.activations import Rectifier
from ibpbench.backends.network.graph import Graph, Node
from ibpbench.backends.network.layers import Array


def linear_spread(
    ops: Ops, graph: Graph, boxes: Sequence[Box], rows: Array, *, ball: bool = False
) -> Array:
    """The amounts s (n, k) for which `rows` · (z - c) ≥ -s for every input in the first box.

    z is the output of `graph`, `rows` is (n, k, *shape of z), and `boxes` has IBP's box for each
    value. With `ball`, the inputs are those of the ball that is inscribed in the first.
    """

    def relax(node: Node, rows: Array) -> tuple[Array, Array]:
        layer, box = node.layer, boxes[node.sources[0]]
        lines, y, positive = lines_around(ops, layer, box), boxes[node.index], ops.relu(rows)
        z = (box[0] + box[1]) / 2 if lines.centre is None else apply(ops, layer, lines.centre)
        centre = (y[0] + y[1]) / 2
        if isinstance(layer, Rectifier):  # its chord passes through both centres
            constant = dot(positive, lines.low_slope * z - centre)
        else:
            constant = dot(positive, lines.low_slope * z + lines.bottom - centre)
            constant += dot(rows - positive, lines.slope * z + lines.top - centre)
        rows = rows * lines.slope[:, None] + positive * (lines.low_slope - lines.slope)[:, None]
        return on_inputs(ops, layer, lines, rows), constant

    rows, constant = backward(ops, graph, graph.last, rows, relax)
    return (ball_spread if ball else box_spread)(ops, rows, boxes[0]) - constant
