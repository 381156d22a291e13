"""No sequence of steps proves a false claim, however wrong, and none is dear to refuse."""

import tracemalloc
from contextlib import suppress
from fractions import Fraction

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.network.activations import Reciprocal, Sqrt
from ibpbench.backends.network.layers import Product
from ibpbench.backends.numpy.rules import forward
from ibpbench.suite.certification.prover import crown, region, terms
from ibpbench.suite.certification.prover.ball import Balls
from ibpbench.suite.certification.prover.claims import Claim
from ibpbench.suite.certification.prover.dual_steps import DualSteps
from ibpbench.suite.certification.prover.multipliers import Multipliers
from ibpbench.suite.certification.prover.planes import Slopes
from ibpbench.suite.certification.prover.proof import Proof
from ibpbench.suite.certification.prover.record import Kind, Record
from ibpbench.suite.formats.vnnlib import Comparison
from tests.suite.certification.oracles import random_mlp

ROOT = np.zeros(1, np.int64)
MIDDLES = {
    "relu": [ib.ReLU()],
    "curve": [ib.Tanh()],
    "product": [Product()],
    "pool": [ib.Reshape((1, 4)), ib.MaxPool((3,), 1, 1), ib.Flatten()],
    "skip": [ib.Residual([ib.LeakyReLU(0.2)], [ib.Clamp(-0.5, 0.5)])],
}


def above(net, *levels, box=None, balls=None, as_run=False):
    """An empty proof, by default on [-1, 1]ᵈ, that the output is above each of `levels`."""
    clauses = [(Comparison(((0, Fraction(1)),), Fraction(level), False),) for level in levels]
    steps, ones = DualSteps.of(net, as_run=as_run), np.ones(net.input_shape)
    claim, box = Claim.denying(1, clauses), box or (-ones, ones)
    return Proof(steps, box, claim, 0, np.arange(len(levels)), balls=balls)


def plain(count):
    return Multipliers.of_crown(count, 1)


def with_tables(columns, slopes, betas):
    mix, slopes = np.ones((len(slopes), 1), np.float32), np.array(slopes, np.float16)
    return Multipliers(np.array(columns), mix, slopes, np.array(betas, np.float32))


class Junk:
    """A search that guesses. It mostly keeps to the rules, so that much of it is accepted."""

    def __init__(self, steps, rng):
        self.steps, self.rng, (self.for_planes,) = steps, rng, rng.spawn(1)
        spans = (np.arange(*steps.starts[index : index + 2]) for index in steps.nonlinear)
        self.columns = np.concatenate(list(spans))

    def spoilt(self, array, rng=None):
        rng, array = rng or self.rng, np.array(array)
        if rng.random() < 0.03:
            return array[:1]
        if array.size and rng.random() < 0.05:
            junk = [-1, 0, 3, 10**9] if array.dtype.kind == "i" else [np.nan, np.inf, -np.inf, 6e4]
            array.flat[rng.integers(array.size)] = rng.choice(junk)
        return array

    def multipliers(self, count):
        rng, columns = self.rng, self.columns[self.rng.random(len(self.columns)) < 0.97]
        slopes, betas = rng.normal(size=(2, count, len(columns)))
        slopes[rng.random(slopes.shape) < 0.9], betas[rng.random(betas.shape) < 0.9] = np.nan, 0
        mix = rng.exponential(size=(count, 1)).astype("f4")
        shares = self.for_planes.uniform(-0.2, 1.2, slopes.shape).astype("f2")
        tables = map(self.spoilt, (columns, mix, slopes.astype("f2"), betas.astype("f4")))
        return Multipliers(*tables, self.spoilt(shares, self.for_planes))

    def planes(self):
        rng = self.for_planes
        index = int(rng.choice(list(self.steps.nonlinear)))
        units, counts = rng.permutation(self.steps.sizes[index])[:2], np.array([3, 3])
        places, values = rng.integers(self.steps.starts[index], size=6), rng.normal(size=6)
        arrays = units, counts, places, values.astype("f2")
        return index, Slopes(*(self.spoilt(array, rng) for array in arrays))

    def narrowing(self):
        value = int(self.rng.integers(len(self.steps.sizes)))
        units = self.spoilt(self.rng.integers(self.steps.sizes[value], size=4))
        return value, units, self.rng.random(4) < 0.5, self.multipliers(4)

    def search(self, cover):
        rng, left = self.rng, ROOT
        with suppress(ib.InputError):
            cover.add_planes(0, *self.planes())
        for _ in range(5):
            places = rng.choice([0, 1, 0, 1, *rng.choice(self.columns, 3)], len(left))
            points = rng.normal(size=len(left)) * rng.choice([0, 0.4, 0.4, 3], len(left))
            with suppress(ib.InputError):
                left = cover.split(*map(self.spoilt, (left, places, points))).ravel()
            with suppress(ib.InputError):
                cover.narrow(int(rng.choice(left)), *self.narrowing())
            with suppress(ib.InputError):
                index = int(rng.choice(list(self.steps.nonlinear)))
                units = self.spoilt(rng.integers(self.steps.sizes[index], size=2))
                cover.trim(index, left[[0, 0]], units, rng.random(2) < 0.5, self.multipliers(2))
            for given in self.multipliers(len(left)), plain(len(left)):
                with suppress(ib.InputError):
                    numbers = self.spoilt(left)
                    left = np.setdiff1d(left, numbers[cover.close(numbers, given)])
                if not left.size:
                    return


def guessed(kind, seed):
    """A maker of empty proofs of a false clause and three true ones, and one filled by `Junk`."""
    rng = np.random.default_rng(seed)
    first, _, second, _, last = random_mlp(rng, (2, 4, 4, 1)).layers
    net = ib.Network(2, [first, *MIDDLES[kind], second, ib.ReLU(), last])
    x, balls = np.mgrid[-1:1:101j, -1:1:101j].reshape(2, -1).T, None
    if seed % 3 == 2:
        x, balls = x[np.hypot(*x.T) < 0.999], Balls(np.zeros((1, 2)), np.ones((1, 1)))
    y = forward(net.graph, x)

    def empty():
        levels = y.min() + np.array([1e-9, -0.03, -0.2, -1]) * (np.ptp(y) + 0.1)
        return above(net, *levels, balls=balls, as_run=seed % 2 == 1)

    proof = empty()
    junk = Junk(proof.steps, rng)
    for clause in 3, 2, 0, 1, 0:
        with suppress(ib.InputError):
            proof.narrow(*junk.narrowing())
        proof.cover(clause, junk.search)
    with suppress(ib.InputError):
        proof.close(junk.spoilt(np.arange(4)), junk.multipliers(4))
    for index in crown.worth_narrowing(proof.steps):
        proof.crown(index, lambda: rng.random() < 0.5)
    proof.close(np.arange(4))
    return empty, proof


@pytest.mark.parametrize("kind", MIDDLES)
def test_guesses_prove_only_what_is_true_and_replay_under_other_rounding(kind, monkeypatch):
    rng, proved, dot = np.random.default_rng(0), 0, terms.dot

    def other_dot(vectors, values):
        return dot(vectors[..., ::-1], values[::-1]) * (1 + rng.choice([-1, 1]) * 2.0**-52)

    for seed in range(9):
        empty, proof = guessed(kind, seed)
        assert 0 in proof.real_clauses
        with monkeypatch.context() as patch:
            patch.setattr(terms, "dot", other_dot)
            patch.setattr(region, "dot", other_dot)
            (again := empty()).replay(proof.transcript())
        assert again.clauses.tolist() == proof.clauses.tolist()
        proved += 4 - len(proof.clauses)
    assert proved >= 6


@pytest.mark.parametrize("kind", MIDDLES)
def test_no_guess_overstates_the_bound_on_a_small_box(kind):
    rng = np.random.default_rng(0)
    first, last = ib.Dense(rng.normal(size=(4, 2))), ib.Dense(rng.normal(size=(1, 4)))
    net = ib.Network(2, [first, *MIDDLES[kind], last])
    for x in rng.normal(size=(20, 2)):
        proof = above(net, 0, box=(x - 0.1, x + 0.1))
        least = forward(net.graph, x + np.mgrid[-0.1:0.1:9j, -0.1:0.1:9j].reshape(2, -1).T).min()
        columns = Junk(proof.steps, rng).columns
        guess = with_tables(columns, *rng.normal(size=(2, 1, len(columns))))
        assert -np.inf < proof.close(ROOT).real <= least
        assert proof.close(ROOT, guess).real <= least


def test_a_damaged_transcript_is_refused_or_proves_only_what_is_true():
    rng, (empty, proof), refused = np.random.default_rng(0), guessed("relu", 0), 0
    for _ in range(80):
        damaged = {name: array.copy() for name, array in proof.transcript().items()}
        array = damaged[name := rng.choice([name for name in damaged if damaged[name].size])]
        if rng.random() < 0.1:
            damaged[name] = array[: rng.integers(len(array))]
        elif rng.random() < 0.5:
            array.view(np.uint8)[rng.integers(array.nbytes)] = rng.integers(256)
        else:
            array[rng.integers(len(array))] = rng.integers(-2, 10)
        try:
            (again := empty()).replay(damaged)
        except ib.InputError:
            refused += 1
        assert 0 in again.real_clauses
    assert 10 < refused < 70


@pytest.mark.parametrize(
    ("index", "fault"),
    [
        (3, {}),  # linear
        (4, {}),  # a tanh can exceed both 0 and its input
        (2, {"places": np.array([2])}),  # the unit itself
        (2, {"places": np.array([-1])}),
        (2, {"units": np.array([0, 0]), "counts": np.array([1, 0])}),
        (2, {"counts": np.array([0])}),
    ],
)
def test_only_a_relu_takes_planes_and_only_on_earlier_values(index, fault):
    one = ib.Dense([[1.0]])
    proof = above(ib.Network(1, [one, ib.ReLU(), one, ib.Tanh()]), 0)
    slopes = Slopes(ROOT, ROOT + 1, ROOT, np.full(1, 0.5, "f2"))
    assert proof.cover(0, lambda cover: cover.add_planes(0, 2, slopes)) == pytest.approx([0.5])
    with pytest.raises(ib.InputError):
        proof.cover(0, lambda cover: cover.add_planes(0, index, slopes._replace(**fault)))


def test_a_plane_allows_for_the_rounding_of_a_run():
    rng, above_real = np.random.default_rng(0), 0
    for weight, x in rng.uniform(1, 2, (8, 2, 1)).astype("f4"):
        net = ib.Network(1, [ib.Dense([weight]), ib.ReLU()])
        proof = above(net, 0, box=(x.astype("f8"),) * 2, as_run=True)
        slopes = Slopes(ROOT, ROOT + 1, ROOT, np.zeros(1, "f2"))
        (offset,) = proof.cover(0, lambda cover, slopes=slopes: cover.add_planes(0, 2, slopes))
        run = forward(net.graph, x[None]).item()
        assert offset >= run
        above_real += run > weight.item() * x.item() + 1e-9
    assert above_real


def test_the_planes_of_one_half_do_not_serve_the_other():
    def search(cover):
        low, high = cover.split(ROOT, ROOT, np.zeros(1))[0]
        cover.add_planes(low, 1, Slopes(ROOT, ROOT + 1, ROOT, np.zeros(1, "f2")))  # y ≤ 0
        given = with_tables([1], [[np.nan]] * 2, [[0]] * 2)._replace(shares=np.ones((2, 1), "f2"))
        return cover.close(np.array([low, high]), given)

    proof = above(ib.Network(1, [ib.ReLU(), ib.Dense([[-1.0]])]), -0.5)
    assert proof.cover(0, search).tolist() == [True, False]


def test_one_bound_does_not_close_two_subproblems():
    def search(cover):
        low, high = cover.split(ROOT, ROOT, np.zeros(1))[0]
        with pytest.raises(ib.InputError):
            cover.split(np.array([low]), np.array([-1]), np.zeros(1))
        with pytest.raises(ib.InputError):
            cover.close(np.array([high, low]), plain(1))
        assert cover.close(np.array([high, low]), plain(2)).tolist() == [True, False]

    above(ib.Network(1, [ib.Dense([[1.0]])]), -0.5).cover(0, search)


def test_only_nonlinear_nodes_and_the_inputs_of_a_box_are_split():
    net, balls = ib.Network(1, [ib.Dense([[1.0]])]), Balls(np.zeros((1, 1)), np.ones((1, 1)))
    for proof, place in (above(net, 0), 1), (above(net, 0, balls=balls), 0):
        with pytest.raises(ib.InputError, match="splits"):
            proof.cover(0, lambda cover, at=ROOT + place: cover.split(ROOT, at, np.zeros(1)))
        with pytest.raises(ib.InputError, match="linear"):
            proof.close(ROOT, with_tables([place], [[0]], [[0]]))


def test_cuts_do_not_hide_an_undefined_value():
    def search(cover):
        left = ROOT
        for place, point in (2, -9.0), (2, 9.0), (0, 0.25):
            halves = cover.split(left, 0 * left + place, 0 * left + point).ravel()
            for number in halves.tolist():
                cover.narrow(number, 1, np.r_[0, 0], np.r_[True, False], plain(2))
            left = halves[~cover.close(halves, plain(len(halves)))]

    dead = ib.Tanh(), ib.Affine(1.0, -5.0), ib.ReLU()  # so no row reaches the root
    net = ib.Network(1, [Sqrt(), *dead, ib.Dense([[1.0]], [1.0])])
    for lower, is_open in (-1, True), (0, False):
        (proof := above(net, 0, box=(np.full(1, float(lower)), np.ones(1)))).cover(0, search)
        assert proof.real_clauses.size == is_open


def test_an_interval_of_one_point_is_not_empty():
    def search(cover):
        halves = cover.split(ROOT, ROOT + 1, np.ones(1))[0]
        return cover.close(halves, with_tables([1], [[np.nan]] * 2, [[0]] * 2))

    proof = above(ib.Network(1, [ib.ReLU()]), 2, box=(np.ones(1), np.ones(1)))
    assert not proof.cover(0, search).any()


def test_an_empty_subproblem_does_not_spoil_the_bounds_beside_it():
    def search(cover):
        left = cover.split(ROOT, ROOT + 1, np.array([1.5]))[0]
        left = np.append(left[0], cover.split(left[1:], ROOT + 1, np.array([5.0])))
        return cover.close(left, with_tables([1], [[np.nan]] * 3, [[0]] * 3))

    proof = above(ib.Network(1, [Reciprocal()]), 0, box=(np.ones(1), np.full(1, 2.0)))
    assert proof.cover(0, search).all()


def test_a_bound_does_not_depend_on_the_other_boxes_of_its_batch():
    steps = DualSteps.of(ib.Network(1, [ib.ReLU(), ib.Dense([[1.0]])]))
    lower, upper, bounds = np.array([[-2.0], [-1]]), np.array([[-1.0], [1]]), []
    for count in 1, 2:
        choices = with_tables([1], [[1]] * count, [[0]] * count).choices(steps, count)
        mix = region.Mix(np.ones((count, 1, 1)), np.ones((1, 1)), np.zeros(1))
        boxes = region.Region(steps, {0: (lower[:count], upper[:count])})
        bounds.append(boxes.margins(mix, choices).real[0, 0])
    assert bounds == pytest.approx([0, 0], abs=1e-12)


def many_rows(record):
    record.add(Kind.NARROW, [2], np.zeros(2000), np.zeros(2000), given=plain(2000))
    record.add(Kind.CLOSE, np.zeros(20_000), given=plain(20_000))


def deep_splits(record):
    record.add(Kind.BEGIN_COVER, ROOT)
    for number in range(0, 4000, 2):
        record.add(Kind.SPLIT, [number], ROOT, [0.0])


def many_regions(record):
    record.add(Kind.BEGIN_COVER, ROOT)
    for number in range(0, 600, 2):
        record.add(Kind.SPLIT, [number], ROOT, [0.0])
        record.add(Kind.NARROW_PART, [number + 1, 3], ROOT, ROOT, given=plain(1))


def wide_problem():
    proof = above(random_mlp(np.random.default_rng(0), (1, 1000, 1)), 1e3)
    proof.steps.most_rows = 16
    return proof


@pytest.mark.parametrize("write", [many_rows, deep_splits, many_regions])
def test_a_small_transcript_gets_little_memory(write):
    write(record := Record())
    proof, transcript = wide_problem(), record.transcript()
    tracemalloc.start()
    with suppress(ib.InputError):
        proof.replay(transcript)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 15e6


def test_a_replay_ends_at_a_bound_that_fails_and_repeats_no_cheap_step(monkeypatch):
    bounds, bound, record = [], region.Region._dual_bound, Record()
    monkeypatch.setattr(region.Region, "_dual_bound", lambda *x: bounds.append(1) or bound(*x))
    for _ in range(200):
        record.add(Kind.CROWN, [2, 1])
    for _ in range(200):
        record.add(Kind.CLOSE, ROOT, given=plain(1))
    wide_problem().replay(record.transcript())
    assert len(bounds) < 20


def test_multipliers_serve_one_step():
    (record := Record()).add(Kind.NARROW, [1], ROOT, ROOT, given=plain(1))
    record.add(Kind.NARROW, [1], ROOT, ROOT)
    with pytest.raises(ib.InputError, match="multipliers"):
        wide_problem().replay(record.transcript())


@pytest.mark.parametrize("kind", MIDDLES)
def test_narrowing_keeps_every_run_that_fails(kind):
    rng = np.random.default_rng(0)
    layers = [ib.Dense(rng.normal(size=(4, 2)).astype("f4")), *MIDDLES[kind]]
    net = ib.Network(2, [*layers, ib.Dense(rng.normal(size=(1, 4)).astype("f4"))])
    for x in rng.normal(size=(3, 2)).astype("f4"):
        run = forward(net.graph, x[None])
        assert run.dtype == np.float32
        proof = above(net, run.item(), box=(x.astype("f8"),) * 2, as_run=True)
        ends = proof.steps.graph.last, np.r_[0, 0], np.r_[True, False], plain(2)

        def search(cover, ends=ends):
            cover.narrow(0, *ends)
            return cover.region(0).box(ends[0])

        proof.narrow(*ends)
        lower, upper = proof.cover(0, search)
        assert lower <= run <= upper
