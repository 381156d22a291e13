"""JAX's quick derivatives of large convolutions are the plain ones."""

import jax
import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.jax import convolutions
from ibpbench.backends.network.windows import Window
from tests.backends.cases import assert_close
from tests.backends.random_networks import random_network


@pytest.mark.parametrize(
    "window",
    [
        Window(kernel=(3, 3), stride=(2, 2), dilation=(1, 1), padding=((1, 1), (1, 1))),
        Window(kernel=(1, 4), stride=(3, 2), dilation=(1, 1), padding=((0, 0), (2, 1))),
        Window(kernel=(2, 2), stride=(2, 1), dilation=(2, 1), padding=((0, 1), (0, 0))),
    ],
)
def test_both_gradients_are_the_plain_ones(window, monkeypatch):
    monkeypatch.setattr(convolutions, "_PARTS", 2)
    rng = np.random.default_rng(0)
    images, weight = rng.normal(size=(3, 8, 7, 2)), rng.normal(size=(5, 2, *window.kernel))

    def gradients(convolve):
        loss = lambda x, w: (convolve(x, w, window) ** 3).sum()  # noqa: E731
        return jax.jit(jax.grad(loss, (0, 1)))(images, weight)

    with jax.enable_x64(True):
        both = map(gradients, (convolutions._with_quick_derivatives, convolutions._plain))
        for found, expected in zip(*both, strict=True):
            assert_close(np.array(found), np.array(expected), 1e-12)


def test_a_gram_matrix_passes_through_a_padded_convolution_of_one_pixel():
    backends = (ib.get_backend(name, dtype="float64") for name in ("torch", "jax"))
    assert_close(*(backend.gram(*random_network(11), eps=0.1) for backend in backends), 1e-10)
