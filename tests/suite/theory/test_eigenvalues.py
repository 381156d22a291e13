import numpy as np
import pytest

from ibpbench.backends.network.networks import TwoLayerNet
from ibpbench.backends.registry import get_backend
from ibpbench.datasets.load import load_dataset
from ibpbench.suite.diagnostics.spectrum import spectral_distance, spectrum_figures

SIZE = 300  # too many for the full decomposition
BULK = np.linspace(1, 2, SIZE - 2)
SPECTRA = {
    "well apart": [0.5, 900, *BULK],
    "a close pair": [0.5, 0.5 + 1e-9, *BULK],
    "just under a flat bulk": [0.999, *np.ones(SIZE - 1)],
    "all equal": np.ones(SIZE),
    "graded to nothing": np.logspace(-20, 0, SIZE),
    "singular": [0, 900, *BULK],
    "nearly singular": [1e-11, 1e-10, *BULK],
    "near float32's floor": [3e-4, 5e-4, *BULK],
    "rank one": [1, *np.zeros(SIZE - 1)],
    "indefinite": [-0.01, 900, *BULK],
    "zero": np.zeros(SIZE),
}


def with_spectrum(eigenvalues):
    vectors = np.linalg.qr(np.random.default_rng(1).standard_normal((SIZE, SIZE)))[0]
    half = (vectors * eigenvalues) @ vectors.T / 2
    return half + half.T


def assert_as_the_full_decomposition_has_it(gram):
    before, expected = gram.copy(), np.linalg.eigvalsh(gram.astype(np.float64))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(np.linalg, "eigvalsh")
        found = spectrum_figures(gram)
    assert abs(found["lambda_min"] - expected[0]) <= found["noise_floor"] / 10
    assert found["lambda_max"] == pytest.approx(expected[-1], rel=1e-12, abs=0)
    np.testing.assert_array_equal(gram, before)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", SPECTRA)
def test_the_least_eigenvalue_is_within_a_tenth_of_the_noise_floor(name, dtype):
    assert_as_the_full_decomposition_has_it(with_spectrum(SPECTRA[name]).astype(dtype))


def test_a_least_eigenvalue_that_the_start_vector_nearly_misses():
    start, other = np.random.default_rng(0).standard_normal((2, SIZE))
    hidden = other - (other @ start / (start @ start) - 1e-5) * start
    gram = np.eye(SIZE) - 1e-3 * np.outer(hidden, hidden) / (hidden @ hidden)
    assert_as_the_full_decomposition_has_it(gram.astype(np.float32))


def test_an_example_with_no_gradient_gives_exactly_zero():
    gram = with_spectrum(SPECTRA["well apart"])
    gram[7] = gram[:, 7] = 0
    assert spectrum_figures(gram)["lambda_min"] == 0


@pytest.mark.parametrize("scale", [1e-250, 1e250])
def test_the_scale_does_not_matter(scale):
    assert_as_the_full_decomposition_has_it(scale * with_spectrum(SPECTRA["well apart"]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("width", "eps"), [(128, 0), (128, 0.04), (2, 0.01)])
def test_gram_matrices_of_digits(width, eps, dtype):
    data, net = load_dataset("mnist-2v5", limit=400), TwoLayerNet.random(width, 784)
    gram = get_backend("torch", dtype=dtype).gram(net, data.x, data.y, eps=eps)
    assert_as_the_full_decomposition_has_it(gram)


@pytest.mark.parametrize("ends", [(-3, 2.999), (-2.999, 3)])
def test_a_distance_takes_the_further_end_of_the_spectrum(ends):
    first = with_spectrum(SPECTRA["well apart"])
    second = first + with_spectrum([*ends, *BULK])
    assert spectral_distance(first, second) == pytest.approx(3, rel=1e-11)
    assert spectral_distance(first, first) == 0


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e308])
def test_a_matrix_that_has_overflowed_has_no_eigenvalues(value):
    gram = np.eye(SIZE)
    gram[1, 2] = gram[2, 1] = value
    assert np.isnan(spectrum_figures(gram)["lambda_min"])
    assert np.isnan(spectral_distance(gram, np.eye(SIZE)))
