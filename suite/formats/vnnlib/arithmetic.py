"""Linear expressions in a property's variables, worked out in fractions."""

import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from ibpbench.errors import InputError
from ibpbench.suite.formats.vnnlib.syntax import Term, shown, unsupported

MAX_DIGITS = 4000  # in a numerator or a denominator

_TOO_LONG = 10**MAX_DIGITS
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_ONE = Fraction(1)


class Variable(NamedTuple):
    """X_number, an input, or Y_number, an output."""

    letter: str
    number: int


# The coefficient of each variable, and under None the constant. Zeros are left out.
Linear: TypeAlias = dict[Variable | None, Fraction]


def linear(term: Term, declared: Mapping[str, Variable]) -> Linear:
    """The value of `term`, which is made of numbers, variables, +, -, * and /."""
    match term:
        case str(name) if name in declared:
            return {declared[name]: _ONE}
        case str(word):
            return {None: number} if (number := _number(word)) else {}
        case ["+" | "-" | "*" | "/" as operator, _, *_]:
            first, *rest = (linear(operand, declared) for operand in term[1:])
            if operator == "+":
                return _sum([first, *rest])
            if operator == "-":
                return difference(first, _sum(rest)) if rest else difference({}, first)
            if operator == "*":
                return _product([first, *rest], term)
            if rest:
                return _product([first, *(_reciprocal(divisor, term) for divisor in rest)], term)
    raise unsupported(f"the arithmetic {shown(term)}")


def difference(first: Linear, second: Linear) -> Linear:
    """`first` - `second`."""
    return _sum([first, {key: -value for key, value in second.items()}])


def _number(word: str) -> Fraction:
    if len(word) > MAX_DIGITS:
        raise InputError(f"{shown(word)} is past the limit of {MAX_DIGITS:,} digits")
    if not (_NUMBER.fullmatch(word) and math.isfinite(float(word))):
        raise InputError(f"{shown(word)} is neither a declared variable nor a finite decimal")
    return Fraction(*Decimal(word).as_integer_ratio())


def _sum(parts: Iterable[Linear]) -> Linear:
    total: Linear = {}
    for part in parts:
        for key, value in part.items():
            total[key] = _short(total[key] + value) if key in total else value
    return {key: value for key, value in total.items() if value}


def _product(factors: list[Linear], term: Term) -> Linear:
    *constants, last = sorted(factors, key=_has_variables)
    scale = _ONE
    for factor in constants:
        if _has_variables(factor):
            raise unsupported(f"the product of variables {shown(term)}")
        scale = _short(scale * factor.get(None, 0))
    return {key: _short(scale * value) for key, value in last.items() if scale}


def _reciprocal(divisor: Linear, term: Term) -> Linear:
    if _has_variables(divisor):
        raise unsupported(f"the division by a variable {shown(term)}")
    if not divisor:
        raise InputError(f"{shown(term)} divides by zero")
    return {None: 1 / divisor[None]}


def _has_variables(value: Linear) -> bool:
    return any(key is not None for key in value)


def _short(number: Fraction) -> Fraction:
    if max(abs(number.numerator), number.denominator) >= _TOO_LONG:
        raise InputError(f"the arithmetic gives a number past the limit of {MAX_DIGITS:,} digits")
    return number
