"""The two-layer Gram matrix from two products a block is as accurate as from three."""

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.two_layer import gram
from ibpbench.datasets.load import load_dataset
from tests.backends.cases import retiled, two_layer_case
from tests.rehearsal import rehearsal

ROUNDINGS = 8  # of √(H_ii H_jj), as the noise floor allows


@pytest.fixture
def mixings(monkeypatch):
    """The t that each group of neurons has been given."""
    found, choose = [], gram._Factors._mixing

    def recorded(*arguments):
        found.append(choose(*arguments))
        return found[-1]

    monkeypatch.setattr(gram._Factors, "_mixing", recorded)
    return found


def assert_within_rounding(backend, net, x, y, eps):
    expected = ib.get_backend("numpy").gram(net, x, y, eps=eps)
    lengths = np.sqrt(expected.diagonal())
    # The reference's own sums are no better than a float64 result.
    unit = np.finfo(backend.dtype).eps * (1 if backend.dtype == "float32" else 8)
    errors = np.abs(backend.gram(net, x, y, eps=eps) - expected)
    assert (errors <= ROUNDINGS * unit * np.outer(lengths, lengths)).all()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["torch", "jax"])
def test_digits_take_two_products(name, device, mixings, monkeypatch):
    data = load_dataset("mnist-2v5", limit=12)
    with rehearsal():
        backend = retiled(ib.get_backend(name, device), monkeypatch, gram_examples=6)
        for eps in 1e-6, 0.01:
            assert_within_rounding(backend, ib.TwoLayerNet.random(2048, 784), data.x, data.y, eps)
    assert len(mixings) == 2
    assert all(mixings)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_several_passes_over_groups_of_neurons(dtype, mixings, monkeypatch):
    sizes = {"neurons": 8, "gram_neurons": 16, "gram_examples": 7}
    backend = retiled(ib.get_backend("torch", dtype=dtype), monkeypatch, **sizes)
    assert_within_rounding(backend, *two_layer_case(width=150, dim=20), 0.02)
    assert len(mixings) == 10
    assert all(mixings)


def test_counts_are_exact_when_every_neuron_is_the_same(mixings, monkeypatch):
    """Then Q Qᵀ is as large as it may be, and the roundings of a sum do not cancel."""
    backend = retiled(ib.get_backend("torch"), monkeypatch, gram_examples=6)
    net, x = ib.TwoLayerNet(np.ones((2048, 4)), np.ones(2048)), np.ones((12, 4))
    assert_within_rounding(backend, net, x, np.ones(12), 1e-4)
    assert all(mixings)


@pytest.mark.parametrize(
    ("eps", "scale", "neurons"), [(0.3, 1, 2048), (0.01, 1e-3, 2048), (0.001, 1, 4096)]
)
def test_a_large_radius_a_short_example_or_a_long_sum_takes_three(
    eps, scale, neurons, mixings, monkeypatch
):
    backend = retiled(ib.get_backend("torch"), monkeypatch, gram_examples=6, gram_neurons=neurons)
    net, x, y = two_layer_case(width=neurons, dim=20, count=12)
    x[3] *= scale
    assert_within_rounding(backend, net, x, y, eps)
    assert mixings == [0]


def test_an_example_with_no_open_gate_has_a_row_of_zeros(mixings, monkeypatch):
    backend = retiled(ib.get_backend("torch"), monkeypatch, gram_examples=6)
    net, x, y = two_layer_case(dim=20)
    x[3] *= -1
    found = backend.gram(ib.TwoLayerNet(np.abs(net.w), net.a), x, y, eps=0.01)
    assert all(mixings)
    assert list(np.flatnonzero(~found.any(axis=1))) == [3]
