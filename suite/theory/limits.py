"""The theorem's limits on ε and the width, with the constants hidden in O and Ω set to 1."""

import math
from dataclasses import dataclass
from decimal import Context, Decimal, localcontext


@dataclass(frozen=True)
class Limits:
    """Orders of magnitude, as `Decimal`s because they can lie beyond the range of a float.

    Attributes:
        largest_eps: min(δ² λ0² / (d^2.5 n³), √(2dR) / log(√(2πd/R) ξ)).
        finite_width_eps: δ² λ0² / (d^2.5 n⁴), below which the width's denominator is positive.
        smallest_width: (d^1.5 n⁴ δ λ0 / (δ² λ0² - ε d^2.5 n⁴))², or None for no finite width.
    """

    largest_eps: Decimal
    finite_width_eps: Decimal
    smallest_width: Decimal | None


def theorem_limits(
    shape: tuple[int, ...], *, xi: float, lambda0: float, eps: float, delta: float
) -> Limits:
    """The limits for data of `shape` (n, d) whose least norm is `xi`."""
    if lambda0 == 0 or xi == 0:
        return Limits(Decimal(0), Decimal(0), None)
    with localcontext(Context(prec=40)):
        n, d = map(Decimal, shape)
        margin, tau = Decimal(delta) * Decimal(lambda0), Decimal(math.tau)
        finite_width_eps = margin**2 / (d**2 * d.sqrt() * n**4)
        reach = tau.sqrt() * Decimal(xi) / 384 * margin / (d * d.sqrt() * n**2)  # R
        logarithm = ((tau * d / reach).sqrt() * Decimal(xi)).ln()
        largest_eps = n * finite_width_eps
        if logarithm > 0:  # always so for data in [0, 1]
            largest_eps = min(largest_eps, (2 * d * reach).sqrt() / logarithm)
        denominator = margin**2 - Decimal(eps) * d**2 * d.sqrt() * n**4
        width = (d * d.sqrt() * n**4 * margin / denominator) ** 2 if denominator > 0 else None
    return Limits(largest_eps, finite_width_eps, width)
