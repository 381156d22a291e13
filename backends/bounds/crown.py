"""CROWN's backward pass, and the gradient ascent that makes it α-CROWN and β-CROWN.

Branch and bound adds *split* constraints ±(z - end) ≥ 0 on single units z. Subtracting β ≥ 0 times
such a constraint keeps the bound valid. The function to bound may also be a convex combination, or
*mix*, of several. Adam maximises the bound over α, β and the mix. All values of these give a valid
bound, so it need not converge.

Each value's anchor is what it is when the network's input is 0, except that it is 0 after an
activation that may be undefined or huge there.
"""

import math
from typing import Any, NamedTuple

from ibpbench.backends.bounds.linear import backward, box_spread, dot, on_inputs
from ibpbench.backends.bounds.lines import FreeSlopes, Lines
from ibpbench.backends.compute.ops import Box, Ops
from ibpbench.backends.compute.optimizers import Optimizer, State
from ibpbench.backends.network.graph import Graph, Node
from ibpbench.backends.network.layers import Array

_ADAM = Optimizer("adam")


class Splits(NamedTuple):
    """The split constraints scale (z - end) ≥ 0 on the inputs z of one node, each (n, *shape).

    The sign of `scale` picks the side of `end`, and its magnitude scales β. It is 0 for a unit that
    is not split.
    """

    scale: Array
    end: Array


class CrownProblem(NamedTuple):
    """Bound `rows` · z - `gaps` from below, for a value z, over n boxes of the input.

    Each box has k functions to bound. The dictionaries are keyed by the index of a nonlinear node.
    """

    graph: Graph  # with its batch norms folded
    anchors: list[Array]  # (1, *shape) for each value
    box: Box
    lines: dict[int, Lines]
    free: dict[int, FreeSlopes]  # for the nodes whose α is a variable
    splits: dict[int, Splits]
    rows: Array  # (n, k, rows in a mix, *shape)
    gaps: Array  # (n, k, rows in a mix)


class Variables(NamedTuple):
    """The variables of the ascent: α and β (n, k, *shape) by node, and `mix`, shaped as `gaps`."""

    alphas: dict[int, Array]
    betas: dict[int, Array]
    mix: Array

    def arrays(self) -> list[Array]:
        return [*self.alphas.values(), *self.betas.values(), self.mix]

    def with_arrays(self, arrays: list[Array]) -> "Variables":
        rest = iter(arrays)
        alphas, betas = (
            {index: next(rest) for index in part} for part in (self.alphas, self.betas)
        )
        return Variables(alphas, betas, next(rest))


class CrownResult(NamedTuple):
    """The lower bounds (n, k), and the coefficients (n, k, *shape) that the pass found.

    `coefficients` holds μ and `multipliers` holds λ, both by node. `on_input` holds the
    coefficients on the network's input.
    """

    bounds: Array
    coefficients: dict[int, Array]
    multipliers: dict[int, Array]
    on_input: Array


def crown(ops: Ops, target: int, problem: CrownProblem, variables: Variables) -> CrownResult:
    """Solve `problem` for the value `target` by one backward pass, at the given α, β and mix."""
    coefficients, multipliers = {}, {}

    def relax(node: Node, rows: Array) -> tuple[Array, Array]:
        index, positive = node.index, ops.relu(rows)
        lines, coefficients[index] = problem.lines[index], rows
        if index in problem.free:
            least, span, _ = problem.free[index]
            change = (least - lines.slope)[:, None] + variables.alphas[index] * span[:, None]
        else:
            change = (lines.low_slope - lines.slope)[:, None]
        constant = dot(rows, lines.top - problem.anchors[index])
        constant += dot(positive, lines.bottom - lines.top)
        rows = rows * lines.slope[:, None] + positive * change
        if index in problem.splits:
            scale, end = problem.splits[index]
            weighted = variables.betas[index] * scale[:, None]
            rows, constant = rows - weighted, constant + dot(weighted, end)
        multipliers[index] = rows
        rows = on_inputs(ops, node.layer, lines, rows)
        return rows, constant + dot(rows, problem.anchors[node.sources[0]])

    rows, gaps = _mixed(problem.rows, variables.mix), _mixed(problem.gaps, variables.mix)
    on_input, constant = backward(ops, problem.graph, target, rows, relax)
    centre = (problem.box[0] + problem.box[1]) / 2
    least = dot(on_input, centre) - box_spread(ops, on_input, problem.box)
    bounds = least + constant + dot(rows, problem.anchors[target]) - gaps
    return CrownResult(bounds, coefficients, multipliers, on_input)


def ascent_step(
    ops: Ops, target: int, state: State, problem: CrownProblem, like: Variables, rate: Any
) -> State:
    """Take one Adam step that raises the bounds, and project α, β and the mix onto their ranges.

    `state.params` holds the variables in the order of `like.arrays()`.
    """

    def loss(arrays: list[Array]) -> tuple[Array, None]:
        return -crown(ops, target, problem, like.with_arrays(arrays)).bounds.sum(), None

    state = _ADAM.update(state, ops.value_and_grad(loss, state.params)[1], rate)
    alphas, betas, mix = like.with_arrays(state.params)
    alphas = {index: alpha.clip(0, 1) for index, alpha in alphas.items()}
    betas = {index: beta.clip(0, math.inf) for index, beta in betas.items()}
    return state._replace(params=Variables(alphas, betas, mix.clip(1e-9, 1)).arrays())


def _mixed(values: Array, mix: Array) -> Array:
    """Average `values` (n, k, m, ...) over axis 2, with weights in proportion to `mix`."""
    if mix.shape[2] == 1:
        return values[:, :, 0]
    shares = mix / mix.sum(2)[:, :, None]
    return (values * shares.reshape(*mix.shape, *[1] * (values.ndim - 3))).sum(2)
