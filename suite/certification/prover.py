"""The only source of verdicts: proofs that a claim holds on a box, or that it fails at a point."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.layer_tree import layer_arrays
from ibpbench.backends.layers import Conv, Dense, Layer
from ibpbench.backends.networks import Net, Network
from ibpbench.backends.numpy.layered import Kernels
from ibpbench.checks import finite_array
from ibpbench.suite.certification.claims import Claim, Indices
from ibpbench.suite.certification.enclosure import Enclosure
from ibpbench.suite.certification.rounding import Floats, floats_around

Mask: TypeAlias = NDArray[np.bool_]

EXACT_LIMIT = 20_000  # operations in a forward pass: a tenth of a second in fractions

_fractions: Any = np.frompyfunc(Fraction, 1, 1)


class Prover:
    """Decides `claim` for `net`, where rounding allows. `cases` (n,) picks each row's case.

    A two-layer network's a / √m is rounded, but by one positive factor, which changes no sign.
    """

    def __init__(self, net: Net, claim: Claim) -> None:
        self.claim, self._net = claim, net.as_network()
        self._enclosure = Enclosure(self._net)
        self._gap_below, self._gap_above = floats_around(claim.gaps)

    def margins(self, lower: Floats, upper: Floats, cases: Indices) -> Floats:
        """(n, comparisons): IBP margins less their rounding error. A positive one is a proof."""
        least, _ = self._enclosure.differences(lower, upper, self.claim, cases)
        with np.errstate(over="ignore"):
            return least - self._gap_above  # a difference of floats has the right sign

    def refutes(self, points: NDArray[Any], cases: Indices) -> Mask:
        """(n,): whether the claim provably fails at `points` (n, d), of floats or of Decimals."""
        lower = upper = points
        if points.dtype == object:
            lower, upper = (ends.reshape(points.shape) for ends in floats_around(points.flat))
        least, most = self._enclosure.differences(lower, upper, self.claim, cases)
        fails = np.where(self.claim.ties_hold, most < self._gap_below, most <= self._gap_below)
        refuted = np.asarray(fails.any(axis=1))
        too_close = ~refuted & (least <= self._gap_above).any(axis=1)
        if too_close.any() and _operations(self._net) <= EXACT_LIMIT:
            refuted[too_close] = self._fails_exactly(points[too_close], cases[too_close])
        return refuted

    def _fails_exactly(self, points: NDArray[Any], cases: Indices) -> Mask:
        x = points.reshape(-1, *self._net.input_shape)
        for layer in self._net.layers:
            x = _apply_exactly(layer, x)
        margins = self.claim.differences(x, cases) - _fractions(np.array(self.claim.gaps))
        return np.where(self.claim.ties_hold, margins < 0, margins <= 0).any(axis=1)


def _apply_exactly(layer: Layer, x: NDArray[Any]) -> NDArray[Any]:
    """The reference's own rule, on fractions alone: a mean of ints would be a float."""
    changes = {
        name: _fractions(finite_array(name, array)) for name, array in layer_arrays(layer).items()
    }
    x = _fractions(x)
    if isinstance(layer, Conv):  # the reference would pad with int64, which can overflow
        borders = [(side, side) for side in (0, 0, *layer.padding)]
        x, changes["padding"] = np.pad(x, borders, constant_values=_fractions(0)), (0, 0)
    return Kernels().outputs((replace(layer, **changes),), x)


def _operations(net: Network) -> int:
    return sum(
        math.prod(shape) * (layer.weight[0].size if isinstance(layer, Dense | Conv) else 1)
        for layer, shape in zip(net.layers, net.shapes[1:], strict=True)
    )
