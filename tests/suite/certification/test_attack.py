"""Where the attack spends its restarts."""

import time

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.suite.certification.counterexamples.goals import Goals
from ibpbench.suite.certification.counterexamples.judge import Judge
from ibpbench.suite.certification.prover.claims import Claim
from ibpbench.suite.certification.search.pgd import Effort, Pgd

# The margin against class 1 falls from 1 to 0.01 as |x| rises to 0.5. It is negative only for x in
# about (0.96, 0.98), to which no slope leads from below 0.95. The other margins are always 2.
KINKS = ib.Dense([[1.0], [-1], [1], [-1], [1], [1], [1]], [0, 0, -0.5, -0.5, -0.95, -0.97, -0.99])
HEAD = np.zeros((10, 7))
HEAD[1] = 1.98, 1.98, -1.98, -1.98, 1, -2, 1
NET = ib.Network(1, [KINKS, ib.ReLU(), ib.Dense(HEAD, [1, 0, *[-1] * 8])])
CLAUSES = np.arange(9)


def attack(eps=1.0, **effort):
    judge, around = Judge(NET, Claim.of_classifier(10)), Perturbation.checked(eps, None, "inf")
    goals = Goals.around(judge, np.zeros((1, 1)), np.array([0]), around, np.ones((1, 9), bool))
    model = ib.get_backend("numpy").loader.layered(NET)
    return Pgd(model, goals, Effort(**effort)), goals.found


@pytest.fixture
def descents(monkeypatch):
    """The clause of each descent that is made."""
    made, descend = [], Pgd._descend
    monkeypatch.setattr(Pgd, "_descend", lambda *a: made.extend(a[3].tolist()) or descend(*a))
    return made


def test_the_boxes_that_come_near_get_the_restarts_of_the_others(descents):
    # Only in the first box does a margin come near 0, and it cannot pass it.
    x = np.array([[0.1]] + [[0.0]] * 31)
    radii = np.array([[0.8]] + [[0.01]] * 31)
    box = x - radii, x + radii
    judge = Judge(NET, Claim.of_classifier(10))
    goals = Goals(judge, np.zeros(32, int), box, box, np.ones((32, 9), bool))
    Pgd(ib.get_backend("numpy").loader.layered(NET), goals, Effort(16)).search(goals.open_clauses)
    assert len(descents) == 32 * 16
    assert descents.count(0) > 32 * 8


def test_a_near_miss_is_pursued_past_the_restarts(descents):
    pgd, _ = attack(eps=0.9, restarts=32, steps=5)
    pgd.pursue(0, CLAUSES)
    assert 200 < descents.count(0) <= len(descents) < 320


def test_a_margin_that_stays_far_from_0_gets_only_the_restarts(descents):
    pgd, found = attack(eps=0.1, restarts=64)
    pgd.pursue(0, CLAUSES, deadline=time.monotonic() + 1e6)
    assert (len(descents), found) == (64, {})
