"""The stages past IBP: their verdicts against a MILP's, and what must never become a verdict."""

import math
import time
from copy import deepcopy
from fractions import Fraction
from functools import cache

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.layered.linear_bounder import LinearBounder
from ibpbench.suite.certification.prover.claims import Claim
from ibpbench.suite.certification.prover.cover import Cover, Proof
from ibpbench.suite.certification.prover.prover import Prover
from ibpbench.suite.certification.search import branching
from ibpbench.suite.certification.search.verifier import Verifier
from ibpbench.suite.formats.vnnlib import Comparison
from tests.backends.cases import retiled
from tests.backends.random_networks import random_network
from tests.suite.certification.oracles import random_mlp, true_margin

TORCH = ib.get_backend("torch")
FEW, MANY = (3, 8, 8, 3), (12, 8, 8, 3)  # inputs: the first is halved, the second cut at its ReLUs


def decide(net, box, claim=None, backend=TORCH, bound="complete", deadline=math.inf):
    claim = claim or Claim.of_classifier(net.outputs)
    prover = Prover(net, claim)

    def confirm(points):
        assert ((box[0] <= points) & (points <= box[1])).all()
        return next(iter(points[prover.refutes(points, np.zeros(len(points), int))]), None)

    verifier = Verifier(net, backend)
    proof = Proof(verifier.steps, box, claim, 0, np.arange(claim.clauses))
    return verifier.decide(proof, confirm, lambda _: None, bound=bound, deadline=deadline)


@cache  # the MILP takes longer than the verifier
def solved(sizes, seed):
    """A network, a box, and the MILP's least margin of class 0 on it."""
    rng = np.random.default_rng(seed)
    net, x = random_mlp(rng, sizes), rng.random(sizes[0])
    box = x - 1 / math.sqrt(len(x)), x + 1 / math.sqrt(len(x))
    return net, box, true_margin(net, *box, 0)


def with_margin(sizes, seed, margin):
    """A network, and a box on which the MILP's least margin of class 0 is `margin`."""
    net, box, least = deepcopy(solved(sizes, seed))
    net.layers[-1].bias[0] += margin - least
    return net, box


@pytest.mark.parametrize("sizes", [FEW, MANY])
def test_the_verdicts_are_the_milps(sizes):
    stages = []
    for seed in range(6):
        for margin, result in (0.01, "proved"), (-0.01, "refuted"):
            outcome = decide(*with_margin(sizes, seed, margin))
            assert outcome.result == result, (seed, outcome)
            stages += [outcome.stage] * (margin > 0)
    assert stages.count("branching") >= 3


def test_each_stage_is_tried_only_if_it_is_asked_for_and_needed():
    margins = {"crown": 3, "alpha-crown": 1.1, "branching": 0.01}
    for needed, (stage, margin) in enumerate(margins.items()):
        for asked, bound in enumerate(["crown", "alpha-crown", "complete"]):
            expected = ("proved", stage) if asked >= needed else ("unknown", bound)
            assert decide(*with_margin(MANY, 1, margin), bound=bound)[:2] == expected


def test_it_branches_on_a_gpus_path(rehearsed, monkeypatch):
    backend = retiled(rehearsed, monkeypatch, linear_examples=1)  # few sizes for JAX to compile
    outcome = decide(*with_margin((12, 6, 2), 1, 0.02), backend=backend)
    assert outcome[:2] == ("proved", "branching")


@pytest.mark.parametrize("seed", range(6))
def test_no_layer_keeps_it_from_closing_in_on_the_least_value(seed):
    net, (x, *_), _ = random_network(seed)
    x, moved = x.ravel(), np.eye(x.size)[np.random.default_rng(seed).integers(x.size)]
    line = x + np.linspace(-2, 2, 4001)[:, None] * moved
    least = ib.get_backend("numpy").loader.layered(net).outputs(line)[:, 0].min()
    for gap, result in (least - 0.003, "proved"), (least + 0.003, "refuted"):
        claim = Claim.denying(
            net.outputs, [(Comparison(((0, Fraction(1)),), Fraction(gap), False),)]
        )
        assert decide(net, (line[0], line[-1]), claim).result == result


def test_comparisons_are_mixed_where_none_holds_alone():
    # y = (s, -s) for the sum s of 30 inputs: both outputs cannot be at most -1.
    net, box = ib.Network(30, [ib.Dense([[1.0] * 30, [-3.0] * 30])]), (-np.ones(30), np.ones(30))
    both = tuple(Comparison(((k, Fraction(1)),), Fraction(-3), False) for k in range(2))
    assert decide(net, box, Claim.denying(2, [both])).result == "proved"


@pytest.mark.parametrize("sizes", [FEW, MANY])
def test_a_search_that_drops_a_leaf_proves_nothing(sizes, monkeypatch):
    net, box = with_margin(sizes, 1, 0.01)
    assert decide(net, box)[:2] == ("proved", "branching")
    push, dropped = branching.Branching._push_halves, []

    def forgetful(search, *arguments):
        push(search, *arguments)
        if not dropped:
            dropped.append(search._stack.pop())

    monkeypatch.setattr(branching.Branching, "_push_halves", forgetful)
    assert decide(net, box)[:2] == ("unknown", "branching")


@pytest.mark.parametrize("sizes", [FEW, MANY])
@pytest.mark.parametrize("junk", [0.0, 1e3, math.nan])
def test_a_backend_that_lies_proves_nothing_false(sizes, junk, monkeypatch):
    propose, close, batches = LinearBounder.propose, Cover.close, iter(range(12))

    def lying(*arguments):
        found = propose(*arguments)
        multipliers = {site: junk * values for site, values in found.multipliers.items()}
        return found._replace(bounds=np.ones_like(found.bounds), multipliers=multipliers)

    def for_a_while(*arguments):
        if next(batches, None) is None:
            monkeypatch.setattr(branching.Branching, "_cuts", lambda *_: ([], {}))
        return close(*arguments)

    monkeypatch.setattr(LinearBounder, "propose", lying)
    monkeypatch.setattr(Cover, "close", for_a_while)
    assert decide(*with_margin(sizes, 1, -1e-4)).result in ("unknown", "refuted")


def test_a_deadline_a_full_memory_and_an_overflow_are_no_verdicts(monkeypatch):
    net, box = with_margin(MANY, 1, 0.01)
    assert decide(net, box, deadline=time.monotonic() - 1).result == "timeout"
    monkeypatch.setattr(branching, "MOST_BYTES", 3000)
    assert decide(net, box)[:2] == ("unknown", "branching")
    huge = ib.Network(1, [ib.Dense([[1e200]]), ib.ReLU(), ib.Dense([[-1e200], [1e200]])])
    assert decide(huge, (np.ones(1), 2 * np.ones(1))).result != "proved"


def test_the_reference_backend_is_refused_by_name():
    with pytest.raises(ib.InputError, match="numpy backend does not offer bounds past IBP"):
        decide(*with_margin(FEW, 0, 1), backend=ib.get_backend("numpy"))
