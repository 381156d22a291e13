"""The PGD attack with restarts, on any backend. It only proposes points, which are then judged.

An inactive ReLU passes no gradient, and may be active only in a far corner of the box. So most
restarts begin in a wider box, where more are active, and shrink it to the true one on the way.
In an ℓ2 ball, a step follows the gradient itself and not its signs.
"""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ibpbench.backends.layered.model import LayeredBounder
from ibpbench.checks import whole_number
from ibpbench.suite.certification.counterexamples.goals import Goals
from ibpbench.suite.certification.counterexamples.judge import Evidence
from ibpbench.suite.certification.prover.ball import Balls
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.prover import Mask
from ibpbench.suite.certification.prover.rounding import Box, Floats

Singles: TypeAlias = NDArray[np.float32]

MOST_RESTARTS = MOST_STEPS = 1_000_000

_BATCH = 512
_BRIEF_BATCH = 32  # before a deadline: a few descents that end are worth more than many that do not
_LAST_STEP = 0.01  # as a share of the box's width
_MOMENTUM = 0.5
_WIDEST = 16  # times the true box


@dataclass(frozen=True)
class Effort:
    """How hard to search: up to `restarts` descents of `steps` steps in each box."""

    restarts: int = 20
    steps: int = 20
    seed: int = 0

    def __post_init__(self) -> None:
        whole_number("restarts", self.restarts, maximum=MOST_RESTARTS)
        whole_number("steps", self.steps, maximum=MOST_STEPS)
        whole_number("seed", self.seed, minimum=0)

    @property
    def brief(self) -> Self:
        """The same with few restarts, for an attack that will be repeated."""
        return replace(self, restarts=min(self.restarts, _BRIEF_BATCH))

    def __str__(self) -> str:
        return f"PGD, {self.restarts} restarts of {self.steps} steps"


class Pgd:
    """Searches `goals` for points at which their claim fails. Each descent aims at one clause."""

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

        With `needs_one`, the first such point ends the whole search. No step begins after the
        `deadline`, which is a value of `time.monotonic()`. A `title` shows a bar.
        """
        if not clauses or time.monotonic() >= deadline:
            return
        goals, aims = self._goals, self._ranked(clauses)
        largest = _BATCH if deadline == math.inf else max(_BRIEF_BATCH, len(aims))
        queue, size = (
            self._descents(aims),
            _power_of_two(min(largest, _BATCH, self._claim.block_size)),
        )
        total = self._effort.restarts
        with tqdm(total=total, desc=title, leave=False, disable=title is None or None) as bar:
            while time.monotonic() < deadline and (batch := list(islice(queue, size))):
                # A power of two limits JAX's compilations. Repeated entries fill up the batch.
                filled = np.resize(batch, (_power_of_two(2 * len(batch) - 1), 3))
                restarts, rows, aimed = filled.T
                box = goals.outer[0][rows], goals.outer[1][rows]
                balls = goals.balls and goals.balls.take(rows)
                points, margins = self._descend(
                    box, balls, goals.cases[rows], aimed, restarts == 0, deadline
                )
                best = _lowest_of_each(rows, margins)
                best = best[margins[best] <= 0]
                goals.propose(rows[best], points[best], "attack")
                if needs_one and Evidence.CLEAR in map(goals.evidence, rows[best].tolist()):
                    return
                bar.update(int(restarts.max()) - bar.n)

    def _ranked(self, clauses: Mapping[int, Indices]) -> dict[int, Indices]:
        """Each box's `clauses`, in ascending order of their margins at its centre."""
        rows, (lower, upper) = list(clauses), self._goals.outer
        outputs = self._model.outputs(lower[rows] / 2 + upper[rows] / 2)
        margins = self._claim.best_of_clauses(self._margins(outputs, self._goals.cases[rows]))
        return {
            row: clauses[row][np.argsort(own[clauses[row]], kind="stable")]
            for row, own in zip(rows, margins, strict=True)
        }

    def _descents(self, aims: Mapping[int, Indices]) -> Iterator[tuple[int, int, int]]:
        """(restart, row, clause) for every box's first restart, then its second, and so on.

        A box's clauses take turns. It drops out as soon as it has a clear counterexample.
        """
        for restart in range(self._effort.restarts):
            left = (row for row in aims if self._goals.evidence(row) < Evidence.CLEAR)
            if (first := next(left, None)) is None:
                return
            for row in chain([first], left):
                yield restart, row, aims[row][restart % len(aims[row])]

    def _descend(
        self, box: Box, balls: Balls | None, cases: Indices, aims: Indices, first: Mask, end: float
    ) -> tuple[Floats, Floats]:
        """Run one descent in each of n boxes, on the margin of its clause in `aims` (n,).

        It returns the iterates (n, d) at which the least margin of all clauses was lowest, and
        those margins (n,). No step begins after the time `end`.
        """
        (lower, upper), rows = box, np.arange(len(cases))
        weights = self._claim.weights(cases, self._claim.members[aims, 0]).toarray()
        centre, half_width = lower / 2 + upper / 2, upper / 2 - lower / 2
        place, widening = self._starts(lower.shape, first)
        if balls:
            centre, half_width = balls
            limits = (lower - centre) / half_width, (upper - centre) / half_width
            place = _directions(place).clip(*limits)
        best, lowest, velocity = place.copy(), np.full(len(rows), np.inf), np.zeros_like(place)
        for step, power in self._schedule():
            if time.monotonic() >= end:
                break
            scale = widening**power
            x = centre + half_width * (scale[:, None] * place)
            if self._claim.width > 1:
                weights = self._weights_of_greatest(x, cases, aims)
            outputs, gradient = self._model.input_gradient(x, weights)
            least = self._claim.best_of_clauses(self._margins(outputs, cases)).min(axis=1)
            better = (least < lowest) & (scale == 1)
            best[better], lowest[better] = place[better], least[better]
            velocity *= _MOMENTUM
            if balls:
                is_blocked = np.where(gradient > 0, place <= limits[0], place >= limits[1])
                velocity += _directions(np.where(is_blocked, 0, gradient))
                place = (place - step * velocity).clip(*limits)
                place /= np.linalg.norm(place, axis=1, keepdims=True).clip(1)
            else:
                velocity += (gradient > 0).view(np.int8) - (gradient < 0).view(np.int8)  # NaN: 0
                place = (place - step * velocity).clip(-1, 1)
        if balls:
            return (centre + half_width * best).clip(lower, upper), lowest
        share = (best.astype(np.float64) + 1) / 2  # this form reaches each face exactly
        return (lower * (1 - share) + upper * share).clip(lower, upper), lowest

    def _starts(self, shape: tuple[int, ...], first: Mask) -> tuple[Singles, Singles]:
        """Random starts (n, d) in [-1, 1], and the factors (n,) by which the boxes start wider.

        About half of the coordinates are ±1. A descent that is `first` starts at the centre of the
        true box instead.
        """
        places = (4 * self._rng.random(shape, np.float32) - 2).clip(-1, 1)
        widening = _WIDEST ** self._rng.uniform(-0.5, 1, len(first)).clip(0).astype(np.float32)
        places[first], widening[first] = 0, 1
        return places, widening

    def _schedule(self) -> list[tuple[float, float]]:
        """Each step's length in half-widths, and the exponent of the widening at that step."""
        shrinking = self._effort.steps // 3
        powers = np.linspace(1, 0, shrinking, endpoint=False).tolist()
        lengths = np.geomspace(1, 2 * _LAST_STEP, self._effort.steps - shrinking).tolist()
        # The last entry only scores the last point.
        return [(1, power) for power in powers] + [(length, 0) for length in [*lengths, 0]]

    def _weights_of_greatest(self, x: Floats, cases: Indices, aims: Indices) -> Floats:
        """The weights (n, outputs) of each aimed clause's comparison with the greatest margin."""
        members, margins = self._claim.members[aims], self._margins(self._model.outputs(x), cases)
        greatest = np.take_along_axis(margins, members, axis=1).argmax(axis=1)
        return self._claim.weights(cases, members[np.arange(len(x)), greatest]).toarray()

    def _margins(self, outputs: Floats, cases: Indices) -> Floats:
        """The margins w · y - gap (n, comparisons) for the `outputs` y (n, outputs)."""
        return self._claim.sides(outputs, cases) - self._claim.gap_above


def _directions(vectors: NDArray[np.floating]) -> NDArray[np.floating]:
    """`vectors` (n, d) at length 1, or 0 where they have no direction."""
    return np.nan_to_num(
        vectors / np.linalg.norm(vectors, axis=1, keepdims=True), posinf=0, neginf=0
    )


def _power_of_two(limit: int) -> int:
    """The greatest that is at most `limit`."""
    return 1 << (limit.bit_length() - 1)


def _lowest_of_each(rows: Indices, margins: Floats) -> Indices:
    """For each distinct value in `rows`, the place where its margin is lowest."""
    order = np.argsort(margins, kind="stable")
    return order[np.unique(rows[order], return_index=True)[1]]
