"""The stages past IBP: their verdicts against a MILP's, and what must never become a verdict."""

import math
import time
from copy import deepcopy
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
from scipy import sparse

import ibpbench as ib
from ibpbench.suite.certification.prover.claims import Claim
from ibpbench.suite.certification.prover.cover import Cover
from ibpbench.suite.certification.prover.multipliers import Multipliers
from ibpbench.suite.certification.prover.proof import Proof
from ibpbench.suite.certification.prover.prover import Prover
from ibpbench.suite.certification.search import branching, by_units, linear_program
from ibpbench.suite.certification.search.relaxation import Relaxation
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
    outcome = verifier.decide(proof, confirm, lambda _: None, bound=bound, deadline=deadline)
    again = Proof(verifier.steps, box, claim, 0, np.arange(claim.clauses))
    again.replay(proof.transcript())
    assert again.clauses.tolist() == proof.clauses.tolist()
    return outcome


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
        assert decide(net, (line[0], line[-1]), at_least(net, gap)).result == result


def test_comparisons_are_mixed_where_none_holds_alone():
    # y = (s, -s) for the sum s of 30 inputs: both outputs cannot be at most -1.
    net, box = ib.Network(30, [ib.Dense([[1.0] * 30, [-3.0] * 30])]), (-np.ones(30), np.ones(30))
    both = tuple(Comparison(((k, Fraction(1)),), Fraction(-3), False) for k in range(2))
    assert decide(net, box, Claim.denying(2, [both])).result == "proved"


@pytest.mark.parametrize("sizes", [FEW, MANY])
def test_a_search_that_drops_a_leaf_proves_nothing(sizes, monkeypatch):
    net, box = with_margin(sizes, 1, 0.01)
    assert decide(net, box)[:2] == ("proved", "branching")
    split, dropped = branching.Branching._split, []

    def forgetful(*arguments):
        splits = split(*arguments)
        if splits and len(splits[0].numbers) > 1 - len(dropped) > 0:
            dropped.append(True)
            return [splits[0].take(slice(1, None))]
        return splits

    monkeypatch.setattr(branching.Branching, "_split", forgetful)
    assert decide(net, box)[:2] == ("unknown", "branching")


@pytest.mark.parametrize("sizes", [FEW, MANY])
@pytest.mark.parametrize("junk", [0.0, 1e3, math.nan])
def test_a_backend_and_a_solver_that_lie_prove_nothing_false(sizes, junk, monkeypatch):
    ascend, split, rounds = Relaxation.ascend, branching.Branching._split, iter(range(8))

    def lying(*arguments):
        batch, found = ascend(*arguments)
        spoilt = found._replace(bounds=found.bounds + 5, slopes=junk * found.slopes)
        return batch._replace(theta=junk * batch.theta + 1), spoilt

    def for_a_while(*arguments):
        return [] if next(rounds, None) is None else split(*arguments)

    def solved(net, *_):
        table = np.full((1, len(net.columns)), junk, np.float32)
        return Multipliers(net.columns, np.ones((1, 1), np.float32), table.astype("f2"), table)

    monkeypatch.setattr(Relaxation, "ascend", lying)
    monkeypatch.setattr(branching.Branching, "_split", for_a_while)
    assert decide(*with_margin(sizes, 1, -1e-4)).result in ("unknown", "refuted")
    monkeypatch.setattr(Relaxation, "ascend", ascend)
    monkeypatch.setattr(linear_program, "solved", solved)
    rounds = iter(range(30))
    assert decide(*with_margin(sizes, 1, -1e-4)).result in ("unknown", "refuted")


def test_a_deadline_and_an_overflow_are_no_verdicts():
    net, box = with_margin(MANY, 1, 0.01)
    assert decide(net, box, deadline=time.monotonic() - 1).result == "timeout"
    huge = ib.Network(1, [ib.Dense([[1e200]]), ib.ReLU(), ib.Dense([[-1e200], [1e200]])])
    assert decide(huge, (np.ones(1), 2 * np.ones(1))).result != "proved"


def test_with_little_memory_it_goes_deeper_and_does_not_give_up(monkeypatch):
    monkeypatch.setattr(branching, "MOST_HELD", 8)
    assert decide(*with_margin(MANY, 1, 0.01))[:2] == ("proved", "branching")


@pytest.mark.parametrize("seed", range(3))
def test_trims_lose_no_counterexample_and_replay(seed, monkeypatch):
    trim, ends = Cover.trim, []
    monkeypatch.setattr(Cover, "trim", lambda *step: ends.append(trim(*step)) or ends[-1])
    monkeypatch.setattr(by_units, "_TRIMMING_DEPTH", -99)
    monkeypatch.setattr(by_units.ByUnits, "_best_if_hard", lambda *_: None)
    assert decide(*with_margin(MANY, seed, 0.002)).result == "proved"
    assert decide(*with_margin(MANY, seed, -0.002)).result == "refuted"
    assert ends
    monkeypatch.setattr(branching.Branching, "_confirm_at", lambda *_: None)
    assert decide(*with_margin(MANY, seed, -0.002)).result == "unknown"


@pytest.fixture
def planes_given(monkeypatch):
    """Have every subproblem that could take planes get them, and list their offsets."""
    add_planes, offsets = Cover.add_planes, []
    monkeypatch.setattr(
        Cover, "add_planes", lambda *x: offsets.append(add_planes(*x)) or offsets[-1]
    )
    monkeypatch.setattr(by_units, "_WORTH_PLANES", -9)
    monkeypatch.setattr(by_units, "_CUTS_BEFORE_PLANES", 1)
    monkeypatch.setattr(by_units, "_NARROWING_DEPTH", 2)
    return offsets


@pytest.mark.parametrize("seed", range(4))
def test_planes_lose_no_counterexample_and_replay(seed, planes_given, monkeypatch):
    assert decide(*with_margin(MANY, seed, 0.002)).result == "proved"
    assert decide(*with_margin(MANY, seed, -0.002)).result == "refuted"
    assert np.isfinite(np.concatenate(planes_given)).sum() >= 2
    monkeypatch.setattr(branching.Branching, "_confirm_at", lambda *_: None)
    assert decide(*with_margin(MANY, seed, -0.002)).result == "unknown"


def test_planes_prove_at_once_what_would_take_a_tree_of_every_unit(rehearsed, monkeypatch):
    # Each of 40 pairs adds a - relu(a + b) ≥ -1, for which its chord gives only -2.
    pairs = np.eye(40)
    first = ib.Dense(
        np.vstack([np.kron(pairs, [1.0, 1]), np.eye(80)]), np.repeat([0.0, 9], [40, 80])
    )
    last = ib.Dense([[-1.0] * 40 + [1, 0] * 40], [-9.0 * 40])
    net, box = ib.Network(80, [first, ib.ReLU(), last]), (-np.ones(80), np.ones(80))
    monkeypatch.setattr(Cover, "split", lambda *_: pytest.fail("it branched"))
    backend = retiled(rehearsed, monkeypatch, linear_examples=1)
    assert decide(net, box, at_least(net, -45), backend).result == "proved"
    assert decide(net, box, at_least(net, -75), backend, "alpha-crown").result == "unknown"


def test_jax_gets_few_sizes_of_sparse_block():
    net, box = with_margin(MANY, 1, 0.01)
    backend, claim, clauses = ib.get_backend("jax"), Claim.of_classifier(3), np.arange(2)
    root = Proof(Verifier(net, backend).steps, box, claim, 0, clauses).root
    with backend.runtime.scope():
        relaxation = Relaxation(backend.loader, root, clauses, claim.linear(0, clauses), math.inf)
        blocks = [sparse.eye_array(size, 999, format="csr") for size in (70, 100)]
        held = [relaxation._matrix(block) for block in blocks]
        assert len(held[0].values) == len(held[1].values)
        x = np.random.default_rng(0).normal(size=(999, 2))
        product = relaxation.ops.sparse_product(held[0], backend.runtime.put(x))
    np.testing.assert_allclose(product, x[:70], rtol=1e-6)


def test_jax_gets_two_sizes_of_batch_whatever_the_number_of_subproblems():
    net, box = with_margin(MANY, 1, 0.01)
    backend, claim, clauses = ib.get_backend("jax"), Claim.of_classifier(3), np.arange(2)
    root = Proof(Verifier(net, backend).steps, box, claim, 0, clauses).root
    with backend.runtime.scope():
        relaxation = Relaxation(backend.loader, root, clauses, claim.linear(0, clauses), math.inf)
        sizes = {len(relaxation.filled(np.ones(n))) for n in range(1, relaxation.batch_size + 1)}
    assert len(sizes) == 2


def at_least(net, level):
    """The claim that the first output is above `level`."""
    return Claim.denying(net.outputs, [(Comparison(((0, Fraction(1)),), Fraction(level), False),)])


@pytest.mark.parametrize("inputs", [6, 12])
def test_two_copies_of_a_network_agree(inputs):
    rng = np.random.default_rng(0)
    first, last = rng.normal(size=(4, inputs)), rng.normal(size=(1, 4))
    hidden = ib.Dense(np.tile(first, (2, 1)), np.tile(rng.normal(size=4), 2))
    net = ib.Network(inputs, [hidden, ib.ReLU(), ib.Dense(np.hstack([last, -last]))])
    box = -np.ones(inputs), np.ones(inputs)
    assert decide(net, box, at_least(net, -1e-4)).result == "proved"
    assert decide(net, box, at_least(net, 1e-4)).result == "refuted"


@pytest.mark.parametrize(("level", "result"), [(-1e-3, "proved"), (1e-3, "refuted")])
def test_a_maximum_is_at_least_the_mean(level, result):
    pools = ib.Residual([ib.MaxPool(2)], [ib.AvgPool(2), ib.Affine(-1.0)])
    net = ib.Network((1, 4, 4), [pools, ib.Flatten(), ib.Dense(np.ones((1, 4)))])
    assert decide(net, (-np.ones(16), np.ones(16)), at_least(net, level)).result == result


def test_the_reference_backend_is_refused_by_name():
    with pytest.raises(ib.InputError, match="numpy backend does not offer bounds past IBP"):
        decide(*with_margin(FEW, 0, 1), backend=ib.get_backend("numpy"))
