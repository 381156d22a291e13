"""Directed rounding: the float64 numbers on either side of a real one, and boxes made of them."""

from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.network.perturbation import Clip, Perturbation
from ibpbench.errors import UnavailableError

Floats: TypeAlias = NDArray[np.float64]
Box: TypeAlias = tuple[Floats, Floats]

# An absolute error term that covers underflow: even its square is far above what underflow loses.
# IBP adds it only for nonzero values, so exact zeros stay exact and decide a dead network's ties.
FLOOR = 2.0**-400


def outer_box(x: Floats, perturbation: Perturbation) -> Box:
    """The smallest box of floats that contains the exact set around `x` (n, d), for proofs."""
    eps, clip = perturbation.radii, perturbation.ends
    return _clipped(-_sum_rounded_up(-x, eps), _sum_rounded_up(x, eps), clip)


def inner_box(x: Floats, perturbation: Perturbation) -> Box:
    """The largest box of floats inside the exact box around `x` (n, d), for counterexamples."""
    eps, clip = perturbation.radii, perturbation.ends
    return _clipped(_sum_rounded_up(x, -eps), -_sum_rounded_up(-x, -eps), clip)


def limits_of(precision: np.dtype[Any]) -> Any:
    """NumPy's `finfo`, which does not know bfloat16 itself."""
    if np.issubdtype(precision, np.floating):
        return np.finfo(precision)
    import ml_dtypes  # slow to import

    return ml_dtypes.finfo(precision)


@np.errstate(over="ignore", under="ignore")
def narrowed_to(precision: np.dtype[Any], lower: Floats, upper: Floats) -> Box:
    """The least and greatest values of a `precision` in a box. They cross where it has none."""
    low, high = lower.astype(precision), upper.astype(precision)
    infinity = precision.type(np.inf)
    low = np.where(low < lower, np.nextafter(low, infinity), low)
    high = np.where(high > upper, np.nextafter(high, -infinity), high)
    return low.astype(np.float64), high.astype(np.float64)


def floats_around(numbers: Iterable[Decimal | Fraction]) -> Box:
    """The nearest floats at or below, and at or above, each of `numbers`."""
    nearest, excess = np.array(list(map(_nearest_float, numbers)), np.float64).reshape(-1, 2).T
    with np.errstate(over="ignore", under="ignore"):
        below = np.where(excess > 0, np.nextafter(nearest, -np.inf), nearest)
        return below, np.where(excess < 0, np.nextafter(nearest, np.inf), nearest)


def floats_outside(lower: NDArray[Any], upper: NDArray[Any]) -> Box:
    """The smallest box of floats that contains an exact box, whose corners are Fractions."""
    below, above = floats_around(lower.ravel())[0], floats_around(upper.ravel())[1]
    return below.reshape(lower.shape), above.reshape(upper.shape)


@np.errstate(over="ignore", under="ignore")
def floats_inside(
    lower: NDArray[Any], upper: NDArray[Any], open_lower: NDArray[Any], open_upper: NDArray[Any]
) -> Box:
    """The least and greatest floats in an exact box, without its open ends. They may cross."""
    below, above = floats_outside(lower, upper)
    return (
        np.where(open_lower | (below != lower), np.nextafter(below, np.inf), below),
        np.where(open_upper | (above != upper), np.nextafter(above, -np.inf), above),
    )


def slack(terms: int) -> float:
    """The relative error 2 (n + 8) u that covers all rounding in a layer with sums of n `terms`.

    u = 2⁻⁵³ is the unit roundoff of float64.
    """
    return (terms + 8) * 2.0**-52


def sum_bound(term: Floats, x: Floats, outwards: int) -> Floats:
    """A bound on x + `term`: from below if `outwards` is -1, and from above if it is 1."""
    return _moved_outwards(x + term, outwards, may_underflow=False)


def product_bound(factor: Floats | float, x: Floats, outwards: int) -> Floats:
    """Likewise, a bound on x `factor`."""
    return _moved_outwards(x * factor, outwards, may_underflow=(x != 0) & (factor != 0))


def quotient_bound(divisor: NDArray[Any], x: Floats, outwards: int) -> Floats:
    """Likewise, a bound on x / `divisor`."""
    return _moved_outwards(x / divisor, outwards, may_underflow=x != 0)


def _moved_outwards(value: Floats, outwards: int, may_underflow: Any) -> Floats:
    moved = np.abs(value)  # then in place, since this is a quarter of the prover's IBP
    moved *= outwards * slack(0)
    moved += outwards * FLOOR * may_underflow
    moved += value
    return moved


def require_ieee_arithmetic() -> None:
    """Refuse to go on if a library has changed how this thread rounds."""
    one, half_spacing, least_normal = np.array([1, 2.0**-53, 2.0**-1022])
    with np.errstate(under="ignore"):
        gradual = least_normal / 2 * 2 == least_normal
    if not (gradual and one + half_spacing == one and one + 1.5 * half_spacing > one):
        raise UnavailableError(
            "certificates need IEEE arithmetic, but this process flushes tiny numbers to zero or "
            "does not round to nearest: undo torch.set_flush_denormal, or whatever changed it"
        )


def _nearest_float(number: Decimal | Fraction) -> tuple[float, int]:
    """The float nearest to `number`, and the sign of that float minus `number`."""
    top, bottom = number.as_integer_ratio()
    nearest = top / bottom
    held_top, held_bottom = nearest.as_integer_ratio()
    excess = held_top * bottom - top * held_bottom
    return nearest, (excess > 0) - (excess < 0)


def _sum_rounded_up(a: Floats, b: Any) -> Floats:
    with np.errstate(all="ignore"):
        total = a + b
        b_taken = total - a
        error = (a - (total - b_taken)) + (b - b_taken)  # Knuth's two-sum: exact, or NaN
        return np.nextafter(total, np.inf, out=total, where=~(error <= 0))


def _clipped(lower: Floats, upper: Floats, clip: Clip) -> Box:
    return (lower, upper) if clip is None else (lower.clip(*clip), upper.clip(*clip))
