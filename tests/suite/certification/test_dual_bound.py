"""The prover's check of multipliers, against fractions. None may make it overstate a bound."""

from fractions import Fraction

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.numpy.rules import forward, values
from ibpbench.suite.certification.prover import crown, dual_steps
from ibpbench.suite.certification.prover.dual_steps import DualSteps
from ibpbench.suite.certification.prover.planes import Slopes
from ibpbench.suite.certification.prover.region import Mix, Region
from ibpbench.suite.certification.prover.rows import Rows
from ibpbench.suite.certification.prover.terms import Choice
from tests.backends.random_networks import INCREASING, random_network
from tests.suite.certification.oracles import (
    awkward,
    dual_bound,
    exact_bounds,
    fractions,
    with_multiplier,
)

TORCH = ib.get_backend("torch", dtype="float64")


def exact_values(layers, x, shape):
    return exact_bounds(layers, *[x.reshape(shape)] * 2)[0].ravel()


def spoilt(steps, rng):
    """CROWN's own choices, and then ever worse ones for about half of the units."""

    def choices(draw):
        halves = {i: rng.random(-(-steps.sizes[i] // 2)) < 0.5 for i in steps.nonlinear}
        chosen = {i: np.flatnonzero(np.tile(x, 2)[: steps.sizes[i]]) for i, x in halves.items()}
        return {i: Choice(units, *draw((2, len(units), 1, 1))) for i, units in chosen.items()}

    yield {}
    yield choices(lambda shape: rng.random(shape) * [[[[1]]], [[[0]]]])
    yield choices(lambda shape: rng.normal(size=shape))
    yield choices(lambda shape: awkward(rng, shape, 30))
    for junk in np.nan, np.inf, -np.inf, 1e308, 5e-324, 0:
        yield choices(lambda shape, junk=junk: np.where(rng.random(shape) < 0.3, junk, 0.5))


@pytest.mark.parametrize("seed", range(16))
def test_no_multipliers_overstate_a_bound_through_any_layer(seed):
    (net, (x, *_), _), rng = random_network(seed), np.random.default_rng(seed)
    steps, x, weights = DualSteps.of(net), x.ravel(), rng.normal(size=net.outputs)
    for eps in 0, 0.03:
        region = Region(steps, {0: (x[None] - eps, x[None] + eps)})
        _, slope = TORCH.loader.layered(net).input_gradient(x[None], weights[None])
        worst = x - eps * np.sign(slope[0])
        exact = fractions(weights) @ exact_values(net.layers, worst, net.input_shape)
        bounds = [dual_bound(region, weights, each).real for each in spoilt(steps, rng)]
        assert all(bound <= exact for bound in bounds)
        assert eps or bounds[0] > exact - 1e-9


@pytest.mark.parametrize("scale", [0, 8, 60, 110])
def test_rounding_never_lifts_a_bound_past_the_value_at_a_point(scale):
    rng, finite = np.random.default_rng(scale), 0
    for _ in range(40):
        first, second, third = (
            ib.Dense(awkward(rng, (4, 4), scale), awkward(rng, 4, scale)) for _ in range(3)
        )
        net = ib.Network(4, [first, ib.ReLU(), ib.Residual([second, ib.LeakyReLU(0.3)]), third])
        steps, (x, weights) = DualSteps.of(net), awkward(rng, (2, 4), scale)
        region = Region(steps, {0: (x[None], x[None])})
        exact = fractions(weights) @ exact_values(net.layers, x, 4)
        bounds = [dual_bound(region, weights, each).real for each in spoilt(steps, rng)]
        assert all(bound <= exact for bound in bounds)
        finite += np.isfinite(bounds[0])
    assert finite >= 10


@pytest.mark.parametrize("scale", [0, 3, 30])
@pytest.mark.parametrize("eps", [0, 0.3])
def test_no_plane_lifts_a_bound_past_the_value_at_a_corner(scale, eps):
    rng, changed = np.random.default_rng(scale), 0
    for _ in range(20):
        dense = [ib.Dense(awkward(rng, (3, 3), scale), awkward(rng, 3, scale)) for _ in range(3)]
        net = ib.Network(3, [dense[0], ib.ReLU(), dense[1], ib.ReLU(), dense[2]])
        steps, (x, weights) = DualSteps.of(net), awkward(rng, (2, 3), scale)
        region, choices = Region(steps, {0: (x[None] - eps, x[None] + eps)}), {}
        for index in steps.nonlinear:
            places = np.tile(np.arange(steps.starts[index]), 3)
            counts, values = np.full(3, len(places) // 3), rng.normal(size=len(places))
            region.add_planes(index, Slopes(np.arange(3), counts, places, values.astype("f2")))
            none, shares = np.zeros((3, 1, 1)), rng.uniform(-1, 2, (3, 1, 1))
            choices[index] = Choice(np.arange(3), none + np.nan, none, None, shares)
        corners = x + eps * np.mgrid[-1:2:2, -1:2:2, -1:2:2].reshape(3, -1).T
        exact = min(fractions(weights) @ exact_values(net.layers, each, 3) for each in corners)
        bound = dual_bound(region, weights, choices).real
        assert -np.inf < bound <= exact
        changed += bound != dual_bound(region, weights, {}).real
    assert changed >= 10


def test_rounding_is_allowed_for_where_the_boxes_are_exact():
    rng, close = np.random.default_rng(0), 0
    for x, weights in awkward(rng, (200, 2, 9), 2):
        region = Region(DualSteps.of(ib.Network(9, [ib.ReLU()])), {0: (x[None], x[None])})
        exact = fractions(weights) @ fractions(np.maximum(x, 0))
        for choices in {}, with_multiplier(rng.normal(size=9)):
            bound = dual_bound(region, weights, choices).real
            assert bound <= exact
            close += exact - Fraction(bound) < 1e-9
    assert close > 300


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("activation", [*(kind() for kind in INCREASING), ib.Clamp(-1, 0.5)])
def test_a_curve_is_bounded_between_the_points_of_its_grid(activation, is_known, monkeypatch):
    if not is_known and activation.curvature:
        curve = dual_steps.curve_of(activation)._replace(curvature=np.inf)
        monkeypatch.setattr(dual_steps, "curve_of", lambda _: curve)
    steps, z = DualSteps.of(ib.Network(1, [activation])), np.linspace(-9, 7, 4001)
    y = TORCH.loader.layered(ib.Network(1, [activation])).outputs(z[:, None])[:, 0]
    region = Region(steps, {0: (z[None, :1], z[None, -1:])})
    for sign in 1.0, -1.0:
        for slope in np.linspace(0, 1, 21):
            for part in slice(None), slice(1500, 2600):  # the whole interval, and a cut of it
                choice = with_multiplier([sign * slope])[1]
                choice = choice._replace(box=tuple(z[part][[0, -1]].reshape(2, 1, 1, 1)))
                # The bound of a constant multiplier: the curve's least, less the input's.
                exact = (sign * (y - slope * z))[part].min() + (sign * slope * z).min()
                bound = dual_bound(region, np.array([sign]), {1: choice}).real
                assert exact - (0.05 if is_known else 1) < bound <= exact


@pytest.mark.parametrize("seed", range(8))
def test_narrowed_boxes_hold_every_value(seed):
    (net, x, _), rng = random_network(seed), np.random.default_rng(seed)
    steps, x = DualSteps.of(net), x.reshape(len(x), -1)[:2]
    crown.narrow_all(region := Region(steps, {0: (x - 0.1, x + 0.1)}))
    assert not region.empty.any()
    points = x[:, None] + rng.choice([-0.1, 0.1], (2, 300, x.shape[1]))
    found = list(values(net.graph, points.reshape(-1, *net.input_shape)))
    for index, node in steps._originals.items():
        (lower, upper), flat = region.box(index), found[node.index].reshape(2, 300, -1)
        assert ((lower[:, None] - 1e-12 <= flat) & (flat <= upper[:, None] + 1e-12)).all()


@pytest.mark.parametrize(
    "pool", [ib.MaxPool(2), ib.MaxPool(3, 2, 1), ib.MaxPool((1, 3), 2, 0, True)]
)
def test_a_max_pool_is_the_same_function_as_its_relus(pool):
    net = ib.Network((2, 4, 6), [pool, ib.Flatten()])
    x = np.random.default_rng(0).normal(size=(5, 2, 4, 6))
    region = Region(steps := DualSteps.of(net), {0: (x.reshape(5, -1),) * 2})
    picks = Rows.picking(np.tile(np.arange(net.outputs), (5, 1)), 1.0)
    np.testing.assert_allclose(region.least(steps.graph.last, picks, {}), forward(net.graph, x))


def test_a_unit_of_a_convolution_is_bounded_on_its_receptive_field_alone():
    conv = ib.Conv(np.ones((1, 1, 3, 3)), padding=1)
    steps = DualSteps.of(ib.Network((1, 40, 40), [conv, ib.ReLU(), conv, ib.Flatten()]))
    region = Region(steps, {0: (np.ones((1, 1600)), 2 * np.ones((1, 1600)))})
    assert region.least(3, Rows.picking(np.array([[820]]), 1.0), {}) == pytest.approx(81)
    assert region.widest == 25


def test_a_mix_of_comparisons_takes_no_negative_or_missing_share():
    steps = DualSteps.of(ib.Network(1, [ib.Dense([[1.0], [2.0]])]))
    region = Region(steps, {0: (-np.ones((1, 1)), -np.ones((1, 1)))})  # both outputs are negative
    mixes = np.array([[[1, -1], [-1, -1], [0, 0], [np.nan, 1], [np.inf, 1], [1, 3]]])
    margins = region.margins(Mix(mixes, np.eye(2), np.zeros(2)), {}).real
    np.testing.assert_allclose(margins, [[-1, 0, 0, -2, -np.inf, -7]], atol=1e-12)
    assert (margins < 0).all()
