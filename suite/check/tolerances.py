"""The one table of tolerances, and the error that they apply to."""

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

Kind: TypeAlias = Literal["operation", "trajectory", "adam", "objective"]

TOLERANCES: dict[tuple[Kind, str], float] = {
    # A sum of k terms is off by about √k units of rounding: for k = 784 that is 3e-15 in float64
    # and 2e-6 in float32. The worst of thousands of entries, two layers deep, is allowed ten times
    # that in float32, which still catches TF32 (3e-4). float64 has digits to spare.
    ("operation", "float64"): 1e-12,
    ("operation", "float32"): 2e-5,
    # Steps feed on each other's errors. float32 has no entry: sooner or later it puts some unit on
    # the other side of its kink, and the paths then part for good.
    ("trajectory", "float64"): 1e-10,
    # Adam divides by the gradient's size, down to 1e-8, which magnifies the rounding of small ones.
    ("adam", "float64"): 1e-8,
    # Central differences of the reference at step 1e-6 carry a rounding error of 1e-16 / 1e-6.
    # An attack follows the sign of a gradient, which float32 may flip.
    ("objective", "float64"): 1e-7,
}


_WIDEST = 500  # times the table's tolerance: float32 that is off by over 1% is always a mismatch
WIDEST_IN_FLOAT32 = _WIDEST * TOLERANCES["operation", "float32"]


class Expected(NamedTuple):
    """A result, with what the reference has found out about computing it in float32.

    `rounding` is the relative error that this network may cause, as by cancellation. `doubt` says
    how far each entry can move if the units that lie within rounding of a kink change sides.
    """

    values: ArrayLike
    rounding: float = 0.0
    doubt: ArrayLike = 0.0

    def judge(self, found: ArrayLike, kind: Kind, dtype: str) -> tuple[float, float]:
        """The error of `found`, and its tolerance."""
        widening = min(_WIDEST, max(1, self.rounding / TOLERANCES["operation", "float32"]))
        error = relative_error(found, self.values, self.doubt if dtype == "float32" else 0.0)
        return error, widening * TOLERANCES[kind, dtype]


def relative_error(found: ArrayLike, expected: ArrayLike, doubt: ArrayLike = 0.0) -> float:
    """max (|found - expected| - doubt) / max |expected|; infinite for a NaN or unlike shapes."""
    ours: Any = np.asarray(found, np.float64)
    theirs: Any = np.asarray(expected, np.float64)
    if ours.shape != theirs.shape:
        return np.inf
    with np.errstate(divide="ignore", invalid="ignore"):
        excess = (np.abs(ours - theirs) - doubt).max(initial=0)
        error = float(excess and excess / np.abs(theirs).max())
    return np.inf if np.isnan(error) else error
