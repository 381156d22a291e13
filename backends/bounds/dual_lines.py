"""The line that each unstable unit takes in a dual bound, as a function of one variable θ.

Arrays are (units, n, ...): the units of one layer, for n subproblems. Given the coefficient μ on a
unit's output y, its `line` has μ y ≥ μ (slope z + intercept) on its interval. θ may also add a
multiplier β on its input z, which enforces a split. The bound rises with θ where `ascent` is
positive, and that is scaled so that a step of 1 is a long one.
"""

import math
from typing import Any, NamedTuple, TypeAlias

from ibpbench.backends.bounds.lines import lines_around, samples_of
from ibpbench.backends.compute.forward import partners
from ibpbench.backends.compute.ops import Box, Ops
from ibpbench.backends.network.activations import Activation, Rectifier
from ibpbench.backends.network.layers import Array, Layer, Product

LEAST_WEIGHT = 1e-15  # so that any unit that is not linear has a loss, and can be split

GAIN = 15  # a rectifier whose input is 1 / 15 of its width past 0 takes a full step
_LOWER_SHARE = 0.02  # a lower line loses far less than an upper one, since α is optimised


class Line(NamedTuple):
    """`is_lower` is 1 where μ > 0, and `pivot` is the z at which the line touches the unit."""

    slope: Array
    intercept: Array
    is_lower: Array
    beta: Array = None
    pivot: Array = None


class Kinked(NamedTuple):
    """Rectifiers. θ in [0, 1] is α-CROWN's slope, or in a split unit β / `scale` ≥ 0."""

    chord: Array
    top: Array
    drop: Array  # from the chord's slope to the least of a lower line
    span: Array  # from that to the greatest
    scale: Array  # positive where z ≥ 0 is enforced, negative where z ≤ 0 is, and else 0
    alpha_gain: Array
    beta_gain: Array
    most: Array

    def line(self, ops: Ops, on_output: Array, theta: Array) -> Line:
        is_lower = ops.relu(ops.sign(on_output))
        slope = self.chord + is_lower * (self.drop + theta * self.span)
        return Line(slope, self.top - is_lower * self.top, is_lower, theta * self.scale)

    def ascent(self, line: Line, z: Array) -> Array:
        return (z * (line.is_lower * self.alpha_gain - self.beta_gain)).clip(-1, 1)

    def projected(self, theta: Array) -> Array:
        return theta.clip(0, math.inf).clip(max=self.most)

    def losses(self, ops: Ops, on_output: Array, z: Array) -> tuple[Array, Array]:
        """The most that each unit's relaxation can cost the bound, and what it costs at `z`."""
        error = self.top - self.drop * z - self.span * ops.relu(z)
        weight = ops.relu(-on_output)
        either = weight + _LOWER_SHARE * ops.relu(on_output) + LEAST_WEIGHT
        return either * self.top, weight * ops.relu(error)


class Curved(NamedTuple):
    """Any other layer, within `bulge` of the polygon (`z`, `y`). θ is added to CROWN's slope."""

    z: Array  # (corners, units, n, ...)
    y: Array
    bulge: Array | None  # None for a product, whose units are bounded in pairs
    low_slope: Array
    slope: Array
    gap: Array
    span: Array  # of its slopes
    width: Array

    def line(self, ops: Ops, on_output: Array, theta: Array) -> Line:
        is_lower = ops.relu(ops.sign(on_output))
        side = 2 * is_lower - 1
        slope = self.slope + is_lower * (self.low_slope - self.slope) + side * theta
        depths = side * (slope * self.z - self.y)
        if self.bulge is None:
            depths = paired_mean(ops, depths, 1)
        deepest = ops.amax(depths, 0)
        # A compiler may compute `depths` twice and round them apart, so that none is the deepest.
        is_pivot = ops.sign(depths - deepest) + (1 + 1e-6)
        pivot = (is_pivot * self.z).sum(0) / is_pivot.sum(0)
        deepest = deepest if self.bulge is None else deepest + self.bulge
        return Line(slope, -side * deepest, is_lower, None, pivot)

    def ascent(self, line: Line, z: Array) -> Array:
        return self.span * ((z - line.pivot) / self.width).clip(-1, 1)

    def projected(self, theta: Array) -> Array:
        return theta

    def losses(self, ops: Ops, on_output: Array, z: Array) -> tuple[Array, Array]:
        """As for `Kinked`."""
        return ((ops.abs(on_output) + LEAST_WEIGHT) * self.gap,) * 2


Units: TypeAlias = Kinked | Curved


def units_of(ops: Ops, layer: Layer, box: Box, scale: Array) -> Units:
    """The units of `layer` on `box`. `scale` is 0 for those that have not been split."""
    lower, upper = box
    width = upper - lower + 1e-30
    if isinstance(layer, Rectifier):
        below, above, rise = ops.relu(-lower), ops.relu(upper), 1 - layer.slope
        share, side = above / (above + below + 1e-30), ops.sign(scale)
        # α stays free where a narrowing has made a unit stable, since no β enforces that.
        is_whole = 1 - side * side
        span = rise * is_whole
        chord, top = layer.slope + rise * share, span * share * below
        gains = GAIN * is_whole / width, GAIN * side / width
        return Kinked(chord, top, -span * share, span, scale, *gains, 1 + 1e9 * side * side)
    last = (*range(1, lower.ndim), 0)
    slope, _, low_slope, _, gap, *_ = (
        x if x is None else _units_first(ops, x)
        for x in lines_around(ops, layer, (ops.permute(lower, last), ops.permute(upper, last)))
    )
    if isinstance(layer, Product):
        half = len(lower) // 2
        z = _stacked(ops, [ops.concatenate([a[:half], b[half:]]) for a in box for b in box])
        y, bulge, span = z * partners(ops, z, 1), None, 2 * partners(ops, width, 0)
    else:
        assert isinstance(layer, Activation)
        z, y, bulge = samples_of(ops, layer, box)
        z, y = _units_first(ops, z), _units_first(ops, y)
        span = 8 * ops.abs(gap) / width
    return Curved(z, y, bulge, low_slope, slope, gap, span + ops.abs(scale), width)


def usable_planes(ops: Ops, has_plane: Array, upper: Array, scale: Array) -> Array:
    """`has_plane`, but not for a split unit, nor for a dead one, whose μ the prover drops."""
    return has_plane * ops.cast((scale == 0) & (upper > 0), upper)


def crown_theta(ops: Ops, layer: Layer, box: Box) -> Array:
    """The θ that gives plain CROWN."""
    return ops.relu(ops.sign(box[0] + box[1])) if isinstance(layer, Rectifier) else 0 * box[0]


def paired_mean(ops: Ops, x: Array, axis: int = 0) -> Array:
    """The mean of each unit's value and that of its partner in a product."""
    return (x + partners(ops, x, axis)) / 2


def value_of(ops: Ops, layer: Layer, z: Array) -> Array:
    """The true output of a layer's units."""
    return layer.value(ops, z) if isinstance(layer, Activation) else z * partners(ops, z, 0)


def _units_first(ops: Ops, x: Any) -> Array:
    return ops.permute(x, (x.ndim - 1, *range(x.ndim - 1)))


def _stacked(ops: Ops, arrays: list[Array]) -> Array:
    return ops.concatenate([array[None] for array in arrays])
