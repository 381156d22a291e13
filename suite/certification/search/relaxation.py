"""A condensed network on the backend's device, and its results in the prover's terms."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ibpbench.backends.bounds.ascent import Batch, Found, Planes, System, ascend, crown_thetas
from ibpbench.backends.bounds.dual_lines import usable_planes
from ibpbench.backends.compute.ops import Ops, Sparse
from ibpbench.backends.loader import Loader
from ibpbench.backends.machine.memory import free_host_bytes
from ibpbench.backends.network.activations import Rectifier
from ibpbench.backends.network.layers import Array, Layer, Product
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.cover import box_of
from ibpbench.suite.certification.prover.multipliers import Multipliers
from ibpbench.suite.certification.prover.region import Region
from ibpbench.suite.certification.prover.rounding import Box
from ibpbench.suite.certification.search.condense import condense

USE = "bounds past IBP"
SMALL_BATCH = 32

_BYTES_PER_ENTRY = 64  # at the peak, with its copies, its transpose and their indices
_VALUES_PER_UNIT = 256  # of the workspace. Batches that small stay in a processor's cache
_MOST_DENSE = 2**26  # entries of one block
_SLOPE_STEPS = 256


class OutOfTimeError(Exception):
    """The deadline has passed. What was proved before it stands."""


class TooLargeError(Exception):
    """The condensed network does not fit in memory."""


def require_time(deadline: float) -> None:
    """Raise `OutOfTimeError` once `time.monotonic()` has passed `deadline`."""
    if time.monotonic() > deadline:
        raise OutOfTimeError


class HostPlanes(NamedTuple):
    """A row and an offset for each column, as in `Condensed`. Without a plane, that is infinite."""

    matrix: sparse.csr_array
    offsets: NDArray[Any]


class Relaxation:
    """A `region` of one box, condensed for some ascending `clauses`. Use it in the runtime's scope.

    `linear` holds their weights and gaps, as from `Claim.linear`.

    A backend that compiles gets only a few shapes: each level and sparse block is padded to a power
    of two, and each batch to `batch_size`.

    Attributes:
        slots: for each column on the device, its index in `condensed.columns`, or -1 for padding.
        level_of, is_rectifier: each one's level, and its kind. `rectifiers` is that on the device.
        trimmed_level: the level whose intervals a search trims, or -1.
    """

    def __init__(
        self, loader: Loader, region: Region, clauses: Indices, linear: Box, deadline: float
    ) -> None:
        (weights, gaps), self._input_box = linear, region.box(0)
        self.ops, self.runtime, self.clauses = loader.ops(USE), loader.runtime, clauses
        self.compiles = self.ops.compile(ascend, 1, False) is not ascend
        free = min(self.runtime.free_bytes(), free_host_bytes())  # it is built on the host
        self._width, most = gaps.shape[1], free // _BYTES_PER_ENTRY

        def pause(entries: int) -> None:
            require_time(deadline)
            if entries > most:
                raise TooLargeError

        self.condensed = net = condense(region, weights.reshape(gaps.size, -1), gaps.ravel(), pause)
        levels = list(map(self._slots_of, net.spans, net.layers))
        self.slots = np.concatenate([np.zeros(0, np.int64), *levels])
        self.level_of = np.repeat(np.arange(len(levels)), list(map(len, levels)))
        by_level = np.array([isinstance(layer, Rectifier) for layer in net.layers], bool)
        self.is_rectifier = by_level[self.level_of]
        self.rectifiers = self.runtime.put(self.is_rectifier[:, None].astype(float))
        self._input_slots = self._padded(np.arange(inputs := len(net.inputs)), 8)
        rows = [*levels, self._padded(len(net.columns) + np.arange(gaps.size), SMALL_BATCH)]
        columns = [self._input_slots, *(np.where(k < 0, -1, k + inputs) for k in levels)]
        self._tiling = tiling = self.runtime.tiling(max(1, inputs))
        self._layout, self.trimmed_level = (rows, columns), -1
        self.planes: HostPlanes | None = None
        ball = self.runtime.put(np.ones(1)) if net.is_ball else None
        self.system = System(net.layers, *self._laid_out(net.matrix, net.offsets, rows), ball)
        units = 1 + int(np.where(self.is_rectifier, 1, 4).sum()) + inputs // 8  # by their cost
        fitting = tiling.workspace // (self.runtime.dtype.itemsize * _VALUES_PER_UNIT * units)
        size = max(SMALL_BATCH, min(fitting, 8 * tiling.linear_examples))
        self.batch_size = 1 << size.bit_length() - 1

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(ops, *arguments)`, compiled if the backend compiles."""
        return self.ops.compile(function, 1, False)(self.ops, *arguments)

    def use(self, planes: HostPlanes | None) -> None:
        """Bound with these `planes` from now on. The prover must have them too."""
        if planes is self.planes:
            return
        self.planes, self.system = planes, self.system._replace(planes=None)
        if planes:
            levels, has_plane = self._layout[0][:-1], np.isfinite(planes.offsets)
            parts = self._laid_out(planes.matrix, np.where(has_plane, planes.offsets, 0), levels)
            marks = [self._column(has_plane.astype(float), own, 0) for own in levels]
            self.system = self.system._replace(planes=Planes(*parts, marks))

    def filled(self, values: NDArray[Any]) -> Array:
        """`values` (..., n) on the device, repeated to fill a batch if the backend compiles."""
        count = values.shape[-1]
        if self.compiles:
            size = SMALL_BATCH if count <= SMALL_BATCH else self.batch_size
            values = values[..., np.arange(-(-count // size) * size) % count]
        return self.runtime.put(values)

    def get(self, array: Array, count: int | None = None) -> NDArray[Any]:
        """A copy on the host, of the first `count` subproblems."""
        return np.array(self.runtime.get(array)[..., :count])

    def root(self, region: Region, clauses: Indices) -> Batch:
        """A subproblem for each of `clauses` on all of `region`, with the variables of CROWN."""
        lower, upper = self.box(region)
        mix = np.zeros((len(self.system.offsets[-1]), len(clauses)))
        mix[self.members(clauses), np.arange(len(clauses))[:, None]] = 1 / self._width
        lowest, highest = (self._column(x, self._input_slots, 0) for x in self.condensed.box)
        theta, mix = self.run(crown_thetas, self.system, lower, upper), self.filled(mix)
        return Batch(lowest, highest, lower, upper, 0 * lower, theta + 0 * mix[:1], mix, mix[:0])

    def box(self, region: Region) -> tuple[Array, Array]:
        """The columns' intervals (columns, 1) in `region`."""
        lower, upper = box_of(region, self.condensed.columns)
        return self._column(lower, self.slots, 1), self._column(upper, self.slots, 1)

    def within(self, batch: Batch, region: Region) -> Batch:
        """A `batch` with its intervals cut to those of `region`."""
        return self.run(_within, batch, *self.box(region))

    def spread(self, batch: Batch) -> Batch:
        """A `batch` in which no array is shared between its subproblems."""
        return self.run(_taken, batch, self.runtime.put(np.arange(batch.mix.shape[1])))

    def one_of(self, batch: Batch, row: int) -> Batch:
        """One subproblem of a `batch`, as a batch."""
        taken = self.run(_taken, batch, self.filled(np.array([row])))
        return Batch(*batch[:2], *taken[2:])

    def columns_of(self, batch: Batch, row: int) -> NDArray[np.float64]:
        """(4, columns): one subproblem's lower and upper ends, scale and θ, without the padding."""
        tables = [self.get(table)[:, 0] for table in self.one_of(batch, row)[2:6]]
        return np.array(tables, np.float64)[:, self.slots >= 0]

    def with_variables(self, batch: Batch, theta: NDArray[Any], shares: NDArray[Any]) -> Batch:
        """A `batch` of one subproblem, with another `theta` and `shares` (columns,)."""
        tables = [self._column(x, self.slots, 0) + 0 * batch.theta for x in (theta, shares)]
        return batch._replace(theta=tables[0], shares=tables[1])

    def unstable(self, batch: Batch, level: int) -> Indices:
        """The columns of a `level` that may not be linear in the first subproblem of `batch`."""
        lower, upper = (self.get(ends, 1)[:, 0] for ends in (batch.lower, batch.upper))
        is_bent = ~self.is_rectifier | ((lower < 0) & (upper > 0))
        return np.flatnonzero((self.level_of == level) & (self.slots >= 0) & is_bent)

    def members(self, clauses: Indices) -> Indices:
        """(n, width): the rows of each clause's comparisons in a mix."""
        firsts = self._width * np.searchsorted(self.clauses, clauses)
        return firsts[:, None] + np.arange(self._width)

    def ascend(
        self, batch: Batch, rates: Sequence[float], goal: float, picks: Array = None
    ) -> tuple[Batch, Found]:
        """See `ascent.ascend`."""
        return ascend(self.ops, self.system, batch, list(rates), goal, picks)

    def multipliers(
        self, batch: Batch, found: Found, rows: Indices, clauses: Indices
    ) -> Multipliers:
        """Those of some `rows` of a batch, whose `clauses` are given or are all one.

        They leave out what CROWN would choose anyway, which keeps a saved proof small.
        """
        planes, chosen = self.system.planes, self.filled(rows)
        marks = planes and planes.has_plane
        tables = self.run(_for_the_prover, batch, found, self.rectifiers, marks, chosen)
        is_own = self.get(tables[0], len(rows))
        is_own[self.level_of == self.trimmed_level] = True  # the prover's own lines ignore cuts
        slopes, betas, shares = (self.runtime.get(x)[:, : len(rows)] for x in tables[2:])
        kept = (is_own.any(axis=1) | (shares.any(axis=1) if planes else False)) & (self.slots >= 0)
        for level, layer in enumerate(self.condensed.layers):
            if isinstance(layer, Product):  # the prover takes both factors or neither
                own = self.level_of == level
                kept[own] = np.tile(kept[own].reshape(2, -1).any(axis=0), 2)
        slopes, betas = np.where(is_own[kept], slopes[kept], np.nan), betas[kept] * is_own[kept]
        mix = self.get(tables[1])[self.members(clauses), np.arange(len(rows))[:, None]]
        return Multipliers(
            self.condensed.columns[self.slots[kept]],
            mix.astype(np.float32),
            slopes.astype(np.float16).T,
            betas.astype(np.float32).T,
            shares[kept].astype(np.float16).T if planes else None,
        )

    def points(self, x: NDArray[Any]) -> NDArray[np.float64]:
        """(n, d): the network's inputs for `x` (inputs on the device, n)."""
        net = self.condensed
        points = np.tile(net.centre, (x.shape[1], 1))
        points[:, net.inputs] += net.radius[net.inputs] * x[: len(net.inputs)].T
        return points.clip(*self._input_box)

    def _slots_of(self, span: slice, layer: Layer) -> Indices:
        halves = np.split(np.r_[span], 2 if isinstance(layer, Product) else 1)
        return np.concatenate(list(map(self._padded, halves)))

    def _padded(self, indices: Indices, least: int = 64) -> Indices:
        count = max(1, len(indices))
        count = max(least, 1 << (count - 1).bit_length()) if self.compiles else count
        return np.pad(indices, (0, count - len(indices)), constant_values=-1)

    def _column(self, values: NDArray[Any], slots: Indices, padding: float) -> Array:
        return self.runtime.put(np.append(values, padding)[slots, None])

    def _laid_out(
        self, matrix: sparse.csr_array, offsets: NDArray[Any], rows: list[Indices]
    ) -> tuple[list[dict[int, Any]], list[dict[int, Any]], list[Array]]:
        """The blocks, their transposes and the offsets of each level's `rows`."""
        matrix, columns, blocks = matrix.copy(), self._layout[1], []
        matrix.resize(np.add(matrix.shape, 1))  # zeros, for the padding to pick
        for level, own in enumerate(rows):
            band = matrix[own]
            parts = {k: band[:, earlier] for k, earlier in enumerate(columns[: level + 1])}
            blocks.append({k: part for k, part in parts.items() if part.nnz} or {0: parts[0]})
        return (
            [{k: self._matrix(part) for k, part in parts.items()} for parts in blocks],
            [{k: self._matrix(part.T.tocsr()) for k, part in parts.items()} for parts in blocks],
            [self._column(offsets, own, 1) for own in rows],
        )

    def _matrix(self, block: sparse.csr_array) -> Array | Sparse:
        size = block.shape[0] * block.shape[1]
        if (block.nnz >= self._tiling.sparse_below * size and size <= _MOST_DENSE) or not block.nnz:
            return self.runtime.put(block.toarray())
        spare = 0, len(self._padded(block.indices)) - block.nnz
        entries = np.pad(block.indices, spare), np.pad(block.data, spare)
        return Sparse(*map(self.runtime.put, (block.indptr[:-1], *entries)))


def _for_the_prover(
    ops: Ops, batch: Batch, found: Found, is_rectifier: Array, has_plane: Any, rows: Array
) -> tuple[Array, ...]:
    """Of some `rows`: which columns differ from CROWN's, the mix, the slopes, β and the shares."""
    tables = *batch[2:], found.on_outputs, found.slopes
    lower, upper, scale, theta, mix, shares, on_outputs, slopes = (
        rows_of(ops, table, rows) for table in tables
    )
    by_crown = is_rectifier * ops.relu(ops.sign(upper + lower))
    is_moved = (theta != by_crown) & ((on_outputs > 0) | (is_rectifier == 0))
    if has_plane:
        may_cut = usable_planes(ops, ops.concatenate(has_plane), upper, scale) * (on_outputs < 0)
        shares = may_cut * (shares * _SLOPE_STEPS).round() / _SLOPE_STEPS
        on_outputs = on_outputs * (1 - shares)
    # Rounding α, which lies in [0, 1], keeps a saved proof small.
    change = (slopes * _SLOPE_STEPS).round() / _SLOPE_STEPS - slopes
    slopes = slopes + change * is_rectifier * ((scale == 0) & (on_outputs > 0))
    # A slope becomes a β if float16 cannot hold it, or if the prover drops its unit as dead.
    sizes = ops.abs(slopes)
    fits = (sizes < 2**15) & (sizes > 2**-14) & ((upper > 0) | (is_rectifier == 0))
    kept = slopes * ops.cast(fits, slopes)
    betas = theta * scale * is_rectifier + on_outputs * (kept - slopes)
    return is_moved | (scale != 0), mix, kept, betas, shares


def _within(_: Ops, batch: Batch, lower: Array, upper: Array) -> Batch:
    lower = batch.lower.clip(min=lower)
    return batch._replace(lower=lower, upper=batch.upper.clip(max=upper).clip(min=lower))


def _taken(ops: Ops, batch: Batch, rows: Array) -> Batch:
    return Batch(*(rows_of(ops, table, rows) for table in batch))


def rows_of(ops: Ops, table: Array, rows: Array) -> Array:
    """A copy of some subproblems of `table` (..., n), in which one may stand for all."""
    return ops.take(table, rows % table.shape[1])
