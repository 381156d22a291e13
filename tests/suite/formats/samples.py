"""A convolutional network, with arrays and settings that a file could easily lose."""

import numpy as np

from ibpbench.backends.network.activations import ReLU
from ibpbench.backends.network.layers import AvgPool, Conv, Dense, Flatten, MaxPool, Normalize
from ibpbench.backends.network.networks import Network


def every_layer(outputs=3, dtype=np.float32):
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.normal(size=shape).astype(dtype)

    layers = [
        Normalize(draw(2), 1 + draw(2) ** 2),
        Conv(draw(3, 2, 3, 2), draw(3), stride=(2, 1), padding=(1, 0), frozen=True),
        ReLU(),
        MaxPool(2, stride=1),
        Conv(draw(2, 3, 1, 1)),
        AvgPool((2, 3)),
        Flatten(),
        Dense(draw(4, 5).T),  # not contiguous
        ReLU(),
        Dense(draw(outputs, 5), draw(outputs)),
    ]
    return Network((2, 7, 8), layers)
