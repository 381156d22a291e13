"""α-CROWN and β-CROWN on a condensed network, for a batch of subproblems at once.

The network is a `System` of levels. Level 0 is the input x. The input z of each later level is an
affine function of the outputs of the levels before it, and its output is y = f(z). The last level
has only z: the margins of some comparisons.

A backward pass replaces each f by a line, and so finds a linear function of x that lies below a
mix of the margins. A forward pass along the same lines, from the x at which that is least, gives
the bound and its supergradient. All values of the variables give a valid bound, so the ascent need
not converge. A ReLU's upper line may be mixed with a *plane*, which is linear in earlier outputs.
"""

import math
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ibpbench.backends.bounds.dual_lines import (
    GAIN,
    Line,
    Units,
    crown_theta,
    paired_mean,
    units_of,
    usable_planes,
    value_of,
)
from ibpbench.backends.compute.ops import Box, Ops, Sparse
from ibpbench.backends.network.layers import Array, Layer, Product

MOMENTUM = 0.5
_SPARED = 0.5  # about this share of what a chord may lose is spared by a plane
_BRIEF = 6  # steps. A longer ascent pays for keeping its best variables.


class Planes(NamedTuple):
    """Upper bounds on the outputs of a network of ReLUs, laid out as the inputs of a `System`."""

    blocks: list[dict[int, Array | Sparse]]
    transposes: list[dict[int, Array | Sparse]]
    offsets: list[Array]
    has_plane: list[Array]  # (units, 1)


class System(NamedTuple):
    """`blocks[l][k]` takes the outputs of level k to the inputs of level l + 1.

    `transposes` is laid out alike. The units of the levels with `layers` are the *columns*.
    """

    layers: list[Layer]
    blocks: list[dict[int, Array | Sparse]]
    transposes: list[dict[int, Array | Sparse]]
    offsets: list[Array]  # (units, 1)
    ball: Array | None  # its radius, if x lies in a ball around 0 as well as in its box
    planes: Planes | None = None

    def levels(self, table: Array) -> list[Array]:
        """An array (columns, ...), level by level."""
        ends = accumulate(map(len, self.offsets[:-1]), initial=0)
        return [table[start:stop] for start, stop in pairwise(ends)]


class Batch(NamedTuple):
    """n subproblems with their variables. The last axis of any array may have length 1 for n."""

    lowest: Array  # (inputs, n): the box of x
    highest: Array
    lower: Array  # (columns, n): the box of z
    upper: Array
    scale: Array  # (columns, n), as in `dual_lines`
    theta: Array
    mix: Array  # (comparisons, n)
    shares: Array  # (columns, n): of each upper line, for its plane. It has no rows without planes.


class Found(NamedTuple):
    """The last pass of an ascent. All but the first two are (columns, n)."""

    bounds: Array  # (n,)
    on_input: Array  # (inputs, n)
    on_outputs: Array
    slopes: Array
    most_losses: Array
    losses: Array


class _Fixed(NamedTuple):
    """For each level: its units, and with planes, which may use one and the gain of its share."""

    units: list[Units]
    has_plane: list[Array]
    gains: list[Array]


class _State(NamedTuple):
    thetas: list[Array]  # those of each level, and then any shares
    velocities: list[Array]
    mix: Array


class _Pass(NamedTuple):
    lines: list[Line]
    on_outputs: list[Array]
    on_input: Array
    shares: dict[int, Array]  # by level, and 0 where the line is a lower one


class _Point(NamedTuple):
    """Where the `bounds` (n,) are attained: each level's z, and its lines less its planes."""

    bounds: Array
    inputs: list[Array]
    gaps: dict[int, Array]
    margins: Array


def ascend(
    ops: Ops, system: System, batch: Batch, rates: list[float], goal: Any, picks: Array = None
) -> tuple[Batch, Found]:
    """Raise the bounds by a step for each of `rates`. One that passes the `goal` stops there.

    With `picks` (columns, n), the bound is on picks · z plus the mix, which need not sum to 1.
    """
    fixed, state = ops.compile(_start, 1, False)(ops, system, batch)
    best, step = (state, -math.inf), ops.compile(_step, 1, False)
    for rate in rates:
        before, (state, bounds) = state, step(ops, system, batch, fixed, state, picks, rate, goal)
        if len(rates) > _BRIEF:
            best = ops.compile(_better, 1, False)(ops, *best, before, bounds)
    state = best[0] if len(rates) > _BRIEF else state
    return ops.compile(_finish, 1, False)(ops, system, batch, fixed, state, picks)


def crown_thetas(ops: Ops, system: System, lower: Array, upper: Array) -> Array:
    """(columns, n): the θ of plain CROWN on these boxes."""
    boxes = zip(system.levels(lower), system.levels(upper), strict=True)
    thetas = (crown_theta(ops, layer, box) for layer, box in zip(system.layers, boxes, strict=True))
    return ops.concatenate([lower[:0], *thetas])


def margins_at(ops: Ops, system: System, x: Array) -> Array:
    """(comparisons, n): the true margins at the points `x` (inputs, n)."""
    outputs = [x]
    for level, layer in enumerate(system.layers):
        outputs.append(value_of(ops, layer, _inputs_of(ops, system, level, outputs)))
    return _inputs_of(ops, system, len(system.layers), outputs)


def least_point(ops: Ops, system: System, box: Box, on_input: Array) -> Array:
    """The x at which `on_input` · x is least: on the box, or on the ball if that is higher."""
    corner = (box[0] + box[1]) / 2 - (box[1] - box[0]) / 2 * ops.sign(on_input)
    if system.ball is None:
        return corner
    point = on_input * (-system.ball / ((on_input * on_input).sum(0) ** 0.5 + 1e-30))
    return ops.where((on_input * (point - corner)).sum(0) > 0, point, corner)


def times(ops: Ops, matrix: Array | Sparse, x: Array) -> Array:
    """`matrix` times `x` (its columns, ...)."""
    flat = x.reshape(len(x), -1)
    product = ops.sparse_product(matrix, flat) if isinstance(matrix, Sparse) else matrix @ flat
    return product.reshape(-1, *x.shape[1:])


def pull_back(
    ops: Ops, system: System | Planes, level: int, on_z: Array, pending: dict[int, Array]
) -> None:
    """Add to `pending` the coefficients that `on_z`, on the level after `level`, puts on others."""
    for earlier, block in system.transposes[level].items():
        part = times(ops, block, on_z)
        pending[earlier] = pending[earlier] + part if earlier in pending else part


def _start(ops: Ops, system: System, batch: Batch) -> tuple[_Fixed, _State]:
    lowers, uppers, scales, thetas = map(system.levels, batch[2:6])
    levels = zip(system.layers, zip(lowers, uppers, strict=True), scales, strict=True)
    fixed = _Fixed([units_of(ops, *level) for level in levels], [], [])
    for level, has_plane in enumerate(system.planes.has_plane if system.planes else ()):
        fixed.has_plane.append(usable_planes(ops, has_plane, uppers[level], scales[level]))
        fixed.gains.append(GAIN * fixed.has_plane[-1] / (uppers[level] - lowers[level] + 1e-30))
        thetas.append(system.levels(batch.shares)[level])
    return fixed, _State(thetas, [0 * theta for theta in thetas], batch.mix)


def _backward(ops: Ops, system: System, fixed: _Fixed, state: _State, picks: Array) -> _Pass:
    lines: list[Line] = []
    on_outputs: list[Array] = []
    pending: dict[int, Array] = {}
    by_level, count, shares = [] if picks is None else system.levels(picks), len(fixed.units), {}
    pull_back(ops, system, count, state.mix, pending)
    for level in reversed(range(count)):
        on_y = pending.pop(level + 1)
        on_y = paired_mean(ops, on_y) if isinstance(system.layers[level], Product) else on_y
        line, on_line = fixed.units[level].line(ops, on_y, state.thetas[level]), on_y
        if system.planes:
            shares[level] = (
                state.thetas[count + level] * fixed.has_plane[level] * (1 - line.is_lower)
            )
            pull_back(ops, system.planes, level, on_plane := on_y * shares[level], pending)
            on_line = on_y - on_plane
        if picks is not None:  # they enter as a β does
            own = by_level[level]
            line = line._replace(beta=-own if line.beta is None else line.beta - own)
        on_z = on_line * line.slope
        pull_back(ops, system, level, on_z if line.beta is None else on_z - line.beta, pending)
        lines, on_outputs = [line, *lines], [on_y, *on_outputs]
    return _Pass(lines, on_outputs, pending[0], shares)


def _forward(ops: Ops, system: System, batch: Batch, mix: Array, back: _Pass) -> _Point:
    outputs = [least_point(ops, system, (batch.lowest, batch.highest), back.on_input)]
    inputs, gaps, bounds = [], {}, 0
    for level, line in enumerate(back.lines):
        inputs.append(z := _inputs_of(ops, system, level, outputs))
        y = z * line.slope + line.intercept
        if system.planes:
            gaps[level] = y - _inputs_of(ops, system.planes, level, outputs)
            y = y - back.shares[level] * gaps[level]
        outputs.append(paired_mean(ops, y) if isinstance(system.layers[level], Product) else y)
        bounds = bounds if line.beta is None else bounds - (line.beta * z).sum(0)
    margins = _inputs_of(ops, system, len(inputs), outputs)
    return _Point(bounds + (mix * margins).sum(0), inputs, gaps, margins)


def _inputs_of(ops: Ops, system: System | Planes, level: int, outputs: list[Array]) -> Array:
    parts = (times(ops, block, outputs[k]) for k, block in system.blocks[level].items())
    return sum(parts, system.offsets[level])


def _step(
    ops: Ops,
    system: System,
    batch: Batch,
    fixed: _Fixed,
    state: _State,
    picks: Array,
    rate: Any,
    goal: Any,
) -> tuple[_State, Array]:
    """The next state, and the bounds of this one."""
    back = _backward(ops, system, fixed, state, picks)
    bounds, inputs, gaps, margins = _forward(ops, system, batch, state.mix, back)
    levels = zip(fixed.units, back.lines, inputs, strict=True)
    ascents = [each.ascent(line, z) for each, line, z in levels]
    for level, gap in gaps.items():
        ascents.append((gap * fixed.gains[level] * (1 - back.lines[level].is_lower)).clip(-1, 1))
    rates, thetas = rate * ops.cast(bounds <= goal, bounds), []
    velocities = [MOMENTUM * old + new for old, new in zip(state.velocities, ascents, strict=True)]
    for level, (theta, velocity) in enumerate(zip(state.thetas, velocities, strict=True)):
        moved = theta + rates * velocity
        thetas.append(
            fixed.units[level].projected(moved) if level < len(inputs) else moved.clip(0, 1)
        )
    # The mix takes a step of mirror ascent, which keeps it positive and needs no scale.
    gains = margins - (state.mix * margins).sum(0) if picks is None else margins
    typical = (state.mix * ops.abs(gains)).sum(0) / (state.mix.sum(0) + 1e-30) + 1e-30
    mix = state.mix * ops.exp(2 * rates * (gains / typical).clip(-1, 1))
    return _State(thetas, velocities, mix / mix.sum(0) if picks is None else mix), bounds


def _better(
    ops: Ops, best: _State, most: Any, state: _State, bounds: Array
) -> tuple[_State, Array]:
    is_better = bounds > most
    share = ops.cast(is_better, bounds)
    thetas = [a + share * (b - a) for a, b in zip(best.thetas, state.thetas, strict=True)]
    mix = ops.where(is_better, state.mix, best.mix)
    return best._replace(thetas=thetas, mix=mix), ops.where(is_better, bounds, most)


def _finish(
    ops: Ops, system: System, batch: Batch, fixed: _Fixed, state: _State, picks: Array
) -> tuple[Batch, Found]:
    back = _backward(ops, system, fixed, state, picks)
    bounds, inputs, gaps, _ = _forward(ops, system, batch, state.mix, back)
    parts, levels = [], zip(fixed.units, back.on_outputs, back.lines, inputs, strict=True)
    for level, (each, on_y, line, z) in enumerate(levels):
        most, loss = each.losses(ops, on_y, z)
        if (share := back.shares.get(level)) is not None:
            most = most - _SPARED * share * most
            loss = ops.relu(loss + on_y * share * ops.relu(gaps[level]))  # a stable unit has none
        parts.append((on_y, line.slope, most, loss))
    none, count = batch.theta[:0], len(inputs)
    tables = (ops.concatenate([none, *(part[k] for part in parts)]) for k in range(4))
    theta, shares = (
        ops.concatenate([none, *x]) for x in (state.thetas[:count], state.thetas[count:])
    )
    batch = batch._replace(theta=theta, mix=state.mix, shares=shares)
    return batch, Found(bounds, back.on_input, *tables)
