"""The PGD attack with restarts, on any backend. It only proposes points, which are then judged.

An inactive ReLU passes no gradient, and may be active only in a far corner of the box. So most
restarts begin in a wider box, where more are active, and shrink it to the true one on the way.
In an ℓ2 ball, a step follows the gradient itself and not its signs.

A hard counterexample is found by one descent in ten or in a hundred, but the others come near it.
So once each clause has had a turn, the restarts go to those whose margins came nearest to 0.
"""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ibpbench.backends.layered.model import LayeredBounder
from ibpbench.checks import whole_number
from ibpbench.suite.certification.counterexamples.goals import Goals
from ibpbench.suite.certification.counterexamples.judge import Evidence
from ibpbench.suite.certification.prover.ball import Balls
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.rounding import Box, Floats

Singles: TypeAlias = NDArray[np.float32]

MOST_RESTARTS = MOST_STEPS = 1_000_000

_BATCH = 512
_BRIEF_BATCH = 32  # before a deadline: a few descents that end are worth more than many that do not
_BRIEF_STEPS = 20
_LAST_STEP = 0.01  # as a share of the box's width
_MOMENTUM = 0.5
_WIDEST = 16  # times the true box

# A clause with the share s of its margin left is due restarts in proportion to 1 / s².
_LEAST_SHARE = 0.02
_WORTHWHILE = 0.1  # `pursue` gives it this / s², which is at most 250
_PATIENCE = 0.1  # the share of its time that `pursue` may spend on clauses that are not near


@dataclass(frozen=True)
class Effort:
    """How hard to search: `restarts` descents for each box, of `steps` steps."""

    restarts: int = 20
    steps: int = 20
    seed: int = 0

    def __post_init__(self) -> None:
        whole_number("restarts", self.restarts, maximum=MOST_RESTARTS)
        whole_number("steps", self.steps, maximum=MOST_STEPS)
        whole_number("seed", self.seed, minimum=0)

    @property
    def brief(self) -> Self:
        """The same with few and short descents, for an attack that will be repeated."""
        return replace(
            self, restarts=min(self.restarts, _BRIEF_BATCH), steps=min(self.steps, _BRIEF_STEPS)
        )

    def __str__(self) -> str:
        return f"PGD, {self.restarts} restarts of {self.steps} steps"


class _Region:
    """n boxes, or the balls in them, in which a *place* (n, d) has its coordinates in [-1, 1]."""

    def __init__(self, box: Box, balls: Balls | None) -> None:
        self._box, self._is_ball, (lower, upper) = box, bool(balls), box
        self.centre, self.half_width = balls or (lower / 2 + upper / 2, upper / 2 - lower / 2)
        self._limits = tuple(map(self._place_of, box)) if balls else (-1, 1)

    def _place_of(self, x: Floats) -> Singles:
        return np.nan_to_num(((x - self.centre) / self.half_width).astype(np.float32))

    def point_at(self, place: Singles) -> Floats:
        if self._is_ball:
            return (self.centre + self.half_width * place).clip(*self._box)
        share = (place.astype(np.float64) + 1) / 2  # this form reaches each face exactly
        return (self._box[0] * (1 - share) + self._box[1] * share).clip(*self._box)

    def inside(self, place: Singles) -> Singles:
        place = place.clip(*self._limits)
        if self._is_ball:
            place /= np.linalg.norm(place, axis=1, keepdims=True).clip(1)
        return place

    def steepest(self, place: Singles, gradient: Floats) -> NDArray[Any]:
        """The unit step along the `gradient`, in the region's norm. A NaN gives no step."""
        if not self._is_ball:
            return (gradient > 0).view(np.int8) - (gradient < 0).view(np.int8)
        is_blocked = np.where(gradient > 0, place <= self._limits[0], place >= self._limits[1])
        free = np.where(is_blocked, 0, gradient)
        return np.nan_to_num(free / np.linalg.norm(free, axis=1, keepdims=True), posinf=0, neginf=0)


class _Aims:
    """p pairs of a box and a clause, in `rows` and `clauses`, and how near each came to failing."""

    def __init__(self, rows: Indices, clauses: Indices, at_centre: Floats) -> None:
        self.rows, self.clauses, self._at_centre = rows, clauses, at_centre
        self.lowest, self.tries = at_centre.copy(), np.zeros(len(rows), np.int64)

    def most_due(self, among: Indices, count: int) -> tuple[Indices, float]:
        """The pairs for the next `count` descents, and the least of their (tries + 1) s²."""
        shares = np.where(self._at_centre <= 0, 0, self.lowest / self._at_centre)
        squares = np.fmin(shares, 1).clip(_LEAST_SHARE) ** 2
        among = among[np.argsort((squares * (self.tries + 1))[among], kind="stable")[:count]]
        costs = squares[among, None] * (self.tries[among, None] + np.arange(1, count + 1))
        return among[np.argsort(costs, axis=None, kind="stable")[:count] // count], costs[0, 0]


class Pgd:
    """Searches `goals` for points at which their claim fails, and leaves them in `goals.found`.

    Each descent aims at one clause. No step begins after a `deadline`, which is a value of
    `time.monotonic()`.
    """

    def __init__(self, model: LayeredBounder, goals: Goals, effort: Effort) -> None:
        self._model, self._goals, self._claim, self._effort = model, goals, goals.claim, effort
        self._rng = np.random.default_rng(effort.seed)

    @np.errstate(over="ignore", invalid="ignore", divide="ignore")
    def search(
        self,
        clauses: Mapping[int, Indices],
        *,
        deadline: float = math.inf,
        needs_one: bool = False,
        title: str | None = None,
    ) -> None:
        """Attack some `clauses` of each box, by its row, until it has a clear counterexample.

        With `needs_one`, the first such point ends the whole search. A `title` shows a bar.
        """
        if not clauses or time.monotonic() >= deadline:
            return
        aims, total = self._aims(clauses), self._effort.restarts * len(clauses)
        size = self._batch_size(_BATCH if deadline == math.inf else len(clauses))
        with tqdm(total=total, desc=title, leave=False, disable=title is None or None) as bar:
            for batch in self._batches(aims, size):
                is_broken = self._attack(aims, batch, self._effort.steps, deadline)
                if (needs_one and is_broken) or time.monotonic() >= deadline:
                    return
                bar.update(len(batch))

    @np.errstate(over="ignore", invalid="ignore", divide="ignore")
    def pursue(self, row: int, clauses: Indices, *, deadline: float = math.inf) -> None:
        """Attack some `clauses` of one box, for as long as a margin comes near to 0.

        Where none does, it ends after the effort's restarts or a small share of its time.
        """
        if (now := time.monotonic()) >= deadline:
            return
        patience, effort = now + _PATIENCE * (deadline - now), self._effort
        aims, size = self._aims({row: clauses}), self._batch_size(1)
        pairs, steps = np.arange(len(clauses)), effort.brief.steps
        batch = np.resize(pairs, min(size, effort.restarts))
        while not self._attack(aims, batch, steps, deadline):
            (batch, cost), now = aims.most_due(pairs, size), time.monotonic()
            is_patient = now < patience and aims.tries.sum() < effort.restarts
            if now >= deadline or not (is_patient or cost <= _WORTHWHILE):
                return
            steps = min(effort.steps, steps + _BRIEF_STEPS)

    def _batch_size(self, wanted: int) -> int:
        return _power_of_two(min(max(_BRIEF_BATCH, wanted), _BATCH, self._claim.block_size))

    def _aims(self, clauses: Mapping[int, Indices]) -> _Aims:
        """Box by box, the `clauses` in ascending order of their margins at its centre."""
        rows, (lower, upper) = np.array(list(clauses)), self._goals.outer
        outputs = self._model.outputs(lower[rows] / 2 + upper[rows] / 2)
        margins = self._claim.best_of_clauses(self._margins(outputs, self._goals.cases[rows]))
        boxes = np.repeat(np.arange(len(rows)), list(map(len, clauses.values())))
        aimed = np.concatenate(list(clauses.values()))
        aimed = aimed[np.lexsort((margins[boxes, aimed], boxes))]
        return _Aims(rows[boxes], aimed, margins[boxes, aimed])

    def _batches(self, aims: _Aims, size: int) -> Iterator[Indices]:
        """The pairs for up to `size` descents at a time, in boxes without a clear counterexample.

        A box's clauses take turns for half of its restarts. The other half are pooled.
        """
        pooled = self._effort.restarts // 2
        turns = self._turns(aims, self._effort.restarts - pooled)
        while batch := list(islice(turns, size)):
            yield np.array(batch)
        spent = 0
        while (rows := np.intersect1d(aims.rows, self._goals.open_rows)).size:
            if (count := min(size, pooled * len(rows) - spent)) <= 0:
                return
            yield aims.most_due(np.flatnonzero(np.isin(aims.rows, rows)), count)[0]
            spent += count

    def _turns(self, aims: _Aims, restarts: int) -> Iterator[int]:
        """The pair for every open box's first restart, then for its second, and so on."""
        evidence = self._goals.evidence
        spans = list(pairwise(np.flatnonzero(np.diff(aims.rows, prepend=-1, append=-1)).tolist()))
        for restart in range(restarts):
            spans = [span for span in spans if evidence(aims.rows[span[0]]) < Evidence.CLEAR]
            if not spans:
                return
            yield from (start + restart % (end - start) for start, end in spans)

    def _attack(self, aims: _Aims, batch: Indices, steps: int, end: float) -> bool:
        """Descend for each pair in `batch`, and say whether that found a clear counterexample."""
        # A power of two limits JAX's compilations. Repeated entries fill up the batch.
        goals, pairs = self._goals, np.resize(batch, _power_of_two(2 * len(batch) - 1))
        rows = aims.rows[pairs]
        box = goals.outer[0][rows], goals.outer[1][rows]
        region = _Region(box, goals.balls and goals.balls.take(rows))
        place, widening = self._starts(aims, pairs)
        schedule = _schedule(steps, widening)
        points, least, aimed = self._descend(
            region, goals.cases[rows], aims.clauses[pairs], region.inside(place), schedule, end
        )
        np.add.at(aims.tries, pairs, 1)
        np.fmin.at(aims.lowest, pairs, aimed)
        best = _lowest_of_each(rows, least)
        best = best[least[best] <= 0]
        goals.propose(rows[best], points[best], "attack")
        return Evidence.CLEAR in map(goals.evidence, rows[best].tolist())

    def _descend(
        self,
        region: _Region,
        cases: Indices,
        clauses: Indices,
        place: Singles,
        schedule: list[tuple[float, Singles]],
        end: float,
    ) -> tuple[Floats, Floats, Floats]:
        """Run one descent from each `place` (n, d), on the margin of its one of `clauses` (n,).

        It returns the iterates (n, d) at which the least margin of all clauses was lowest, those
        margins (n,), and the lowest (n,) of the clause that was aimed at.
        """
        weights = self._claim.weights(cases, self._claim.members[clauses, 0]).toarray()
        best, velocity = place.copy(), np.zeros_like(place)
        lowest, aimed = np.full((2, len(place)), np.inf)
        for step, scale in schedule:
            if time.monotonic() >= end:
                break
            x = region.centre + region.half_width * (scale[:, None] * place)
            if self._claim.width > 1:
                weights = self._weights_of_greatest(x, cases, clauses)
            outputs, gradient = self._model.input_gradient(x, weights)
            margins = self._claim.best_of_clauses(self._margins(outputs, cases))
            margins[scale != 1] = np.inf
            aimed = np.fmin(aimed, margins[np.arange(len(x)), clauses])
            better = margins.min(axis=1) < lowest
            best[better], lowest[better] = place[better], margins[better].min(axis=1)
            velocity *= _MOMENTUM
            velocity += region.steepest(place, gradient)
            place = region.inside(place - step * velocity)
        return region.point_at(best), lowest, aimed

    def _starts(self, aims: _Aims, pairs: Indices) -> tuple[Singles, Singles]:
        """Random starts (n, d) in [-1, 1], and the factors (n,) by which the boxes start wider.

        About half of the coordinates are ±1. A box's first descent starts at its centre instead.
        """
        shape = len(pairs), self._goals.outer[0].shape[1]
        places = (4 * self._rng.random(shape, np.float32) - 2).clip(-1, 1)
        widening = _WIDEST ** self._rng.uniform(-0.5, 1, len(pairs)).clip(0).astype(np.float32)
        rows, first = np.unique(aims.rows[pairs], return_index=True)
        first = first[~np.isin(rows, aims.rows[aims.tries > 0])]
        places[first], widening[first] = 0, 1
        return places, widening

    def _weights_of_greatest(self, x: Floats, cases: Indices, aims: Indices) -> Floats:
        """The weights (n, outputs) of each aimed clause's comparison with the greatest margin."""
        members, margins = self._claim.members[aims], self._margins(self._model.outputs(x), cases)
        greatest = np.take_along_axis(margins, members, axis=1).argmax(axis=1)
        return self._claim.weights(cases, members[np.arange(len(x)), greatest]).toarray()

    def _margins(self, outputs: Floats, cases: Indices) -> Floats:
        """The margins w · y - gap (n, comparisons) for the `outputs` y (n, outputs)."""
        return self._claim.sides(outputs, cases) - self._claim.gap_above


def _schedule(steps: int, widening: Singles) -> list[tuple[float, Singles]]:
    """Each step's length in half-widths, and the factors (n,) by which the boxes are then wider."""
    shrinking = steps // 3 if widening.max() > 1 else 0
    powers = np.linspace(1, 0, shrinking, endpoint=False).tolist()
    lengths = np.geomspace(1, 2 * _LAST_STEP, steps - shrinking).tolist()
    # The last entry only scores the last point.
    return [(1, widening**power) for power in powers] + [(n, widening**0) for n in [*lengths, 0]]


def _power_of_two(limit: int) -> int:
    """The greatest that is at most `limit`."""
    return 1 << (limit.bit_length() - 1)


def _lowest_of_each(rows: Indices, margins: Floats) -> Indices:
    """For each distinct value in `rows`, the place where its margin is lowest."""
    order = np.argsort(margins, kind="stable")
    return order[np.unique(rows[order], return_index=True)[1]]
