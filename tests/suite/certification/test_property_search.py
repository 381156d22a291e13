"""A property that IBP and the attack leave open goes on to the complete search."""

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.suite.certification import reach
from ibpbench.suite.certification.pgd import Effort
from ibpbench.suite.certification.properties import check_property
from ibpbench.suite.formats.vnnlib import parse_property

# Y_0 = |x| - |x - 0.1|, which stays in [-0.1, 0.1], with a narrow spike of height 1 at x = 2.7
FIRST = ib.Dense(np.c_[[1.0, -1, 1, -1, 1e3, 1e3, 1e3]], [0, 0, -0.1, 0.1, -2699, -2700, -2701])
NET = ib.Network(1, [FIRST, ib.ReLU(), ib.Dense([[1.0, 1, -1, -1, 1, -2, 1]])])


def answer(boxes, backend="torch", effort=Effort(40, 3), **settings):  # noqa: B008
    union = " ".join(f"(and (>= X_0 {low}) (<= X_0 {high}))" for low, high in boxes)
    declared = "(declare-const X_0 Real) (declare-const Y_0 Real)"
    spec = parse_property(f"{declared} (assert (or {union})) (assert (>= Y_0 0.2))")
    return check_property(NET, spec, ib.get_backend(backend), effort, **settings)


@pytest.mark.parametrize("timeout", [None, 1000])
def test_every_box_must_be_proved_and_any_can_hold_the_witness(timeout):
    proved = answer([(-1, 1), (1, 2)], timeout=timeout)
    assert (proved.result, proved.stage) == ("unsat", "branching")
    broken = answer([(-1, 1), (1, 50)], effort=None, timeout=timeout)
    assert (broken.result, broken.stage) == ("sat", "branching")
    assert abs(broken.inputs[0] - 2.7) < 1e-3
    assert broken.outputs[0] >= 0.2


def test_one_box_that_is_left_open_leaves_the_answer_unknown():
    assert answer([(1, 2)], bound="crown").result == "unsat"
    for boxes in [(-1, 1), (1, 2)], [(1, 2), (-1, 1)]:
        assert answer(boxes, bound="crown").result == "unknown"


def test_ibp_and_the_reference_stop_after_the_attack():
    for stopped in answer([(1, 2)], bound="ibp"), answer([(1, 2)], "numpy"):
        assert (stopped.result, stopped.stage) == ("unknown", "attack")


def test_it_answers_timeout_only_where_the_user_set_one(monkeypatch):
    monkeypatch.setattr(reach, "DEFAULT_TIMEOUT", 0)
    assert answer([(1, 2)], timeout=0).result == "timeout"
    assert answer([(1, 2)]).result == "unknown"
