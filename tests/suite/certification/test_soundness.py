"""Certificates against exact rational arithmetic."""

from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from ibpbench.backends.network.activations import ReLU
from ibpbench.backends.network.layers import AvgPool, Conv, Dense, Flatten, MaxPool, Normalize
from ibpbench.backends.network.networks import Network, TwoLayerNet
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.backends.registry import BACKENDS, get_backend
from ibpbench.datasets.dataset import Dataset
from ibpbench.errors import InputError, UnavailableError
from ibpbench.suite.certification.problems.verdicts import certify
from ibpbench.suite.certification.prover.claims import Claim
from ibpbench.suite.certification.prover.enclosure import Enclosure
from ibpbench.suite.certification.prover.rounding import floats_around, inner_box, outer_box
from tests.suite.certification.oracles import awkward, exact_box, exact_margins, fractions

REFERENCE = get_backend("numpy")


def awkward_network(rng, scale):
    def draw(*shape):
        return awkward(rng, shape, scale)

    head = Dense(draw(3, 4), draw(3))
    match rng.integers(4):
        case 0:
            return Network((4,), [head])
        case 1:
            return Network((5,), [Dense(draw(6, 5), draw(6)), ReLU(), Dense(draw(4, 6)), head])
        case 2:
            return Network((4,), [Normalize(draw(4), rng.uniform(0.1, 3, 4)), head])
    conv = Conv(draw(2, 2, 2, 3), draw(2), stride=(1, 2), padding=(1, 1))
    pool = (AvgPool, MaxPool)[rng.integers(2)]((3, 2), stride=1)
    normalize = Normalize(draw(2), rng.uniform(0.1, 3, 2))
    return Network((2, 3, 4), [normalize, conv, ReLU(), pool, Flatten(), head])


def verdict(net, x, *, eps, label=0, **options):
    data = Dataset.from_labels([x], [label], classes=range(max(2, net.outputs)))
    return certify(net, data, eps=eps, **options).verdicts[0]


@pytest.mark.parametrize("scale", [0, 8, 160])
def test_bounds_contain_the_exact_ones(scale):
    rng, finite = np.random.default_rng(scale), 0
    for _ in range(100):
        net = awkward_network(rng, scale)
        x = awkward(rng, (1, np.prod(net.input_shape)), scale)
        eps, label = rng.choice([0, 1e-17, 1e-9, 0.1]), rng.integers(3, size=1)
        least, most = Enclosure(net).differences(
            *outer_box(x, Perturbation(eps)), Claim.of_classifier(3), label
        )
        box = exact_box(x, eps)
        rivals = [rival for rival in range(3) if rival != label[0]]
        opposite = [exact_margins(net, *box, k)[label[0] - (label[0] > k)] for k in rivals]
        assert all(map(Fraction.__ge__, exact_margins(net, *box, label[0]), least[0].tolist()))
        assert all(map(Fraction.__ge__, opposite, (-most[0]).tolist()))
        finite += np.isfinite(least).all()
    assert finite > 50


def test_near_ties_are_never_decided_wrongly():
    """The last bias is set so that the exact margin is within a few roundings of 0, or further."""
    rng, seen, fooled = np.random.default_rng(0), set(), 0
    for _ in range(200):
        *body, head = (net := awkward_network(rng, 1)).layers
        x, eps = rng.random(np.prod(net.input_shape)), rng.choice([0, 0.01])
        unbiased = Network(net.input_shape, [*body, Dense(head.weight[:1])])
        (margin,) = exact_margins(unbiased, *exact_box(x, eps), 0)
        bias = -float(margin) * (1 + rng.choice([0, 0, 2e-16, -2e-16, 1e-14, -1e-14, 1e-6, -1e-6]))
        net = Network(net.input_shape, [*body, replace(head, weight=head.weight[:1], bias=[bias])])
        holds = margin + Fraction(bias) > 0
        found = verdict(net, x, eps=eps, attack=False)
        assert holds or found != "certified"
        assert (found == "misclassified") == (exact_margins(net, x, x, 0)[0] <= 0)
        fooled += not holds and REFERENCE.margins(net, [x], [1], eps=eps)[0] > 0
        seen.add(found)
    assert seen == {"certified", "undecided", "misclassified"}
    assert fooled > 0


@pytest.mark.parametrize("name", BACKENDS)
def test_a_plain_positive_margin_certifies_what_is_false(name):
    # f(x) = (x + 2^60) - 2^60 + 1/2 is -1/2 at x = -1, but the first sum forgets x.
    layers = [
        Dense([[1.0]], [2.0**60]),
        ReLU(),
        Dense([[1.0]], [-(2.0**60)]),
        Dense([[1.0]], [0.5]),
    ]
    net, backend = Network((1,), layers), get_backend(name)
    assert backend.margins(net, [[-1.0]], [1], eps=0)[0] > 0
    assert verdict(net, [-1.0], eps=0, backend=backend) == "misclassified"


def test_the_rounding_of_the_box_counts():
    # 1 - 2^-60 rounds to 1, where f is positive.
    net = Network((1,), [Dense([[1.0]], [-1.0]), Dense([[1.0]], [2.0**-70])])
    assert REFERENCE.margins(net, [[1.0]], [1], eps=2.0**-60)[0] > 0
    assert verdict(net, [1.0], eps=2.0**-60) == "undecided"


def test_underflow_does_not_certify():
    # f(1e-200) = 1e-200 * -1e-200 * 1e300 + 1e-110 is negative, but the first product is lost.
    net = Network((1,), [Dense([[-1e-200]]), Dense([[1e300]], [1e-110])])
    assert REFERENCE.margins(net, [[1e-200]], [1], eps=0)[0] > 0
    assert verdict(net, [1e-200], eps=0) == "misclassified"


@pytest.mark.parametrize(
    ("layers", "x", "eps"),
    [
        ([Dense([[1e308]])], [10.0], 0),
        ([Dense([[1e308], [1e308]]), Dense([[1.0, -1.0]], [1.0])], [10.0], 0),
        ([Dense([[1.0]], [1.0])], [1.7e308], 1e308),
        ([Normalize([0.0], [1e-308]), Dense([[1.0]])], [10.0], 0),
        ([Dense([[1.7e308], [-1.7e308]])], [1.0], 0),
        # The sum is 1e308, but overflows to -∞ on the way if it is taken from the left.
        ([Dense([[-1e308] * 2 + [1e308] * 3]), ReLU(), Dense([[-1.0]], [1.0])], [1.0] * 5, 0),
    ],
)
@pytest.mark.filterwarnings("error")
def test_overflow_never_certifies(layers, x, eps):
    assert verdict(Network((len(x),), layers), x, eps=eps, restarts=2) != "certified"


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_infinity_never_certify(bad):
    net = Network((1,), [Dense([[1.0]], [1.0])])
    with pytest.raises(InputError, match="finite"):
        verdict(net, [1.0], eps=bad)
    net.layers[0].bias[0] = bad  # behind the back of the network's own check
    with pytest.raises(InputError, match="bias must be finite"):
        verdict(net, [1.0], eps=0.1)


def test_a_dead_network_ties_however_large():
    x, ones = np.random.default_rng(0).random(300), np.ones(300)
    for w in (np.zeros((300, 300)), -np.ones((300, 300))):
        assert verdict(TwoLayerNet(w, ones), x, eps=0.1) == "misclassified"


def test_a_tie_that_is_too_costly_to_settle_is_never_certified():
    x, signs = np.random.default_rng(0).random(300), np.resize([1, -1], 300)
    assert verdict(TwoLayerNet(np.ones((4, 300)), signs[:4]), x, eps=0) == "misclassified"
    assert verdict(TwoLayerNet(np.ones((300, 300)), signs), x, eps=0) != "certified"


@pytest.mark.parametrize("clip", [None, (0.0, 1.0)])
def test_boxes_are_the_nearest_outside_and_inside(clip):
    x = np.random.default_rng(0).random(100) ** 8
    for eps in (0, 1e-320, 1e-17, 0.1, 0.25):
        exact = exact_box(x, eps, clip)
        perturbation = Perturbation(eps, clip)
        ends = zip(
            outer_box(x, perturbation), exact, inner_box(x, perturbation), (1, -1), strict=True
        )
        for outer, true, inner, inwards in ends:
            assert (inwards * (true - fractions(outer)) >= 0).all()
            assert (inwards * (fractions(inner) - true) >= 0).all()
            assert (np.nextafter(outer, inner) == inner).all()


def test_floats_around_decimals():
    below, above = floats_around(map(Decimal, ["0.1", "0.5", "-0.3", "1e-999"]))
    assert below.tolist() == [np.nextafter(0.1, 0), 0.5, np.nextafter(-0.3, -1), 0]
    assert above.tolist() == [0.1, 0.5, -0.3, 5e-324]


def test_flushing_subnormals_is_refused():
    import torch

    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormal numbers")
    try:
        with pytest.raises(UnavailableError, match="IEEE"):
            verdict(Network((1,), [Dense([[1.0]])]), [1.0], eps=0)
    finally:
        torch.set_flush_denormal(False)
