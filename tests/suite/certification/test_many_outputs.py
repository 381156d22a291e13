"""A detector has tens of thousands of outputs, and no dense layer at its end."""

import tracemalloc

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.suite.certification.problems.properties import check_property
from ibpbench.suite.certification.search.pgd import Effort
from ibpbench.suite.formats.vnnlib import parse_property

OUTPUTS = 4000
GAINS = np.linspace(1, 2, OUTPUTS)
NET = ib.Network(
    (1,), [ib.Dense([[1.0], [1.0]]), ib.ReLU(), ib.Dense(GAINS[:, None] * [2, -1]), ib.Affine(1.0)]
)


@pytest.fixture
def backend():
    """torch, in a test during which NumPy never holds half of an identity over the outputs."""
    backend = ib.get_backend("torch", dtype="float64")
    tracemalloc.start()
    yield backend
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * OUTPUTS**2


def test_outputs_are_bounded_with_no_identity(backend):
    box = [[2.0]], [[3.0]]
    np.testing.assert_allclose(backend.bounds(NET, *box), [[GAINS], [4 * GAINS]])


@pytest.mark.parametrize(("limit", "result"), [(9, "unsat"), (7, "unsat"), (5, "sat")])
def test_a_property_is_decided_with_no_identity(limit, result, backend):
    outputs = "".join(f"(declare-const Y_{k} Real)" for k in range(OUTPUTS))
    spec = parse_property(
        f"(declare-const X_0 Real) {outputs} (assert (>= X_0 2)) (assert (<= X_0 3))"
        f"(assert (>= Y_{OUTPUTS - 1} {limit}))"
    )
    assert (
        check_property(NET, spec, backend, Effort(restarts=1, steps=2), bound="crown").result
        == result
    )
