import random
import re
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from itertools import product, starmap

import numpy as np
import pytest

from ibpbench.backends.network.activations import ReLU
from ibpbench.backends.network.layers import Dense
from ibpbench.backends.network.networks import Network, TwoLayerNet
from ibpbench.backends.registry import BACKENDS, get_backend
from ibpbench.errors import InputError
from ibpbench.suite.certification.problems.properties import check_property
from ibpbench.suite.certification.search.pgd import Effort
from ibpbench.suite.formats.vnnlib import parse_property
from tests.suite.certification.oracles import exact_bounds
from tests.suite.formats.formulas import naive_meaning, random_property

# Y_0 = x, though IBP does not see it, and Y_1 = 1/2, for x ≥ 0.
NET = Network((1,), [Dense([[1.0], [1.0]]), ReLU(), Dense([[2.0, -1.0], [0, 0]], [0, 0.5])])


def answer(lower, upper, condition, backend="numpy", net=NET):
    spec = parse_property(
        "(declare-const X_0 Real) (declare-const Y_0 Real) (declare-const Y_1 Real)"
        f"(assert (>= X_0 {lower})) (assert (<= X_0 {upper})) (assert {condition})"
    )
    return check_property(net, spec, get_backend(backend), Effort(restarts=2, steps=5), bound="ibp")


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_three_answers(backend):
    assert str(answer(0.8, 0.9, "(>= Y_1 Y_0)", backend)) == "unsat"
    assert str(answer(0.6, 0.9, "(>= Y_1 Y_0)", backend)) == "unknown"
    witness = "sat\n((X_0 0.25)\n (Y_0 0.25)\n (Y_1 0.5))"
    assert str(answer(0.25, 0.9, "(>= Y_1 Y_0)", backend)) == witness


@pytest.mark.parametrize(
    ("lower", "upper", "condition", "result"),
    [
        ("0.5", "0.9", "(>= Y_1 Y_0)", "sat"),  # a tie violates the property
        ("0.5", "0.9", "(> Y_1 Y_0)", "unknown"),
        ("0.4", "0.9", "(< Y_0 Y_1)", "sat"),
        ("0.50000000000000000001", "0.9", "(>= Y_1 Y_0)", "unknown"),  # 0.5 as a float
        ("0.1", "0.1", "(<= Y_0 0.1)", "sat"),  # no float lies in this box
        ("0.1", "0.1", "(<= Y_0 0.09999999999999999999)", "unsat"),
        ("0.1", "0.2", "(or (>= Y_0 0.4) (<= Y_0 -0.1))", "unsat"),
        ("0.1", "0.2", "(or (>= Y_0 0.4) (>= Y_0 0.19))", "sat"),
        ("0.1", "0.2", "(>= Y_0 Y_0)", "sat"),
    ],
)
def test_decimals_and_ties_are_taken_exactly(lower, upper, condition, result):
    found = answer(lower, upper, condition)
    assert found.result == result
    assert len(found.inputs) == (result == "sat")
    assert all(Decimal(lower) <= x <= Decimal(upper) for x in found.inputs)


def test_a_property_of_another_model_is_refused():
    with pytest.raises(InputError, match="1 inputs and 2 outputs, but the model has 2 and 1"):
        answer(0, 1, "(>= Y_1 Y_0)", net=Network((2,), [Dense([[1.0, 1.0]])]))
    with pytest.raises(InputError, match="ibpbench export"):
        answer(0, 1, "(>= Y_1 Y_0)", net=TwoLayerNet.random(2, 1))


# (a, b) → (a, b, a + b), for a and b ≥ 0.
SUM = Network((2,), [Dense(np.eye(2)), ReLU(), Dense([[1.0, 0], [0, 1], [1, 1]])])
DECLARED = "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1", "Y_2"))
SQUARE = "(<= 0 X_0 1) (<= 0 X_1 1)"


def exact_outputs(x):
    return exact_bounds(SUM.layers, np.array(x), np.array(x))[0]


def checked_result(text):
    """The answer, after its witness has been read back as printed and put into the formula."""
    found = check_property(SUM, parse_property(text), get_backend("numpy"), Effort(4, 20))
    if found.result == "sat":
        printed = re.findall(r"\(X_\d (?:\(/ )?([^ )]+) ?([^ )]*)", str(found))
        x = [Fraction(top) / Fraction(bottom or 1) for top, bottom in printed]
        assert naive_meaning(text)(x, exact_outputs(x)), text
    return found.result


@pytest.mark.parametrize(
    ("formula", "result"),
    [
        (f"{SQUARE} (>= Y_0 0.5) (<= Y_1 0.25)", "sat"),
        (f"{SQUARE} (or (and (>= Y_0 2) (>= Y_1 0)) (and (>= Y_2 3) (>= Y_0 0)))", "unsat"),
        (f"{SQUARE} (>= (- Y_0 Y_1) 1.5)", "unsat"),
        (f"{SQUARE} (>= (- (* 0.3 Y_2) (* 0.3 Y_1) (* 0.2 Y_0)) 0.11)", "unsat"),  # if folded
        (f"{SQUARE} (< Y_0 0)", "unsat"),  # by a tie
        (f"{SQUARE} (<= Y_0 0)", "sat"),
        (f"{SQUARE} (> (/ Y_2 3) (/ 2 3))", "unsat"),
        (f"{SQUARE} (= (/ Y_2 3) (/ 2 3))", "sat"),
        (f"{SQUARE} (< Y_0 Y_0)", "unsat"),
        (f"{SQUARE} (or (>= Y_0 2) (> X_1 0.9))", "sat"),
        (f"{SQUARE} (or (and (<= X_0 0.2) (>= Y_0 0.3)) (and (>= X_0 0.8) (<= Y_0 0.7)))", "unsat"),
        (f"{SQUARE} (or (and (<= X_0 0.2) (>= Y_0 0.3)) (and (>= X_0 0.8) (<= Y_0 0.81)))", "sat"),
        ("(< 0 X_0 1) (< 0 X_1 1) (>= Y_2 1.999999)", "sat"),
        ("(< 0 X_0 1) (<= 0 X_1 1) (>= Y_2 2)", "unknown"),  # only an excluded point meets it
        ("(< 1 X_0 1.000000000000000000001) (= X_1 0) (> Y_0 1)", "sat"),
        ("(= X_0 (/ 1 3)) (= X_1 0.1) (= (* 30 Y_2) 13)", "sat"),
    ],
)
def test_general_properties(formula, result):
    assert checked_result(f"{DECLARED}(assert (and {formula}))") == result


def test_random_properties_are_never_answered_wrongly():
    rng, seen = random.Random(0), Counter()
    grid = [
        (x, exact_outputs(x)) for x in product([Fraction(i, 2) for i in range(-2, 3)], repeat=2)
    ]
    for _ in range(150):
        text = random_property(rng)
        with suppress(InputError):
            seen[result := checked_result(text)] += 1
            assert result != "unsat" or not any(starmap(naive_meaning(text), grid)), text
    assert min(seen["sat"], seen["unsat"]) > 10
