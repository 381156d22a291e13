"""Measuring the quantities that the paper's proof bounds, along gradient flows.

The flows cover a grid of radii and widths, and a power law in the width is fitted to each quantity.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ibpbench.backends.backend import Backend
from ibpbench.backends.network.networks import TwoLayerNet
from ibpbench.checks import whole_number
from ibpbench.datasets.dataset import Dataset
from ibpbench.errors import InputError
from ibpbench.suite.diagnostics.probe import require_room_for_spectrum
from ibpbench.suite.diagnostics.request import Diagnostics
from ibpbench.suite.flow.loop import FlowRecipe, integrate
from ibpbench.suite.theory.inputs import Floats
from ibpbench.suite.theory.kernel import lambda0
from ibpbench.suite.training.status import Status

# The figures that the proof needs to vanish as the width grows.
SCALING = ("gram_drift_infinite", "gram_drift", "movement_max", "movement_mean", "activation_flips")

_DIAGNOSTICS = Diagnostics(("eigenvalues", "drift", "movement"), examples=None)


class Flow(NamedTuple):
    """One flow of the grid, without its weights."""

    status: Status
    history: dict[str, Floats]

    def peak(self, name: str) -> float:
        """The greatest recorded value of a column, since the proof bounds each at all times."""
        return float(self.history[name].max())


class PowerLaw(NamedTuple):
    """value ≈ factor · width^exponent, with the exponent's standard error. NaN where unknown."""

    factor: float
    exponent: float
    error: float


@dataclass(frozen=True)
class ProofGrid:
    """The radii and widths to try. All radii start from the same networks, drawn from `seed`."""

    radii: Sequence[float]
    widths: Sequence[int]
    recipe: FlowRecipe
    seed: int = 0

    def __post_init__(self) -> None:
        radii = sorted({replace(self.recipe, eps=eps).eps for eps in self.radii})
        widths = sorted({whole_number("width", width) for width in self.widths})
        if len(widths) < 2:
            raise InputError("fitting an exponent needs two widths or more: give them to --width")
        object.__setattr__(self, "radii", radii)
        object.__setattr__(self, "widths", widths)


@dataclass(frozen=True)
class Proof:
    """The `flows` of a grid, by (ε, width), and λ0 of their data (see `theory.kernel`)."""

    grid: ProofGrid
    flows: dict[tuple[float, int], Flow]
    lambda0: float

    def peaks(self, eps: float, name: str) -> list[float]:
        """The greatest value along the flow of the column `name`, at each of the grid's widths."""
        return [self.flows[eps, width].peak(name) for width in self.grid.widths]

    def law(self, eps: float, name: str) -> PowerLaw:
        """The power law in the width that fits `peaks` best."""
        return fit_power_law(self.grid.widths, self.peaks(eps, name))


def measure_proof(
    data: Dataset, grid: ProofGrid, *, backend: Backend, progress: bool = False
) -> Proof:
    """Follow each flow of `grid`, with diagnostics on all of `data`."""
    require_room_for_spectrum(backend, len(data), "take a subset with --limit N")
    flows, total = {}, len(grid.radii) * sum(grid.widths)
    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(total=total, bar_format=layout, disable=not progress or None, leave=False) as bar:
        for eps, width in product(grid.radii, grid.widths):
            bar.set_description(f"flow at ε = {eps:g}, width {width:,}")
            net = TwoLayerNet.random(width, data.x.shape[1], grid.seed)
            recipe = replace(grid.recipe, eps=eps)
            run = integrate(net, data, recipe, backend=backend, diagnostics=_DIAGNOSTICS)
            flows[eps, width] = Flow(run.status, run.history)
            bar.update(width)
    return Proof(grid, flows, lambda0(data.x))


def fit_power_law(widths: Sequence[int], values: Sequence[float]) -> PowerLaw:
    """Fit values ≈ factor · widths^exponent by least squares on the logarithms.

    Every field is NaN unless all values are positive and finite. The standard error needs at least
    three widths.
    """
    from scipy.stats import linregress

    if not all(0 < value < math.inf for value in values):
        return PowerLaw(math.nan, math.nan, math.nan)
    fit = linregress(np.log(widths), np.log(values))
    error = float(fit.stderr) if len(widths) > 2 else math.nan
    return PowerLaw(math.exp(fit.intercept), float(fit.slope), error)
