"""Claims with clauses and general coefficients: their tables, their proofs and their attack."""

import itertools
import tracemalloc
from fractions import Fraction as F
from types import SimpleNamespace

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.suite.certification.counterexamples.goals import Goals
from ibpbench.suite.certification.counterexamples.judge import Judge
from ibpbench.suite.certification.prover import claims
from ibpbench.suite.certification.prover.claims import Claim
from ibpbench.suite.certification.prover.enclosure import Enclosure
from ibpbench.suite.certification.prover.prover import Prover
from ibpbench.suite.certification.search import pgd
from ibpbench.suite.formats.vnnlib import Comparison
from tests.suite.certification.oracles import awkward, fractions

CASE = np.zeros(1, np.int64)
IDENTITY = ib.Network((2,), [ib.Dense(np.eye(2))])


def at_most(weights, constant=0, strict=False):
    return Comparison(tuple((i, F(w)) for i, w in enumerate(weights) if w), F(constant), strict)


def test_a_classifier_has_a_clause_for_each_rival():
    weights, gaps = Claim.of_classifier(3).linear(1, np.array([1, 0]))
    assert (weights.tolist(), gaps.tolist()) == ([[[0, 1, -1]], [[-1, 1, 0]]], [[0], [0]])
    assert [Claim.of_classifier(1).linear(case, CASE)[0].item() for case in (0, 1)] == [1, -1]


def test_weights_are_nearest_and_gaps_are_rounded_up():
    short, long = [at_most(["1/3", 0], "0.3")], [at_most([1, -1]), at_most([0, "0.1"], -2)]
    weights, gaps = Claim.denying(2, [short, long]).linear(0, np.arange(2))
    assert weights.tolist() == [[[1 / 3, 0], [1 / 3, 0]], [[1, -1], [0, 0.1]]]
    assert gaps.tolist() == [[0.30000000000000004] * 2, [0, -2]]


def test_one_comparison_proves_a_clause_and_all_must_fail_to_refute_it():
    clauses = [[at_most([1, 0], 1), at_most([0, 1], 1, strict=True)], [at_most([-1, 0], -5)]]
    prover = Prover(IDENTITY, Claim.denying(2, clauses))
    margins = prover.margins(np.array([[0.0, 3]]), np.array([[6.0, 4]]), CASE)
    np.testing.assert_allclose(margins, [[2, -1]])
    points = np.array([[0.0, 0], [0, 2], [2, 0], [1, 0], [0, 1], [5, 9]])
    assert prover.refutes(points, CASE.repeat(6)).tolist() == [1, 0, 0, 1, 0, 1]


@pytest.mark.parametrize("scale", [0, 8, 150])
def test_folded_sums_contain_the_exact_bounds(scale):
    """The last row all but cancels the others, so the fold's rounding outweighs its result."""
    rng, finite = np.random.default_rng(scale), 0
    for _ in range(100):
        weights = [F(int(rng.integers(1, 99)), int(rng.choice([1, -7, 10**90]))) for _ in range(3)]
        rows = awkward(rng, (3, 4), scale) * rng.choice([1, 1e-170])
        rows[2] = -(np.array(weights[:2], float) @ rows[:2]) / float(weights[2])
        net = ib.Network((3,), [ib.Dense(rows[:, 1:], rows[:, 0])])
        lower = awkward(rng, (1, 3), scale)
        upper = lower + rng.choice([0, 1])
        sums = [weights, [1, 0, -1], [1, 1, 1]]
        claim = Claim.denying(3, [[at_most(each)] for each in sums])
        (least,), (most,) = Enclosure(net).differences(lower, upper, claim, CASE)
        folded = fractions(np.array(sums, object)) @ fractions(rows)
        ends = [folded * fractions(np.append(1, end)) for end in (lower, upper)]
        assert (least.astype(object) <= np.minimum(*ends).sum(axis=1)).all()
        assert (most.astype(object) >= np.maximum(*ends).sum(axis=1)).all()
        finite += np.isfinite(least).all()
    assert finite > 50


def test_ten_thousand_classes_take_little_memory():
    rng = np.random.default_rng(0)
    angles = np.linspace(0, 2 * np.pi, 10_000, endpoint=False)
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    labels = rng.integers(10_000, size=4)
    x = directions[labels] * [[1000], [1000], [1], [-1]]
    data = ib.Dataset.from_labels(x, labels, classes=range(10_000))
    tracemalloc.start()
    try:
        result = ib.certify(ib.Network((2,), [ib.Dense(directions)]), data, eps=0.01, restarts=2)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result.verdicts.tolist() == ["certified", "certified", "attacked", "misclassified"]
    assert peak < 20e6  # one float for each pair of classes would take 800 MB


def test_blocks_of_rows_change_nothing(monkeypatch):
    rng = np.random.default_rng(0)
    net, x = ib.Network((4,), [ib.Dense(np.eye(4))]), rng.random((30, 4))
    data = ib.Dataset.from_labels(x, np.where(np.arange(30) % 5, x.argmax(axis=1), 0))
    whole = ib.certify(net, data, eps=0.1)
    monkeypatch.setattr(claims, "MOST_MARGINS", 16)
    cut = ib.certify(net, data, eps=0.1)
    np.testing.assert_allclose(cut.margins, whole.margins)
    assert cut.verdicts.tolist() == whole.verdicts.tolist()
    assert {"certified", "attacked", "misclassified"} <= set(whole.verdicts)


def search(claim, **options):
    box, model = (
        (np.zeros((1, 2)), np.ones((1, 2))),
        ib.get_backend("numpy").loader.layered(IDENTITY),
    )
    goals = Goals(Judge(IDENTITY, claim), CASE, box, box, np.ones((1, 1), bool))
    pgd.Pgd(model, goals, pgd.Effort(restarts=1, steps=60)).search(goals.open_clauses, **options)
    return {row: found.point for row, found in goals.found.items()}


def test_the_attack_meets_all_comparisons_of_a_conjunction():
    cell = [at_most([1, 0], "0.2"), at_most([-1, 0], "-0.17")]
    cell += [at_most([0, 1], "0.83"), at_most([0, -1], "-0.8")]
    np.testing.assert_allclose(search(Claim.denying(2, [cell]))[0], [0.185, 0.815], atol=0.015)


def test_the_attack_stops_within_a_descent_at_its_deadline(monkeypatch):
    def search_until(deadline, constant):
        clock = itertools.count()
        monkeypatch.setattr(pgd, "time", SimpleNamespace(monotonic=clock.__next__))
        found = search(Claim.denying(2, [[at_most([1, 0], constant)]]), deadline=deadline)
        return list(found), next(clock) < deadline + 3

    assert search_until(0, "0.1") == ([], True)
    assert search_until(5, -1) == ([], True)
    assert search_until(5, "0.1") == ([0], True)  # what it had found by then is kept
