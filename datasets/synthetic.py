"""Small seeded data that satisfies the convergence theorem's assumptions."""

import numpy as np

from ibpbench.checks import whole_number
from ibpbench.datasets.dataset import Dataset, Origin
from ibpbench.datasets.labels import SIGNS
from ibpbench.datasets.split import Split, Splits

# The named data set "synthetic" satisfies both assumptions for every ε up to this.
MAX_EPS = 0.04


def synthetic(n: int = 256, dim: int = 16, seed: int = 0) -> Dataset:
    """`n` examples in [0.1, 1]^dim, labelled +1 and -1 in turn.

    An example of class +1 is uniform on [0.6, 1] in its even coordinates and on [0.1, 0.5] in its
    odd ones, and class -1 is the other way round. So x_0 - x_1 separates the classes' ε-boxes,
    with no bias, for every ε < 0.05. The separation radius is positive almost surely, and shrinks
    as `n` grows or `dim` falls.
    """
    n, dim = whole_number("n", n), whole_number("dim", dim, minimum=2)
    rng = np.random.default_rng(whole_number("seed", seed, minimum=0))
    labels = np.arange(n, dtype=np.int64) % 2
    low = np.where(np.arange(dim) % 2 == labels[:, None], 0.6, 0.1)
    return Dataset._of(low + 0.4 * rng.random((n, dim)), labels, SIGNS, Origin("synthetic"))


def read_synthetic() -> Splits:
    """The named data set: 256 training and 128 test examples of dimension 16."""
    train, test = synthetic(256, seed=0), synthetic(128, seed=1)
    return {"train": Split(train.x, train.y), "test": Split(test.x, test.y)}
