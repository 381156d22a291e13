"""Rigorous intermediate bounds on a network's values, and the dual bound that tightens them."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibpbench.suite.certification.prover.ball import Balls, length_above
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.dual_steps import DualSteps, Multipliers, Unchanged, dot
from ibpbench.suite.certification.prover.outward import guarded, magnitude
from ibpbench.suite.certification.prover.rounding import (
    FLOOR,
    Box,
    Floats,
    require_ieee_arithmetic,
    slack,
)


class Margins(NamedTuple):
    """Lower bounds (n, k) in real arithmetic, and in any run. Without disturbances they are one."""

    real: Floats
    as_run: Floats


class Region:
    """n subdomains of a network's input, with rigorous bounds on every value of its graph.

    `known` maps the numbers of some values, 0 among them, to boxes with corners (n, units). The
    i-th subdomain is the set of inputs at which all those values lie in their i-th boxes. A box is
    only ever tightened to bounds that are proved on the whole subdomain. If a lower bound then
    exceeds an upper one, the subdomain has no points, and is marked in `empty` (n,).

    If `steps` has disturbances, a point of a subdomain is an input together with a run's. With
    `balls`, each subdomain is cut to its ball, whose centre lies in the input's box.
    """

    def __init__(
        self, steps: DualSteps, known: Mapping[int, Box], balls: Balls | None = None
    ) -> None:
        require_ieee_arithmetic()
        self._steps, self._known, self.balls = steps, dict(known), balls
        self._boxes: list[Box] = []
        self.empty = np.zeros(len(known[0][0]), bool)

    def box(self, value: int) -> Box:
        """The bounds (lower, upper) on `value`, each (n, units).

        They are IBP's bounds from the earlier values, intersected with any known box.
        """
        while (next_value := len(self._boxes)) <= value:
            with np.errstate(all="ignore"):
                lower, upper = self._from_sources(next_value) if next_value else self._known[0]
            if next_value in self._known:
                lower = np.fmax(lower, self._known[next_value][0])
                upper = np.fmin(upper, self._known[next_value][1])
                self.empty |= (lower > upper).any(axis=1)
            self._boxes.append((lower, np.maximum(lower, upper)))
        return self._boxes[value]

    def narrow(self, value: int, units: Indices, multipliers: Mapping[int, Multipliers]) -> None:
        """Tighten the bounds on some `units` (n, m) of `value` by the dual bound.

        `multipliers` are those of each earlier nonlinear node, for the rows `unit_rows(units)`.
        """
        lower, upper = (ends.copy() for ends in self.box(value))
        least = self._dual_bound(value, unit_rows(units, lower.shape[1]), 0, 0, multipliers).as_run
        members, (below, above) = np.arange(len(units))[:, None], np.split(least, 2, axis=1)
        np.maximum.at(lower, (members, units), below)
        np.minimum.at(upper, (members, units), -above)
        self._known[value] = lower, upper
        del self._boxes[value:]

    def margins(
        self,
        weights: Floats,
        gaps: Floats,
        mix: NDArray[Any],
        multipliers: Mapping[int, Multipliers],
    ) -> Margins:
        """Lower bounds on Σ_c share_c (weights_c · outputs - gaps_c) over each subdomain.

        `weights` (n, width, outputs) may have been rounded once, and `gaps` is (n, width). The
        shares are `mix` (n, k, width), made non-negative and normalised. So where a bound is
        positive, every point of the subdomain meets one of the comparisons. `multipliers` are
        those of each nonlinear node. An empty subdomain has the bound +∞.
        """
        output = self._steps.graph.last
        with np.errstate(all="ignore"):
            shares = np.fmax(mix.astype(np.float64), 0)
            shares /= shares.sum(axis=2, keepdims=True)
            reach = dot(np.abs(weights) + FLOOR, magnitude(self.box(output))) + np.abs(gaps)
            terms = shares @ weights, -dot(shares, gaps), dot(shares, reach)
            allowance: Any = 0
            if disturbances := self._steps.disturbances:
                down, up = (moved[:, None] for moved in disturbances.at_outputs(self.box(output)))
                costs = np.select([weights > 0, weights < 0], [weights * down, -weights * up])
                allowance = dot(shares, costs.sum(axis=2))
        least = self._dual_bound(output, *terms, multipliers, gaps.shape[1], allowance)
        return Margins(*(np.where(self.empty[:, None], np.inf, each) for each in least))

    def _from_sources(self, value: int) -> Box:
        node, rule = self._steps.graph.node(value), self._steps[value].rule
        if disturbances := self._steps.disturbances:
            rule = partial(disturbances.enclose, node, rule)
        return guarded(rule, *(self._boxes[source] for source in node.sources))

    def _allowance(self, value: int, rows: Floats) -> Any:
        """(n, k): the most that the disturbance of one node can take from `rows` · value."""
        if (disturbances := self._steps.disturbances) is None:
            return 0
        node = self._steps.graph.node(value)
        most = disturbances.bound(node, self._steps[value].rule, *map(self.box, node.sources))
        return 0 if most is None else dot(np.abs(rows), most)

    def _dual_bound(
        self,
        value: int,
        rows: Floats,
        total: Any,
        size: Any,
        multipliers: Mapping[int, Multipliers],
        width: int = 1,
        allowance: Any = 0,
    ) -> Margins:
        """Lower bounds on `rows` · value + `total`, or -∞ after an overflow or a NaN.

        `size` is the rounding size (see `dual_steps`) of what the caller has computed, which is a
        sum over `width` comparisons. `allowance` is what a run may lose past this value.
        """
        pending, reach = {value: rows}, 1 + magnitude(self.box(value)).sum(axis=1)
        with np.errstate(all="ignore"):
            while latest := max(pending):
                step, sources = self._steps[latest], self._steps.graph.node(latest).sources
                rows = pending.pop(latest)
                allowance = allowance + self._allowance(latest, rows)
                if not isinstance(step, Unchanged):
                    proposed = multipliers.get(latest)
                    rows, constant, added = step.backward(rows, self.box(*sources), proposed)
                    total, size = total + constant, size + added
                for source in sources:
                    largest = magnitude(self.box(source))
                    reach = reach + largest.sum(axis=1)
                    if source in pending:
                        pending[source] = pending[source] + rows
                        size = size + dot(np.abs(pending[source]), largest)
                    else:
                        pending[source] = rows
            rows, (lower, upper) = pending[0], self.box(0)
            at_input = dot(np.maximum(rows, 0), lower) + dot(np.minimum(rows, 0), upper)
            if self.balls:
                fall = self.balls.radii * length_above(rows)
                by_ball = dot(rows, self.balls.centres) - fall
                size = size + np.where(by_ball > at_input, fall, 0)
                at_input = np.where(by_ball > at_input, by_ball, at_input)
            total = total + at_input
            size = size + dot(np.abs(rows), magnitude((lower, upper)))
            roundings = 2 * sum(self._steps.sizes) + 4 * self._steps.graph.last + width
            least = total - (slack(roundings) * size + FLOOR * reach[:, None])
            both = least, least - allowance * (1 + slack(roundings))
        return Margins(*(np.where(np.isfinite(each), each, -np.inf) for each in both))


def unit_rows(units: Indices, size: int) -> Floats:
    """(n, 2 m, size): rows that pick the `units` (n, m) of a value, and then their negatives."""
    rows = np.zeros((len(units), 2, units.shape[1], size))
    np.put_along_axis(rows, units[:, None, :, None], np.reshape([1.0, -1.0], (2, 1, 1)), axis=3)
    return rows.reshape(len(units), -1, size)
