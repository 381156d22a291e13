"""The prover's check of multipliers, against fractions. None may make it overstate a bound."""

from fractions import Fraction

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.layered.linear_bounder import Ascent
from ibpbench.backends.numpy.rules import values
from ibpbench.suite.certification.prover import dual_steps
from ibpbench.suite.certification.prover.claims import Claim
from ibpbench.suite.certification.prover.cover import Cover, Cut, Proof
from ibpbench.suite.certification.prover.dual_steps import DualSteps, Multipliers
from ibpbench.suite.certification.prover.region import Region
from ibpbench.suite.certification.search.relaxation import Relaxation
from tests.backends.random_networks import INCREASING, random_network
from tests.suite.certification.oracles import awkward, exact_bounds, fractions, random_mlp

TORCH = ib.get_backend("torch", dtype="float64")
ONE = np.ones((1, 1, 1))


def exact_values(layers, x, shape):
    return exact_bounds(layers, *[x.reshape(shape)] * 2)[0].ravel()


def proposed(relaxation, region, weights):
    rows, last = weights[None, None, None], relaxation.steps.graph.last
    with np.errstate(all="ignore"):
        found = relaxation.linear.propose(region.box, last, rows, 0 * ONE, Ascent())
    multipliers = {s: Multipliers(m, found.followed.get(s)) for s, m in found.multipliers.items()}
    return found.bounds.item(), multipliers


def spoilt(multipliers, rng):
    """The multipliers themselves, and then ever worse."""

    def changed(change):
        return {
            index: Multipliers(change(proposal), None if followed is None else 0 * followed)
            for index, (proposal, followed) in multipliers.items()
        }

    yield multipliers
    yield changed(lambda m: m.astype(np.float32))
    yield changed(lambda m: m + rng.normal(size=m.shape) * 0.01)
    yield changed(lambda m: awkward(rng, m.shape, 30))
    for junk in np.nan, np.inf, -np.inf, 1e308, 5e-324, 0:
        yield changed(lambda m, junk=junk: np.where(rng.random(m.shape) < 0.3, junk, m))


def least(region, weights, multipliers):
    return region.margins(weights[None, None], np.zeros((1, 1)), ONE, multipliers).real.item()


@pytest.mark.parametrize("seed", range(16))
def test_no_multipliers_overstate_a_bound_through_any_layer(seed):
    (net, (x, *_), _), rng = random_network(seed), np.random.default_rng(seed)
    relaxation, x, weights = Relaxation(net, TORCH), x.ravel(), rng.normal(size=net.outputs)
    for eps in 0, 0.03:
        region = Region(relaxation.steps, {0: (x[None] - eps, x[None] + eps)})
        crown, multipliers = proposed(relaxation, region, weights)
        assert least(region, weights, multipliers) >= crown - 1e-9 * (1 + abs(crown))
        _, slope = TORCH.loader.layered(net).input_gradient(x[None], weights[None])
        worst = x - eps * np.sign(slope[0])
        exact = fractions(weights) @ exact_values(net.layers, worst, net.input_shape)
        with np.errstate(over="ignore"):
            assert all(least(region, weights, each) <= exact for each in spoilt(multipliers, rng))


@pytest.mark.parametrize("scale", [0, 8, 60, 110])
def test_rounding_never_lifts_a_bound_past_the_value_at_a_point(scale):
    rng, finite = np.random.default_rng(scale), 0
    for _ in range(40):
        first, second, third = (
            ib.Dense(awkward(rng, (4, 4), scale), awkward(rng, 4, scale)) for _ in range(3)
        )
        net = ib.Network(4, [first, ib.ReLU(), ib.Residual([second, ib.LeakyReLU(0.3)]), third])
        relaxation, (x, weights) = Relaxation(net, TORCH), awkward(rng, (2, 4), scale)
        region = Region(relaxation.steps, {0: (x[None], x[None])})
        exact = fractions(weights) @ exact_values(net.layers, x, 4)
        with np.errstate(over="ignore"):
            multipliers = spoilt(proposed(relaxation, region, weights)[1], rng)
            bounds = [least(region, weights, each) for each in multipliers]
        assert all(bound <= exact for bound in bounds)
        finite += np.isfinite(bounds[0])
    assert finite >= 10


def test_rounding_is_allowed_for_where_the_boxes_are_exact():
    rng, close = np.random.default_rng(0), 0
    for x, weights in awkward(rng, (200, 2, 9), 2):
        region = Region(DualSteps(ib.Network(9, [ib.ReLU()]).graph), {0: (x[None], x[None])})
        exact = fractions(weights) @ fractions(np.maximum(x, 0))
        bound = least(region, weights, {1: Multipliers(rng.normal(size=(1, 1, 9)), None)})
        assert bound <= exact
        close += exact - Fraction(bound) < 1e-9
    assert close > 150


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("activation", [*(kind() for kind in INCREASING), ib.Clamp(-1, 0.5)])
def test_a_curve_is_bounded_between_the_points_of_its_grid(activation, is_known, monkeypatch):
    if not is_known and activation.curvature:
        curve = dual_steps.curve_of(activation)._replace(curvature=np.inf)
        monkeypatch.setattr(dual_steps, "curve_of", lambda _: curve)
    steps, z = DualSteps(ib.Network(1, [activation]).graph), np.linspace(-9, 7, 4001)
    y = TORCH.loader.layered(ib.Network(1, [activation])).outputs(z[:, None])[:, 0]
    region = Region(steps, {0: (z[None, :1], z[None, -1:])})
    for sign in 1.0, -1.0:
        for slope in np.linspace(0, 1, 41):
            # The bound of a constant multiplier: the curve's least, less the input's.
            exact = (sign * (y - slope * z)).min() + (sign * slope * z).min()
            bound = least(region, np.array([sign]), {1: Multipliers(sign * slope * ONE, None)})
            assert exact - (0.05 if is_known else 1) < bound <= exact


@pytest.mark.parametrize("seed", range(8))
def test_narrowed_boxes_hold_every_value(seed):
    (net, (x, *_), _), rng = random_network(seed), np.random.default_rng(seed)
    relaxation, x = Relaxation(net, TORCH), x.ravel()
    region = Region(relaxation.steps, {0: (x[None] - 0.1, x[None] + 0.1)})
    for node in relaxation.linear.nonlinear:
        relaxation.narrow(region, node, [0.3] * 3, np.inf)
    assert not region.empty.any()
    points = x + rng.choice([-0.1, 0.1], (300, len(x)))
    for index, found in enumerate(values(net.graph, points.reshape(-1, *net.input_shape))):
        (lower, upper), flat = region.box(index), found.reshape(len(points), -1)
        assert ((lower - 1e-12 <= flat) & (flat <= upper + 1e-12)).all()


def test_a_mix_of_comparisons_takes_no_negative_or_missing_share():
    steps = DualSteps(ib.Network(1, [ib.Dense([[1.0], [2.0]])]).graph)
    region = Region(steps, {0: (-np.ones((1, 1)), -np.ones((1, 1)))})  # both outputs are negative
    mixes = np.array([[[1, -1], [-1, -1], [0, 0], [np.nan, 1], [np.inf, 1], [1, 3]]])
    margins = region.margins(np.eye(2)[None], np.zeros((1, 2)), mixes, {}).real
    np.testing.assert_allclose(margins, [[-1, -np.inf, -np.inf, -2, -np.inf, -1.75]])


@pytest.mark.parametrize("point", [0.4, -3, 7, np.nan, np.inf])
def test_the_halves_of_a_leaf_cover_it_wherever_it_is_cut(point):
    steps = DualSteps(random_mlp(np.random.default_rng(0), (2, 3, 2)).graph)
    proof = Proof(steps, (np.zeros(2), np.ones(2)), Claim.of_classifier(2), 0, np.arange(1))
    cover = Cover(proof, {0: np.arange(2)})
    (halves,) = cover.split(cover.batch([0]), [Cut(0, 0, 1, point)])
    lower, upper = cover.batch(halves).region.box(0)
    for x in np.random.default_rng(0).random((100, 2)):
        assert ((lower <= x) & (x <= upper)).all(axis=1).any()
    with pytest.raises(KeyError):
        cover.batch([0])
