"""Fitting a cutting plane to each costly ReLU of one subproblem (Anderson et al., 2020).

A chord sees only a unit's input z = Σ w v + b, where v is the input and the earlier unstable units.
But v has a box too, and a bound is attained near a corner of it, where the unit's convex hull over
that box is exact. Let c be the corner at which z is least, and Z the greatest z. Then for any t in
[0, 1] on each edge,

    relu(z)  ≤  Σ t w (v - c) + relu(Z - Σ t |w| width(v))

The t are fitted to one bound, and a search then mixes each plane with its chord. A single
subproblem is too little work for a device, so the fit runs on the host.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ibpbench.backends.bounds.ascent import MOMENTUM
from ibpbench.backends.bounds.dual_lines import GAIN
from ibpbench.backends.network.activations import ReLU
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.cover import Cover
from ibpbench.suite.certification.prover.crown import nearby_order
from ibpbench.suite.certification.prover.planes import MOST_ENTRIES, Slopes
from ibpbench.suite.certification.search.condense import Condensed
from ibpbench.suite.certification.search.relaxation import HostPlanes, require_time

Vector: TypeAlias = NDArray[Any]

_RATES = np.geomspace(0.3, 0.04, 30).tolist()
_EDGE_RATE = 2.5  # of t, against that of θ
_LEAST_FREE = 0.2  # the share of a unit's edges that a step counts on being able to move
_LEFT_OUT = 0.01  # the share of the planes' worth that the least of them may have together


class Fit(NamedTuple):
    """The `slopes` (units, inputs + columns) of some ascending `units`, and the bound with them."""

    units: Indices
    slopes: sparse.csr_array
    theta: Vector
    shares: Vector
    bound: float


class _Edges:
    """The planes of some `units`, on the box of v from `low` to `high`. They start as chords."""

    def __init__(self, net: Condensed, units: Indices, low: Vector, high: Vector) -> None:
        self.units, self.slopes = units, net.matrix[units]
        self._weights, self._reads = self.slopes.data.copy(), self.slopes.indices
        self._signs, self._counts = np.sign(self._weights), np.diff(self.slopes.indptr)
        self._corner = np.where(self._weights > 0, low[self._reads], high[self._reads])
        self._ranges = np.abs(self._weights) * (high - low)[self._reads]
        self._range = self._sums(self._ranges) + 1e-30
        self._most = net.offsets[units] + self._sums(self._weights * self._corner) + self._range
        self._unclipped = self._spread(self._most / self._range)
        self._refresh()

    def descend(self, steps: Vector) -> None:
        """Lower the planes at a point, given its offsets from the box's centre as `steps` in t.

        Then bring Σ t |w| width(v) back towards Z, where a plane is tightest.
        """
        self._unclipped -= self._signs * steps[self._reads]
        taken = self._unclipped.clip(0, 1)
        free = self._sums(self._ranges * (taken == self._unclipped))
        excess = self._sums(taken * self._ranges) - self._most
        self._unclipped -= self._spread(excess / np.maximum(free, _LEAST_FREE * self._range))
        self._refresh()

    def _refresh(self) -> None:
        taken = self._unclipped.clip(0, 1)
        np.multiply(taken, self._weights, out=self.slopes.data)
        rest = np.maximum(self._most - self._sums(taken * self._ranges), 0)
        self.offsets = rest - self._sums(self.slopes.data * self._corner)

    def _sums(self, by_edge: Vector) -> Vector:
        return np.add.reduceat(by_edge, self.slopes.indptr[:-1])

    def _spread(self, by_unit: Vector) -> Vector:
        return by_unit.astype(np.float32).repeat(self._counts)


def takes_planes(net: Condensed) -> bool:
    """Whether the units of `net` can have planes."""
    is_small = net.matrix.nnz <= MOST_ENTRIES
    return is_small and not net.is_ball and all(isinstance(each, ReLU) for each in net.layers)


def fitted(net: Condensed, tables: Vector, mix: Vector, deadline: float) -> Fit:
    """Planes that raise the bound on a `mix` (comparisons,) of margins, by the passes of `ascent`.

    `tables` (4, columns) holds the subproblem's lower and upper ends, scale and θ, as in a `Batch`.
    """
    (lower, upper, scale, theta), (inputs, count) = tables, (len(net.inputs), len(net.columns))
    below, above, is_whole = np.maximum(-lower, 0), np.maximum(upper, 0), scale == 0
    low = np.concatenate([net.box[0], lower + below], dtype=np.float32)
    high = np.concatenate([net.box[1], above], dtype=np.float32)
    chord = above / (above + below + 1e-30)
    top, gain = chord * below * is_whole, GAIN / (upper - lower + 1e-30)
    is_cut, levels = (top > 0) & (np.diff(net.matrix.indptr)[:count] > 0), []
    for span in net.spans:
        units = span.start + np.flatnonzero(is_cut[span])
        levels.append((span, net.matrix[span], _Edges(net, units, low, high)))
    margin = (mix @ net.matrix[count:]).astype(np.float32)
    shares, velocity, offsets = (
        np.full(count, 0.5),
        np.zeros((2, count)),
        np.zeros(len(low), np.float32),
    )
    slope, share, z, gaps, is_lower = np.zeros((5, count), np.float32)
    for rate in _RATES:
        require_time(deadline)
        on_v, betas = margin.copy(), theta * scale
        on_y = on_v[inputs:]
        for span, weights, edges in reversed(levels):
            is_lower[span] = (on_y[span] > 0) & is_whole[span]
            slope[span] = np.where(is_lower[span], theta[span], chord[span])
            share[span] = shares[span] * (1 - is_lower[span]) * is_cut[span]
            on_z = on_y[span] * (1 - share[span]) * slope[span] - betas[span]
            on_v += on_z.astype(np.float32) @ weights + (on_y * share)[edges.units] @ edges.slopes
        point = np.where(on_v > 0, low, high)
        y = point[inputs:]
        for span, weights, edges in levels:
            z[span] = weights @ point + net.offsets[span]
            y[span] = slope[span] * z[span] + top[span] * (1 - is_lower[span])
            gaps[edges.units] = y[edges.units] - (edges.slopes @ point + edges.offsets)
            y[span] -= share[span] * gaps[span]
        bound = float(margin @ point + mix @ net.offsets[count:] - betas @ z)
        ascent = np.array(
            [z * np.where(is_whole, is_lower, -np.sign(scale)), gaps * (1 - is_lower)]
        )
        velocity = MOMENTUM * velocity + (gain * ascent).clip(-1, 1)
        theta = (theta + rate * velocity[0]).clip(0, np.where(is_whole, 1, np.inf))
        shares = (shares + rate * velocity[1]).clip(0, 1)
        offsets += (1 - MOMENTUM) * ((point - low) / (high - low + 1e-30) - 0.5 - offsets)
        for *_, edges in levels:
            edges.descend(_EDGE_RATE * rate * offsets)
    worth = (-on_y * share * top)[is_cut]
    order = np.argsort(worth)
    kept = np.sort(order[worth[order].cumsum() > _LEFT_OUT * worth.sum()])
    slopes = sparse.vstack([edges.slopes for *_, edges in levels], "csr")
    return Fit(np.flatnonzero(is_cut)[kept], slopes[kept], theta, shares, bound)


def proved(fit: Fit, net: Condensed, cover: Cover, number: int) -> HostPlanes:
    """Give the planes to a subproblem of `cover`, and return them with the prover's offsets."""
    steps, reads, none = cover.region(number).steps, fit.slopes.indices, 0 * net.columns
    radii = np.append(net.radius[net.inputs], none + 1)[reads]
    centres, places = np.append(net.centre[net.inputs], none), np.append(net.inputs, net.columns)
    rounded = np.nan_to_num((fit.slopes.data / radii).astype(np.float16), posinf=0, neginf=0)
    slopes = sparse.csr_array((rounded.astype(float), reads, fit.slopes.indptr), fit.slopes.shape)
    offsets = np.full(len(net.columns), np.inf)
    for index, span in zip(net.nodes, net.spans, strict=True):
        units = net.columns[fit.units] - steps.starts[index]
        rows = np.flatnonzero((fit.units >= span.start) & (fit.units < span.stop))
        rows = rows[np.argsort(np.argsort(nearby_order(steps, index))[units[rows]])]
        own = slopes[rows]
        values = own.data.astype(np.float16)
        given = Slopes(units[rows], np.diff(own.indptr), places[own.indices], values)
        offsets[fit.units[rows]] = cover.add_planes(number, index, given) + own @ centres
    slopes.data *= radii
    by_column = sparse.eye_array(len(net.columns), format="csr")[:, fit.units] @ slopes
    return HostPlanes(by_column.astype(np.float32).sorted_indices(), offsets)
