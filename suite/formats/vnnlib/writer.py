"""Writing robustness properties, and exact numbers, as VNN-COMP spells them."""

from collections.abc import Sequence
from decimal import Context, Decimal
from fractions import Fraction


def robustness_text(
    lower: Sequence[Decimal], upper: Sequence[Decimal], own: int, outputs: int, comment: str
) -> str:
    """The property that, somewhere in the box, another class ties with `own` or beats it.

    A single output stands for the logits (Y_0, 0).
    """
    lines = [f"; {comment}", ""]
    lines += [f"(declare-const X_{index} Real)" for index in range(len(lower))]
    lines += [f"(declare-const Y_{index} Real)" for index in range(outputs)]
    for index, (low, high) in enumerate(zip(lower, upper, strict=True)):
        lines += [f"(assert (<= X_{index} {number_text(high)}))"]
        lines += [f"(assert (>= X_{index} {number_text(low)}))"]
    rivals = [f"    (and (>= Y_{rival} Y_{own}))" for rival in range(outputs) if rival != own]
    if outputs == 1:
        rivals = [f"    (and ({'>=' if own else '<='} Y_0 0.0))"]
    return "\n".join([*lines, "(assert (or", *rivals, "))", ""])


def number_text(number: Decimal | Fraction) -> str:
    """`number` exactly: with a point and no exponent, or as a quotient if it has no such form."""
    if isinstance(number, Fraction):
        top, bottom = map(Decimal, number.as_integer_ratio())
        if not is_decimal(number):
            return f"(/ {number_text(top)} {number_text(bottom)})"
        digits = number.numerator.bit_length() + number.denominator.bit_length()
        number = Context(prec=digits).divide(top, bottom)
    text = format(number if number else Decimal(0), "f")
    return text if "." in text or not number.is_finite() else f"{text}.0"


def is_decimal(number: Fraction) -> bool:
    """Whether its decimal digits come to an end."""
    return pow(10, number.denominator.bit_length(), number.denominator) == 0
