"""The bracketed expressions of SMT-LIB, in which a property is written."""

import re
import sys
from collections.abc import Callable, Iterator
from typing import TypeAlias

from ibpbench.errors import InputError

MAX_DEPTH = 50

Term: TypeAlias = "str | list[Term]"

KeepTime: TypeAlias = Callable[[], None]  # called often, and may raise to stop the reading

_TOKEN = re.compile(r"[()]|[^\s()]+")


def commands(text: str, keep_time: KeepTime) -> Iterator[tuple[int, list[Term]]]:
    """Each top-level expression, with the line on which it starts."""
    stack: list[list[Term]] = []
    start = 0
    for line, content in enumerate(text.split("\n"), 1):
        for token in _TOKEN.findall(content.partition(";")[0]):
            if token == "(":
                keep_time()
                start = start if stack else line
                stack.append([])
                if len(stack) > MAX_DEPTH:
                    raise InputError(f"line {start}: brackets nest past the limit of {MAX_DEPTH}")
            elif not stack:
                raise InputError(f"line {line}: {shown(token)} stands outside any brackets")
            elif token != ")":
                stack[-1].append(sys.intern(token))  # a large file repeats a few words
            elif len(stack) > 1:
                stack[-2].append(stack.pop())
            else:
                yield start, stack.pop()
    if stack:
        raise InputError(f"line {start}: a bracket is never closed; is the file cut short?")


def shown(term: Term) -> str:
    """The beginning of `term`, in quotes, for a message."""
    text = _spelt(term)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def unsupported(what: str) -> InputError:
    """The error for something that SMT-LIB may allow, and a property may not."""
    return InputError(
        f"{what} is not supported: a property is an and/or of bounds on single inputs and of "
        "linear comparisons of outputs"
    )


def _spelt(term: Term) -> str:
    return term if isinstance(term, str) else f"({' '.join(map(_spelt, term))})"
