"""A branch-and-bound proof of one clause, whose open subproblems always cover what is left."""

import math
from collections.abc import Sequence
from itertools import count, groupby
from operator import attrgetter
from typing import NamedTuple, TypeAlias
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.machine.memory import blocks
from ibpbench.errors import InputError
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.crown import narrow_all
from ibpbench.suite.certification.prover.multipliers import Multipliers, by_node
from ibpbench.suite.certification.prover.planes import Slopes
from ibpbench.suite.certification.prover.record import Kind, Record
from ibpbench.suite.certification.prover.region import Margins, Mix, Region
from ibpbench.suite.certification.prover.rounding import Box, Floats
from ibpbench.suite.certification.prover.rows import Rows, require_indices

Mask: TypeAlias = NDArray[np.bool_]

_MOST_CUTS = 2**12  # that one bound uses. To forget the earlier ones only loosens it
MOST_SUBPROBLEMS = 2**10  # of a step whose cuts are listed at once


class _Cut(NamedTuple):
    """The ends of what the unit at `place` reads. Subproblems share their `earlier` cuts."""

    place: int
    lower: float
    upper: float
    earlier: "_Cut | None"


class _Subproblem(NamedTuple):
    region: Region
    holds_over_reals: bool
    last_cut: _Cut | None = None
    has_less_input: bool = False


_method = attrgetter("region", "has_less_input")


class Cover:
    """An attempt to prove on the `root` that one of the comparisons `weights` · y > `gaps` holds.

    A *subproblem* is a subdomain: a region, and cuts. At the start there is one, numbered 0. It is
    removed only when a dual bound proves it or when its two halves take its place, so a subproblem
    that the search forgets stays open. `record` holds all that was accepted.
    """

    def __init__(self, root: Region, weights: Floats, gaps: Floats, holds_over_reals: bool) -> None:
        self._steps, self._comparisons, self.record = root.steps, (weights, gaps), Record()
        self._open = {0: _Subproblem(root.copy(), holds_over_reals)}
        self._numbers, self._regions = count(1), WeakSet[Region]()
        self._splittable = {*root.steps.nonlinear, *(() if root.balls else (0,))}

    @property
    def holds(self) -> bool:
        """Whether the clause is proved."""
        return not self._open

    def holds_over_reals(self, numbers: Sequence[int] | None = None) -> Mask:
        """Which of some open subproblems, or of all, lack only the allowance for a run."""
        chosen = self._open if numbers is None else numbers
        return np.array([self._open[number].holds_over_reals for number in chosen], bool)

    def region(self, number: int) -> Region:
        """The region of an open subproblem, without its cuts. It is only to be read."""
        return self._open[number].region

    def split(self, numbers: Indices, places: Indices, points: Floats) -> Indices:
        """Replace subproblems by their halves, and return their numbers (n, 2), the lower first.

        Each is cut at its point, in what the unit at its place reads, or in that unit of the input.
        """
        if not numbers.shape == places.shape == points.shape:
            raise InputError("a split does not have one place and one point for each subproblem")
        require_indices("place", places, self._steps.starts[-1])
        nodes = (np.searchsorted(self._steps.starts, places, "right") - 1).tolist()
        if not self._splittable.issuperset(nodes):
            raise InputError("a step splits a linear node or a ball")
        wholes, halves = self._subproblems(numbers), []
        self.record.add(Kind.SPLIT, numbers, places, points)
        at = np.where(np.isfinite(points), points, 0).tolist()
        for whole, node, place, point in zip(wholes, nodes, places.tolist(), at, strict=True):
            for lower, upper in (-math.inf, point), (point, math.inf):
                halves.append(next(self._numbers))
                cut = _Cut(place, lower, upper, whole.last_cut)
                self._open[halves[-1]] = _Subproblem(
                    *whole[:2], cut, whole.has_less_input or not node
                )
        for number in numbers.tolist():
            del self._open[number]
        return np.reshape(halves, (-1, 2)).astype(np.int64)

    def narrow(
        self, number: int, value: int, units: Indices, is_upper: Mask, multipliers: Multipliers
    ) -> None:
        """Tighten one end of some `units` of `value`, on the points at which the clause fails."""
        multipliers.require_rows_for(units, is_upper)
        if len(units) and (region := self._new_region(number)):
            failing = self._mix(multipliers.mix[None])
            region.narrow(value, units, is_upper, multipliers.choices(self._steps), failing)
            self.record.add(Kind.NARROW_PART, [number, value], units, is_upper, given=multipliers)
            self._move(number, region)

    def add_planes(self, number: int, index: int, slopes: Slopes) -> Floats:
        """Give a ReLU node new planes on one subproblem, and return their offsets."""
        if not (region := self._new_region(number)):
            return np.full(len(slopes.units), np.inf)
        offsets, gaps = region.add_planes(index, slopes), np.diff(slopes.places, prepend=0)
        self.record.add(Kind.PLANES, [number, index], *slopes[:2], gaps, slopes.values)
        self._move(number, region)
        return offsets

    def trim(
        self, index: int, numbers: Indices, units: Indices, is_upper: Mask, given: Multipliers
    ) -> Floats:
        """Like `narrow`, for what a nonlinear node reads, in many subproblems of one region.

        Each new end becomes a cut of its subproblem, which is cheap. It returns those ends.
        """
        given.require_rows_for(numbers, units, is_upper)
        subproblems = self._subproblems(np.unique(numbers))
        if index not in self._steps.nonlinear or len({each.region for each in subproblems}) != 1:
            raise InputError("a step trims a linear node, or in several regions")
        require_indices("unit", units, self._steps.sizes[index])
        region, ends = subproblems[0].region, np.where(is_upper, -1.0, 1.0)
        for rows in blocks(len(numbers), min(self._steps.most_rows, MOST_SUBPROBLEMS)):
            distinct, owners = np.unique(numbers[rows], return_inverse=True)
            own, cuts = given.take(rows), _cuts_of(self._subproblems(distinct))
            lower, upper = _boxes(region, own.columns, *cuts, len(distinct))[0][:, :, owners]
            picks, failing = Rows.picking(units[None, rows], ends[rows]), self._mix(own.mix[None])
            choices = own.choices(self._steps, box=(lower, upper))
            ends[rows] *= region.least(self._steps.source(index), picks, choices, failing)[0]
        self.record.add(Kind.TRIM, [index], numbers, units, is_upper, given=given)
        places = (self._steps.starts[index] + units).tolist()
        lows, highs = np.where(is_upper, -np.inf, ends), np.where(is_upper, ends, np.inf)
        for number, *cut in zip(
            numbers.tolist(), places, lows.tolist(), highs.tolist(), strict=True
        ):
            whole = self._open[number]
            self._open[number] = whole._replace(last_cut=_Cut._make([*cut, whole.last_cut]))
        return ends

    def close(self, numbers: Indices, multipliers: Multipliers) -> Mask:
        """Remove the subproblems that the dual bound proves, and return their mask."""
        multipliers.require_rows_for(numbers)
        subproblems, margins, done = self._subproblems(numbers), np.empty((2, len(numbers))), 0
        for (region, has_less_input), group in groupby(subproblems, _method):
            alike, bound = list(group), self._afresh if has_less_input else self._in_region
            rows = slice(done, done := done + len(alike))
            found = bound(region, *_cuts_of(alike), multipliers.take(rows))
            margins[:, rows] = np.reshape(found, (2, len(alike)))
        over_reals, proved = margins > 0
        self.record.add(Kind.CLOSE_PARTS, numbers[over_reals], given=multipliers.take(over_reals))
        for row in np.flatnonzero(over_reals).tolist():
            if proved[row]:
                del self._open[numbers[row]]
            else:
                self._open[numbers[row]] = subproblems[row]._replace(holds_over_reals=True)
        return np.asarray(proved)

    def _new_region(self, number: int) -> Region | None:
        """A subproblem's region with its cuts applied, unless too many regions are held."""
        (subproblem,) = self._subproblems(np.array([number]))
        if len(self._regions) >= 2 * self._steps.most_rows:
            return None
        _restrict(region := subproblem.region.copy(), *_cuts_of([subproblem]))
        return region

    def _move(self, number: int, region: Region) -> None:
        self._regions.add(region)
        self._open[number] = _Subproblem(region, self._open[number].holds_over_reals)

    def _mix(self, shares: NDArray[np.float32]) -> Mix:
        return Mix(shares, *self._comparisons)

    def _subproblems(self, numbers: Indices) -> list[_Subproblem]:
        found = {number: self._open[number] for number in numbers.tolist() if number in self._open}
        if len(found) < len(numbers):
            raise InputError("a step names a subproblem twice, or one that is not open")
        return list(found.values())

    def _in_region(
        self, region: Region, owners: Indices, cuts: Floats, given: Multipliers
    ) -> Margins:
        """Bounds in which a cut narrows only its own unit's interval, if that is a column."""
        (lower, upper), is_empty = _boxes(region, given.columns, owners, cuts, len(given.mix))
        choices = given.choices(self._steps, box=(lower, upper))
        margins = region.margins(self._mix(given.mix[None]), choices)
        return Margins(*(np.where(is_empty, np.inf, each) for each in margins))

    def _afresh(self, region: Region, owners: Indices, cuts: Floats, given: Multipliers) -> Margins:
        """Bounds for which CROWN first tightens every layer on each subdomain."""
        count = len(given.mix)
        known = {v: (a.repeat(count, 0), b.repeat(count, 0)) for v, (a, b) in region.known.items()}
        _restrict(region := Region(self._steps, known), owners, cuts)
        narrow_all(region)
        return region.margins(self._mix(given.mix[:, None]), given.choices(self._steps, count))


def box_of(region: Region, columns: Indices) -> Box:
    """The ends (columns,) of what each column's unit reads, in a region of one box."""
    ends = np.zeros((2, len(columns)))
    for index, span, units in by_node(region.steps, columns):
        ends[:, span] = np.array(region.box(region.steps.source(index)))[:, 0, units]
    return ends[0], ends[1]


def _boxes(
    region: Region, columns: Indices, owners: Indices, cuts: Floats, count: int
) -> tuple[Floats, Mask]:
    """The columns' ends (2, columns, count) in subproblems with these cuts, and which are empty."""
    whole = np.array(box_of(region, columns))[:, :, None]
    lower, upper = box = whole.repeat(count, axis=2)
    is_column = np.isin(cuts[:, 0], columns)
    places, lows, highs = cuts[is_column].T
    entries = np.searchsorted(columns, places), owners[is_column]
    np.maximum.at(lower, entries, lows)
    np.minimum.at(upper, entries, highs)
    is_empty = (lower > upper).any(axis=0)
    box[:, :, is_empty] = whole  # a pole in such a row's box would spoil the others
    return box, is_empty


def _cuts_of(subproblems: list[_Subproblem]) -> tuple[Indices, Floats]:
    """Each cut's index (cuts,) in `subproblems`, and its place and ends (cuts, 3)."""
    owners, table = list[int](), list[float]()
    for owner, subproblem in enumerate(subproblems):
        cut, depth = subproblem.last_cut, 0
        while cut and depth < _MOST_CUTS:
            table += cut[:3]
            cut, depth = cut.earlier, depth + 1
        owners += [owner] * depth
    return np.array(owners, np.int64), np.array(table, np.float64).reshape(-1, 3)


def _restrict(region: Region, owners: Indices, cuts: Floats) -> None:
    """Apply `cuts` to the subdomains `owners`."""
    steps, places = region.steps, cuts[:, 0].astype(np.int64)
    for index in 0, *steps.nonlinear:
        units = places - steps.starts[index]
        if (own := (units >= 0) & (units < steps.sizes[index])).any():
            value = index and steps.source(index)
            region.restrict(value, (owners[own], units[own]), cuts[own, 1], cuts[own, 2])
