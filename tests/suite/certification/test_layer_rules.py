"""Every layer of the prover against fractions, alone and in random networks."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.network.activations import Activation
from ibpbench.backends.network.layers import layer_arrays
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.backends.network.stacks import KINDS, lowered
from ibpbench.errors import UnavailableError
from ibpbench.suite.certification.prover.claims import Claim
from ibpbench.suite.certification.prover.enclosure import Enclosure
from ibpbench.suite.certification.prover.exact import exact_least, exact_outputs
from ibpbench.suite.certification.prover.outward import guarded, rule_of
from ibpbench.suite.certification.prover.prover import Prover
from ibpbench.suite.certification.prover.rounding import outer_box
from tests.backends.random_networks import (
    INCREASING,
    NOT_DRAWN,
    kinds_in,
    map_layers,
    random_network,
)
from tests.suite.certification.oracles import (
    awkward,
    exact_bounds,
    exact_box,
    exact_differences,
    fractions,
)

SEEDS = range(20)


def with_awkward_arrays(net, rng, scale):
    def redrawn(layer):
        arrays = {n: awkward(rng, a.shape, scale) for n, a in layer_arrays(layer).items()}
        for name in arrays.keys() & {"std", "variance"}:
            arrays[name] = np.abs(arrays[name]) + (arrays[name] == 0)
        return replace(layer, **arrays)

    return map_layers(redrawn, net)


def checked_bounds(layer, lower, upper):
    """The prover's flat bounds after one layer, which must contain the exact ones."""
    graph, box = lowered([layer], lower.shape), (lower.reshape(1, -1), upper.reshape(1, -1))
    with np.errstate(all="ignore"):
        (least,), (most,) = graph.output(lambda node, *boxes: guarded(rule_of(node), *boxes), box)
    fitted = layer if isinstance(layer, ib.Residual) else graph.nodes[0].layer
    low, high = exact_bounds([fitted], lower, upper)
    assert (low.ravel() >= least.astype(object)).all()
    assert (high.ravel() <= most.astype(object)).all()
    return least, most


def verdict(layers, x, eps=0):
    x = np.array(x, float)
    data = ib.Dataset(x.reshape(1, -1), [1])
    return ib.certify(ib.Network(x.shape, layers), data, eps=eps, attack=False).verdicts[0]


def test_the_random_networks_hold_every_layer():
    assert kinds_in(*(random_network(seed)[0] for seed in SEEDS)) == set(KINDS.values()) - NOT_DRAWN


@pytest.mark.parametrize("scale", [None, 3, 40])
def test_random_networks_contain_exact_ibp(scale):
    rng, finite = np.random.default_rng(0), 0
    for seed in SEEDS:
        net, x, _ = random_network(seed)
        net = net if scale is None else with_awkward_arrays(net, rng, scale)
        x, eps = x[:1].reshape(1, -1), rng.choice([0, 1e-17, 1e-3, 0.1])
        claim, label = Claim.of_classifier(net.outputs), rng.integers(max(2, net.outputs), size=1)
        (least,), (most,) = Enclosure(net).differences(
            *outer_box(x, Perturbation(eps)), claim, label
        )
        low, high = np.transpose(exact_differences(net, *exact_box(x, eps), label[0]))
        assert (low >= least.astype(object)).all()
        assert (high <= most.astype(object)).all()
        if scale is None:
            np.testing.assert_allclose([least, most], np.array([low, high], float), atol=1e-10)
        finite += np.isfinite(least).all()
    assert finite >= 15


@pytest.mark.parametrize("scale", [0, 170])
def test_each_layer_alone_contains_its_exact_bounds(scale):
    """In a whole network, one layer's slack could make up for another's lack of it."""
    rng, finite = np.random.default_rng(0), []
    for seed in SEEDS[:10]:
        net = with_awkward_arrays(random_network(seed)[0], rng, scale)
        for layer, shape in ((n.layer, n.given) for n in net.graph.nodes if len(n.sources) == 1):
            lower = awkward(rng, shape, scale)
            upper = lower + np.abs(awkward(rng, shape, scale)) * rng.integers(2)
            finite.append(np.isfinite(checked_bounds(layer, lower, upper)).all())
    assert np.mean(finite) > 0.7


@pytest.mark.parametrize(
    "layer",
    [
        *(kind() for kind in INCREASING),
        ib.LeakyReLU(0.3),
        ib.LeakyReLU(1e-300),
        ib.Affine(-0.3),
        ib.Affine(1e-300),
        ib.Normalize(0.0, 1e300),
        ib.BatchNorm(None, None, np.float32(0.1), np.float32(0.7)),
        ib.BatchNorm(None, None, 0.0, 1e-320, epsilon=5e-324),
        ib.Residual([ib.Clamp(0.1, 0.1)]),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_rules_for_single_values_are_sound_and_tight_at_every_size(layer):
    rng, steps = np.random.default_rng(0), np.array([1 / 32, 1 / 16, 1, 128, 256])
    edges = [0, 5e-324, 1.5e-323, 2.0**-1022, 300, 745, 1e140, *steps, *np.nextafter(steps, 0)]
    sizes = [*edges, *rng.random(150), *rng.uniform(0, 40, 100), *10 ** rng.uniform(-320, 3, 100)]
    x = np.concatenate([sizes, np.negative(sizes)])
    least, most = checked_bounds(layer, x, x)
    assert (most - least <= 2e-14 * np.abs(most) + 1e-110).all()


@pytest.mark.parametrize(
    ("layer", "x", "exact"),
    [
        (ib.Sigmoid(), 0, 0.5),
        (ib.Tanh(), 0, 0),
        (ib.LeakyReLU(0.1), 0, 0),
        (ib.LeakyReLU(0), -3, 0),
        (ib.Affine(0.0), 3, 0),
        (ib.Affine(3.0, 0.0), 0, 0),
        (ib.BatchNorm(mean=0.3), 0.3, 0),
        (ib.Residual([ib.ReLU()]), 0, 0),
        (ib.AvgPool(2, padding=1), 0, 0),
    ],
)
def test_exact_values_stay_exact(layer, x, exact):
    x = np.full((1, 3), float(x))
    assert (np.array(checked_bounds(layer, x, x)) == exact).all()


# The sum is 1e308, but overflows to -∞ on the way if it is taken from the left.
HIDDEN_OVERFLOW = [ib.Dense([[-1e308] * 2 + [1e308] * 3]), ib.ReLU()]
NOTHING = [ib.Dense(np.zeros((1, 5)))]


@pytest.mark.parametrize(
    "layers",
    [
        [ib.Residual(HIDDEN_OVERFLOW, NOTHING)],
        [ib.Residual(NOTHING, HIDDEN_OVERFLOW)],
        [ib.Residual([ib.Residual(HIDDEN_OVERFLOW, NOTHING), ib.Clamp(0, 2)], NOTHING)],
        [ib.Residual([*HIDDEN_OVERFLOW, ib.Tanh(), ib.Sigmoid(), ib.Affine(2.0)], NOTHING)],
        [ib.Affine(1e300), ib.BatchNorm(variance=1e308, epsilon=1e308), ib.Dense(np.ones((1, 5)))],
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_overflow_inside_a_layer_never_certifies(layers):
    assert verdict([*layers, ib.Dense([[-1.0]], [1.25])], np.ones(5)) != "certified"


def test_the_exact_pass_is_exact_for_every_rational_layer():
    def rational(layer):
        if isinstance(layer, ib.BatchNorm):
            roots = np.arange(1, len(layer.variance) + 1) * 0.75
            return replace(layer, variance=roots**2 - 0.25, epsilon=0.25)
        if isinstance(layer, ib.Normalize):  # few different divisors keep the fractions short
            return replace(layer, std=np.ceil(4 * layer.std))
        if isinstance(layer, ib.ReLU | ib.LeakyReLU | ib.Clamp):
            return layer
        return ib.LeakyReLU(0.3) if isinstance(layer, Activation) else layer

    settled = 0
    for seed in SEEDS:
        net, x, _ = random_network(seed)
        net = map_layers(rational, net)
        for outputs in exact_outputs(net, x[:1].reshape(1, -1)).values():
            assert outputs[0].tolist() == exact_bounds(net.layers, x[0], x[0])[0].tolist()
            lower, upper = exact_box(x[0], 0.01)
            least, most = exact_bounds(net.layers, lower, upper)
            sums = [((0, Fraction(1)),), ((net.outputs - 1, Fraction(-1, 3)),), ()]
            found = exact_least(net, lower.ravel(), upper.ravel(), sums)
            assert found == [least[0], -most[-1] / 3, 0]
            settled += 1
    assert settled >= 18


@pytest.mark.parametrize(
    ("layers", "x", "value"),
    [
        ([ib.Affine(10.0)], [0.1], 10 * Fraction(0.1)),
        ([ib.LeakyReLU(0.1)], [-0.3], Fraction(0.1) * Fraction(-0.3)),
        ([ib.Clamp(low=0.1), ib.Affine(3.0)], [0], 3 * Fraction(0.1)),
        ([ib.BatchNorm(variance=8.5, epsilon=0.5)], [1], Fraction(1, 3)),
        ([ib.Pad([(0, 0), (2, 0)]), ib.AvgPool(3), ib.Flatten()], [[1]], Fraction(1, 3)),
        ([ib.MaxPool(2, padding=[(1, 0)]), ib.Flatten()], [[-0.1]], Fraction(-0.1)),
        ([ib.Sigmoid()], [0], Fraction(1, 2)),
        ([ib.Tanh()], [0], Fraction(0)),
    ],
)
def test_a_rational_near_tie_is_settled_by_its_true_sign(layers, x, value):
    for sign in (1, -1):
        found = verdict([*layers, ib.Dense([[sign]], [-sign * float(value)])], x)
        assert (found == "misclassified") == (sign * (value - Fraction(float(value))) <= 0)


@pytest.mark.parametrize(
    "layer", [ib.Sigmoid(), ib.Tanh(), ib.BatchNorm(variance=2.0), ib.BatchNorm(epsilon=1e-40)]
)
def test_an_irrational_near_tie_is_not_settled(layer):
    (nearest,), _ = exact_bounds([layer.fitted((1,))[0]], np.ones(1), np.ones(1))
    for sign in (1, -1):
        net = ib.Network(1, [layer, ib.Dense([[sign]], [-sign * float(nearest)])])
        surely, maybe = Prover(net, Claim.of_classifier(1)).fails_at(np.ones((1, 1)), np.array([0]))
        assert (surely, maybe) == (False, True)


def test_one_irrational_example_does_not_keep_another_from_being_settled():
    prover = Prover(ib.Network(2, [ib.Sigmoid(), ib.Dense([[1.0, -1.0]])]), Claim.of_classifier(1))
    assert prover.refutes(np.array([[1.0, 1], [0, 0]]), np.array([0, 0])).tolist() == [False, True]


def test_fractions_that_grow_too_long_are_given_up():
    std = np.random.default_rng(0).uniform(1, 2, 400)
    for size, rows in ((4, [0]), (400, [])):
        net = ib.Network((size,), [ib.Normalize(0.0, std[:size]), ib.Dense(np.ones((1, size)))])
        assert list(exact_outputs(net, fractions(np.ones((1, size))))) == rows


HUGE = ib.Conv(np.ones((1, 1, 1, 1)), padding=10**7)
CROP = ib.Pad([(0, 0), *[(-(10**7), -(10**7))] * 2])


@pytest.mark.parametrize(
    "layers",
    [
        [HUGE],
        [HUGE, CROP],
        [replace(HUGE, stride=10**8)],
        [ib.Residual([ib.Residual([HUGE, CROP])])],
        [ib.MaxPool(10**7, padding=10**7 - 1)],
    ],
)
def test_absurd_padding_is_refused(layers):
    with pytest.raises(UnavailableError, match="GB of memory"):
        verdict([*layers, ib.Flatten()], [[[1.0]]])
