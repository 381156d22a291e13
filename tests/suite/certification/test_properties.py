from decimal import Decimal

import pytest

from ibpbench.backends.layers import Dense, ReLU
from ibpbench.backends.networks import Network, TwoLayerNet
from ibpbench.backends.registry import BACKENDS, get_backend
from ibpbench.errors import InputError
from ibpbench.suite.certification.pgd import Effort
from ibpbench.suite.certification.properties import check_property
from ibpbench.suite.formats.vnnlib import parse_property

# Y_0 = x, though IBP does not see it, and Y_1 = 1/2, for x ≥ 0.
NET = Network((1,), [Dense([[1.0], [1.0]]), ReLU(), Dense([[2.0, -1.0], [0, 0]], [0, 0.5])])


def answer(lower, upper, condition, backend="numpy", net=NET):
    spec = parse_property(
        "(declare-const X_0 Real) (declare-const Y_0 Real) (declare-const Y_1 Real)"
        f"(assert (>= X_0 {lower})) (assert (<= X_0 {upper})) (assert {condition})"
    )
    return check_property(net, spec, get_backend(backend), Effort(restarts=2, steps=5))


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
