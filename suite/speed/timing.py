"""Timing contenders in turns, so that a noisy machine slows them all alike."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ibpbench.suite.speed.workload import Contender

# A library's idle threads spin for a while after it returns, and would slow the next contender.
# A GPU gets no pause, in which it would lower its clocks.
_PAUSE_SECONDS = 0.2


def interleaved(
    contenders: Sequence[Contender], rounds: int, title: str, *, pause: bool
) -> dict[str, NDArray[np.float64]]:
    """For each contender, the seconds (rounds,) that a run took, after one run to warm up."""
    rng = np.random.default_rng(0)
    seconds = {contender.name: np.empty(rounds) for contender in contenders}
    for contender in contenders:
        contender.run()
    for index in tqdm(range(rounds), desc=title, leave=False, disable=None):
        for turn in rng.permutation(len(contenders)):
            time.sleep(_PAUSE_SECONDS * pause)
            seconds[contenders[turn].name][index] = seconds_of(contenders[turn])
    return seconds


def seconds_of(contender: Contender) -> float:
    """The time of one run."""
    start = time.perf_counter()
    contender.run()
    return time.perf_counter() - start


def median_and_spread(samples: NDArray[Any]) -> str:
    """The median, and in brackets the quartiles."""
    low, median, high = (_rounded(value) for value in np.quantile(samples, [0.25, 0.5, 0.75]))
    return f"{median} ({low}-{high})"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
