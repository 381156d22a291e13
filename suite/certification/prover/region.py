"""Rigorous intermediate bounds on a network's values, and the dual bound that tightens them."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.machine.memory import blocks
from ibpbench.suite.certification.prover.ball import Balls, length_above
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.dual_steps import DualSteps, Join, Sums
from ibpbench.suite.certification.prover.outward import magnitude
from ibpbench.suite.certification.prover.planes import Planes, Slopes
from ibpbench.suite.certification.prover.rounding import (
    FLOOR,
    Box,
    Floats,
    require_ieee_arithmetic,
    slack,
)
from ibpbench.suite.certification.prover.rows import Rows, dot, require_indices
from ibpbench.suite.certification.prover.terms import Choice, Lines, Term, term_of, term_of_input


class Margins(NamedTuple):
    """Lower bounds (n, k) in real arithmetic, and in any run. Without disturbances they are one."""

    real: Floats
    as_run: Floats


class Mix(NamedTuple):
    """The functions Σ_c share_c (weights_c · outputs - gaps_c), k for each of n subdomains.

    `shares` is (n, k, width), and a negative one counts as 0. So a function is at most 0 wherever
    all its comparisons fail. `gaps` broadcasts to that, and `weights` has the outputs as a further
    axis. The weights may have been rounded once.
    """

    shares: NDArray[Any]
    weights: Floats
    gaps: Floats


class _Value(NamedTuple):
    box: Box
    is_live: NDArray[np.bool_]  # (units,): not exactly 0 throughout
    reach: Floats  # (n, 1): the sum of the magnitudes of this value and all before it


class Region:
    """n subdomains of a network's input, with rigorous bounds on every value of its graph.

    `known` maps the numbers of some values, 0 among them, to boxes with corners (n, units). The
    i-th subdomain is the set of inputs at which all those values lie in their i-th boxes. If a
    lower bound exceeds an upper one, the subdomain has no points, and is marked in `empty` (n,).

    If `steps` has disturbances, a point of a subdomain is an input together with a run's. With
    `balls`, each subdomain is cut to its ball.

    Attributes:
        widest: the most units that the last dual bound had coefficients for, in any one value.
    """

    def __init__(
        self, steps: DualSteps, known: Mapping[int, Box], balls: Balls | None = None
    ) -> None:
        require_ieee_arithmetic()
        self.steps, self.known, self.balls, self.widest = steps, dict(known), balls, 1
        self._values: list[_Value] = []
        self._terms: dict[int, Term | None] = {}
        self._planes: dict[int, Planes] = {}
        self.empty = np.zeros(len(known[0][0]), bool)

    def copy(self) -> Self:
        """The same subdomains, to be narrowed apart from these."""
        other = copy.copy(self)
        other.known, other.empty = self.known.copy(), self.empty.copy()
        other._values, other._terms = self._values.copy(), self._terms.copy()
        return other

    @np.errstate(all="ignore")
    def box(self, value: int) -> Box:
        """The bounds (lower, upper) on `value`, each (n, units).

        They are IBP's bounds from the earlier values, intersected with any known box.
        """
        while (index := len(self._values)) <= value:
            lower, upper = (
                self.steps.enclose(index, *self._given(index)) if index else self.known[0]
            )
            if index in self.known:
                lower = np.fmax(lower, self.known[index][0])
                upper = np.fmin(upper, self.known[index][1])
                self.empty |= (lower > upper).any(axis=1)
            size = magnitude(box := (lower, np.maximum(lower, upper)))
            reach = size.sum(axis=1, keepdims=True) + (self._values[-1].reach if index else 1)
            self._values.append(_Value(box, np.asarray(size.any(axis=0)), reach))
        return self._values[value].box

    @np.errstate(all="ignore")
    def term(self, index: int) -> Term | None:
        """The term of the dual bound for a node, or for the input."""
        if index not in self._terms:
            self.box(index)
            if index:
                given = self._given(index)
                allowance = self.steps.disturbance(index, *given)
                self._terms[index] = term_of(self.steps[index], given, allowance)
            else:
                self._terms[index] = term_of_input(self.box(0))
        return self._terms[index]

    def transposed(self, index: int, rows: Rows) -> list[tuple[int, Rows]]:
        """The rows on each source of a node that is `Sums` or a `Join`."""
        step, sources = self.steps[index], self.steps.graph.node(index).sources
        if isinstance(step, Join):
            return step.transposed(rows, sources)
        assert isinstance(step, Sums)
        self.box(sources[0])
        return [(sources[0], step.transposed(rows, self._values[sources[0]].is_live))]

    def restrict(self, value: int, entries: tuple[Any, Any], lower: Any, upper: Any) -> None:
        """Keep only the points at which some units of `value` lie between `lower` and `upper`.

        `entries` indexes an array (n, units). The caller answers for the points that are lost.
        """
        self.known[value] = low, high = self.box(value)[0].copy(), self.box(value)[1].copy()
        np.fmax.at(low, entries, lower)
        np.fmin.at(high, entries, upper)
        del self._values[value:]
        self._terms = {i: term for i, term in self._terms.items() if i < value}

    def narrow(
        self,
        value: int,
        units: Indices,
        is_upper: NDArray[np.bool_],
        choices: Mapping[int, Choice],
        failing: Mix | None = None,
    ) -> None:
        """Tighten one end of each of the `units` (k,) of `value`, in a region of one box.

        With `failing`, it keeps only the points at which each unit's mix may be at most 0.
        """
        require_indices("value", np.array([value]), len(self.steps.sizes))
        require_indices("unit", units, self.steps.sizes[value])
        least, signs = np.empty(len(units)), np.where(is_upper, -1.0, 1.0)
        for block in blocks(len(units), self.steps.most_rows):
            own = {index: choice.take(block) for index, choice in choices.items()}
            mix = failing and failing._replace(shares=failing.shares[:, block])
            (least[block],) = self.least(
                value, Rows.picking(units[None, block], signs[block]), own, mix
            )
        ends = np.where(is_upper, -np.inf, least), np.where(is_upper, -least, np.inf)
        self.restrict(value, (0, units), *ends)

    @np.errstate(all="ignore")
    def add_planes(self, index: int, slopes: Slopes) -> Floats:
        """Replace the planes of a ReLU node, in a region of one box. Return their offsets."""

        def least(pending: dict[int, Rows], choices: Mapping[int, Choice]) -> Floats:
            return self._dual_bound(pending, 0, choices, 0).as_run

        planes = Planes(self.steps, index, slopes, self.box, least)
        self._planes = self._planes | {index: planes}  # a copy of the region shares the old ones
        return planes.offsets

    @np.errstate(all="ignore")
    def least(
        self, value: int, rows: Rows, choices: Mapping[int, Choice], failing: Mix | None = None
    ) -> Floats:
        """(n, k): lower bounds on `rows` · value, at the points where each mix is `failing`."""
        pending, tally = self._start(failing) if failing else ({}, 0)
        pending[value] = pending[value] + rows if value in pending else rows
        width = failing.shares.shape[2] if failing else 0
        return self._dual_bound(pending, tally, choices, width).as_run

    @np.errstate(all="ignore")
    def margins(self, mix: Mix, choices: Mapping[int, Choice]) -> Margins:
        """Lower bounds on each function of `mix` over its subdomain, or +∞ if that is empty.

        Where a bound is positive, every point of the subdomain meets one of the comparisons.
        """
        least = self._dual_bound(*self._start(mix), choices, mix.shares.shape[2])
        return Margins(*(np.where(self.empty[:, None], np.inf, each) for each in least))

    def _given(self, index: int) -> list[Box]:
        return [self._values[source].box for source in self.steps.graph.node(index).sources]

    def _start(self, mix: Mix) -> tuple[dict[int, Rows], Floats]:
        """The rows of `mix` on the output, and the tally (3, n, k) of what comes after it."""
        (_, weights, gaps), output = mix, self.steps.graph.last
        shares, box = np.fmax(mix.shares.astype(np.float64), 0), self.box(output)
        size = ((np.abs(weights) + FLOOR) * magnitude(box)[:, None, None]).sum(axis=3)
        allowance: Any = 0
        if disturbances := self.steps.disturbances:
            down, up = (moved[:, None, None] for moved in disturbances.at_outputs(box))
            costs = np.select([weights > 0, weights < 0], [weights * down, -weights * up])
            allowance = costs.sum(axis=3)
        parts = -gaps, size + np.abs(gaps), allowance
        rows = Rows.of((shares[:, :, None] @ weights)[:, :, 0])
        return {output: rows}, np.stack([(shares * part).sum(axis=2) for part in parts])

    def _dual_bound(
        self, pending: dict[int, Rows], tally: Any, choices: Mapping[int, Choice], width: int
    ) -> Margins:
        """Lower bounds on the sum of the `pending` rows, or -∞ after an overflow or a NaN.

        `tally` is that of what the caller has computed, which is a sum over `width` comparisons.
        """
        self.box(start := max(pending))
        added: Any
        self.widest = 1
        while index := max(pending):
            rows, term = pending.pop(index), self.term(index)
            self.widest = max(self.widest, len(rows.units))
            if isinstance(term, Lines):
                choice = choices.get(index)
                parts = list[tuple[int, Rows]]()
                if index in self._planes and choice and choice.shares is not None:
                    rows, parts, added = self._planes[index].backward(rows, choice)
                    tally = tally + added
                rows, added = term.backward(rows, choice)
                parts.append((self.steps.source(index), rows))
            else:
                added, parts = term.tally(rows) if term else 0, self.transposed(index, rows)
            tally = tally + added
            for source, part in parts:
                pending[source] = pending[source] + part if source in pending else part
        total, size, allowance = tally + self._at_input(pending[0])
        roundings = 2 * sum(self.steps.sizes) + 16 * (self.steps.graph.last + 1) + width
        least = total - (slack(roundings) * size + FLOOR * self._values[start].reach)
        both = least, least - allowance * (1 + slack(roundings))
        return Margins(*(np.where(np.isfinite(each), each, -np.inf) for each in both))

    def _at_input(self, rows: Rows) -> Floats:
        term = self.term(0)
        assert term is not None
        self.widest = max(self.widest, len(rows.units))
        tally = term.tally(rows)
        if self.balls:
            fall = self.balls.radii * length_above(np.moveaxis(rows.values, 0, 2))
            by_ball = dot(self.balls.centres[None, :, rows.units], rows.values)[0] - fall
            tally[1] += np.where(by_ball > tally[0], fall, 0)
            tally[0] = np.where(by_ball > tally[0], by_ball, tally[0])
        return tally
