"""VNN-LIB 1.0 robustness properties: a box of inputs, and a disjunction of output comparisons.

A property describes a counterexample. Numbers are kept as the decimals that the file spells.
"""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ibpbench.errors import InputError

MAX_BYTES = 100_000_000
MAX_DEPTH = 50

Term: TypeAlias = "str | list[Term]"

_TOKEN = re.compile(r"[()]|[^\s()]+")
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_VARIABLE = re.compile(r"([XY])_(0|[1-9][0-9]{0,8})")
_RELATIONS = ("<=", ">=", "<", ">")
_SOLVER_COMMANDS = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")


class Comparison(NamedTuple):
    """Y_left - Y_right ≤ constant, or < if `strict`. An index of None stands for 0."""

    left: int | None
    right: int | None
    constant: Decimal
    strict: bool


@dataclass(frozen=True)
class Property:
    """Some X with `lower` ≤ X ≤ `upper` gives `outputs` values that meet one of `comparisons`."""

    lower: tuple[Decimal, ...]
    upper: tuple[Decimal, ...]
    outputs: int
    comparisons: tuple[Comparison, ...]


def read_property(path: str | os.PathLike[str]) -> Property:
    """The property in a .vnnlib file. Any other kind of property is refused by name."""
    file = Path(path)
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is past the limit of {MAX_BYTES // 10**6} MB for a property")
    try:
        # Comments may be in any encoding. Elsewhere a stray byte spoils a word, which is refused.
        return parse_property(file.read_text(encoding="utf-8-sig", errors="replace"))
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def parse_property(text: str) -> Property:
    """The property that `text` states."""
    if "\0" in text:
        raise InputError("it is not plain text: unpack it, or save it as UTF-8")
    reader = _Reader()
    for line, command in _commands(text):
        try:
            reader.obey(command)
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
    return reader.finish()


def property_text(spec: Property, comment: str) -> str:
    """`spec` as VNN-COMP writes its properties, under a one-line `comment`."""
    lines = [f"; {comment}", ""]
    lines += [f"(declare-const X_{index} Real)" for index in range(len(spec.lower))]
    lines += [f"(declare-const Y_{index} Real)" for index in range(spec.outputs)]
    for index, (lower, upper) in enumerate(zip(spec.lower, spec.upper, strict=True)):
        lines += [f"(assert (<= X_{index} {decimal_text(upper)}))"]
        lines += [f"(assert (>= X_{index} {decimal_text(lower)}))"]
    disjuncts = [f"    (and {_comparison_text(comparison)})" for comparison in spec.comparisons]
    return "\n".join([*lines, "(assert (or", *disjuncts, "))", ""])


def decimal_text(number: Decimal) -> str:
    """`number` exactly, with a point and no exponent, as SMT-LIB spells a real."""
    text = format(number if number else Decimal(0), "f")
    return text if "." in text or not number.is_finite() else f"{text}.0"


def _comparison_text(comparison: Comparison) -> str:
    left, right, constant, strict = comparison
    greater = decimal_text(constant) if right is None else f"Y_{right}"
    lesser = decimal_text(constant.copy_negate()) if left is None else f"Y_{left}"
    return f"({'>' if strict else '>='} {greater} {lesser})"


def _commands(text: str) -> Iterator[tuple[int, list[Term]]]:
    """Each top-level expression, with the line on which it starts."""
    stack: list[list[Term]] = []
    start = 0
    for line, content in enumerate(text.split("\n"), 1):
        for token in _TOKEN.findall(content.partition(";")[0]):
            if token == "(":
                start = start if stack else line
                stack.append([])
                if len(stack) > MAX_DEPTH:
                    raise InputError(f"line {start}: brackets nest past the limit of {MAX_DEPTH}")
            elif not stack:
                raise InputError(f"line {line}: {_shown(token)} stands outside any brackets")
            elif token != ")":
                stack[-1].append(token)
            elif len(stack) > 1:
                stack[-2].append(stack.pop())
            else:
                yield start, stack.pop()
    if stack:
        raise InputError(f"line {start}: a bracket is never closed; is the file cut short?")


class _Variable(NamedTuple):
    letter: str
    number: int


class _Reader:
    """Collects declarations, bounds and the one disjunction."""

    def __init__(self) -> None:
        self._declared: dict[str, _Variable] = {}
        self._lower: dict[int, Decimal] = {}
        self._upper: dict[int, Decimal] = {}
        self._comparisons: tuple[Comparison, ...] = ()

    def obey(self, command: list[Term]) -> None:
        match command:
            case ["declare-const", str(name), "Real"] | ["declare-fun", str(name), [], "Real"]:
                if not (parts := _VARIABLE.fullmatch(name)):
                    raise _unsupported(
                        f"the variable {_shown(name)}, which is not named X_i or Y_i,"
                    )
                self._declared[name] = _Variable(parts[1], int(parts[2]))
            case ["assert", formula]:
                self._assert(_unwrapped(formula))
            case [name, *_] if name in _SOLVER_COMMANDS:
                pass
            case _:
                raise _unsupported(f"the command {_shown(command)}")

    def finish(self) -> Property:
        if not self._declared:
            raise InputError("it is empty, or declares no variables")
        inputs, outputs = self._count("X"), self._count("Y")
        for index in range(inputs):
            for side, ends in (("lower", self._lower), ("upper", self._upper)):
                if index not in ends:
                    raise _unsupported(f"an unbounded input (X_{index} has no {side} bound)")
            if self._lower[index] > self._upper[index]:
                raise InputError(f"the box is empty: X_{index}'s lower bound exceeds its upper")
        if not self._comparisons:
            raise _unsupported("a property with no comparison of outputs")
        lower, upper = (
            tuple(map(e.__getitem__, range(inputs))) for e in (self._lower, self._upper)
        )
        return Property(lower, upper, outputs, self._comparisons)

    def _count(self, letter: str) -> int:
        numbers = {v.number for v in self._declared.values() if v.letter == letter}
        if missing := set(range(max(1, len(numbers)))) - numbers:
            raise InputError(f"{letter}_{min(missing)} is not declared")
        return len(numbers)

    def _assert(self, formula: Term) -> None:
        match formula:
            case ["and", *parts] if parts:
                for part in parts:
                    self._assert(_unwrapped(part))
            case [relation, _, _] if relation in _RELATIONS and _mentions_inputs(formula):
                self._bound(formula)
            case _:
                comparisons = tuple(self._disjuncts(formula))
                if self._comparisons:
                    raise _unsupported("a conjunction of conditions on the outputs")
                self._comparisons = comparisons

    def _bound(self, formula: Term) -> None:
        match self._inequality(formula):
            case _, _, True:
                raise _unsupported(f"the strict bound on an input {_shown(formula)}")
            case _Variable("X", index), Decimal() as upper, _:
                self._upper[index] = min(upper, self._upper.get(index, upper))
            case Decimal() as lower, _Variable("X", index), _:
                self._lower[index] = max(lower, self._lower.get(index, lower))
            case _:
                raise _unsupported(f"the comparison of an input with a variable {_shown(formula)}")

    def _disjuncts(self, formula: Term) -> Iterator[Comparison]:
        match formula:
            case ["or", *parts] if parts:
                if _mentions_inputs(formula):
                    raise _unsupported("a disjunction of input regions")
                for part in parts:
                    yield from self._disjuncts(_unwrapped(part))
            case ["and", _, *_]:
                raise _unsupported(
                    f"the conjunction of conditions on the outputs {_shown(formula)}"
                )
            case _:
                yield self._comparison(formula)

    def _comparison(self, formula: Term) -> Comparison:
        match self._inequality(formula):
            case _Variable(_, left), _Variable(_, right), strict:
                return Comparison(left, right, Decimal(0), strict)
            case _Variable(_, left), Decimal() as constant, strict:
                return Comparison(left, None, constant, strict)
            case Decimal() as constant, _Variable(_, right), strict:
                return Comparison(None, right, constant.copy_negate(), strict)
        raise _unsupported(f"the comparison of two numbers {_shown(formula)}")

    def _inequality(self, formula: Term) -> tuple[_Variable | Decimal, _Variable | Decimal, bool]:
        """The lesser side, the greater side, and whether they must differ."""
        match formula:
            case [str(relation), first, second] if relation in _RELATIONS:
                lesser, greater = (first, second) if "<" in relation else (second, first)
                return self._operand(lesser), self._operand(greater), "=" not in relation
        raise _unsupported(f"the condition {_shown(formula)}")

    def _operand(self, term: Term) -> _Variable | Decimal:
        match term:
            case str(name) if name in self._declared:
                return self._declared[name]
            case str(word):
                return _number(word)
            case ["-", str(word)] if word not in self._declared:
                return _number(word).copy_negate()
        raise _unsupported(f"the arithmetic {_shown(term)}")


def _number(word: str) -> Decimal:
    if not (_NUMBER.fullmatch(word) and math.isfinite(float(word))):
        raise InputError(f"{_shown(word)} is neither a declared variable nor a finite decimal")
    return Decimal(word)


def _unwrapped(formula: Term) -> Term:
    """`formula` without the `and`s and `or`s of a single part around it."""
    match formula:
        case ["and" | "or", only]:
            return _unwrapped(only)
    return formula


def _mentions_inputs(term: Term) -> bool:
    return term.startswith("X_") if isinstance(term, str) else any(map(_mentions_inputs, term))


def _spelt(term: Term) -> str:
    return term if isinstance(term, str) else f"({' '.join(map(_spelt, term))})"


def _shown(term: Term) -> str:
    text = _spelt(term)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def _unsupported(what: str) -> InputError:
    return InputError(
        f"{what} is not supported: a property must be a box and a disjunction of output comparisons"
    )
