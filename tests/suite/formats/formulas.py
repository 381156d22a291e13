"""Random properties, and their meaning at a point straight from SMT-LIB's definitions."""

import math
import operator
import re
from fractions import Fraction
from functools import reduce
from itertools import pairwise

NUMBERS = ["0", "1", "-1", "0.5", "2.", "-.25", "1e-1", "+3", "0.30"]
ARITHMETIC = {
    "+": sum,
    "-": lambda values: reduce(operator.sub, values) if values[1:] else -values[0],
    "*": math.prod,
    "/": lambda values: reduce(operator.truediv, values),
}
CONNECTIVES = {"and": all, "assert": all, "or": any, "not": lambda values: not values[0]}
RELATIONS = {
    "<=": operator.le,
    "<": operator.lt,
    ">=": operator.ge,
    ">": operator.gt,
    "=": operator.eq,
}


def random_property(rng, inputs=2, outputs=3):
    """The text of one, on boxes within [-1, 1], from a `random.Random`."""
    xs, ys = [f"X_{i}" for i in range(inputs)], [f"Y_{i}" for i in range(outputs)]

    def several(operation, draw, least=1):
        return f"({operation} {' '.join(draw() for _ in range(rng.randint(least, 3)))})"

    def term(names, depth):
        match rng.randrange(5) if depth else 0:
            case 0 | 1:
                return rng.choice(names if names and rng.random() < 0.7 else NUMBERS)
            case 2:
                return several(rng.choice("+-"), lambda: term(names, depth - 1))
            case 3:
                return "(* {} {})".format(*rng.sample([term(names, depth - 1), term([], 1)], 2))
        return f"(/ {term(names, depth - 1)} {rng.choice(NUMBERS[1:])})"

    def formula(depth):
        match rng.randrange(5) if depth else 0:
            case 0:
                names, relation = rng.choice([ys, [rng.choice(xs)]]), rng.choice([*RELATIONS])
                if rng.random() < 0.2:
                    return several(relation, lambda: term(names, 2), least=2)
                return f"({relation} {rng.choice(names)} {term(names, 2)})"
            case 1:
                return f"(not {formula(depth - 1)})"
        return several(rng.choice(["and", "or", "or"]), lambda: formula(depth - 1))

    lines = [f"(declare-const {name} Real)" for name in xs + ys]
    lines += [f"(assert ({rng.choice(['<', '<='])} -1 {x} 1))" for x in xs]
    return "\n".join(lines + [f"(assert {formula(3)})" for _ in range(rng.randint(1, 2))])


def damaged(rng, text):
    """`text` with a few words dropped, repeated or replaced."""
    words = re.findall(r"[()]|[^\s()]+", text)
    strangers = ["()", "(())", "1e308", "1e-999", "X_9", "٣", "1_0", "1/2", "true", "-", "\ud800"]
    for _ in range(rng.randint(1, 3)):
        at, word = rng.randrange(len(words)), rng.choice(rng.choice([words, words, strangers]))
        words[at : at + rng.randint(0, 1)] = rng.choice([[], [word], [word], ["(", word, ")"]])
    return " ".join(words)


def naive_meaning(text):
    """A function of exact inputs and outputs: whether they satisfy every assertion of `text`."""
    stack = [[]]
    for word in re.findall(r"[()]|[^\s()]+", text):
        if word == "(":
            stack.append([])
        else:
            done = stack.pop() if word == ")" else word
            stack[-1].append(done)

    def value(term, point):
        if isinstance(term, str):
            return point[term[0]][int(term[2:])] if term[0] in point else Fraction(term)
        values = [value(part, point) for part in term[1:]]
        if term[0] in RELATIONS:
            return all(RELATIONS[term[0]](*pair) for pair in pairwise(values))
        return (ARITHMETIC | CONNECTIVES)[term[0]](values)

    asserted = [command for command in stack[0] if command[0] == "assert"]
    return lambda x, y: all(value(command, {"X": x, "Y": y}) for command in asserted)
