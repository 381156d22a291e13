"""The operations of `check` agree by the GPU's path."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest

import ibpbench as ib
from ibpbench.backends.execution.guard import Trial
from ibpbench.backends.jax.loops import ScanLoop
from ibpbench.suite.check.compare import compare
from ibpbench.suite.check.operations import operations
from ibpbench.suite.check.tolerances import TOLERANCES
from tests.rehearsal import rehearsal

OPERATIONS = {str(operation): operation for operation in operations()}


def first_results(compute, backend):
    """A trajectory is cut short: after a few steps, a graph only does the same again."""
    result = compute(backend)
    return islice(result, 4) if isinstance(result, Iterator) else iter([result])


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """JAX's loop skips its trial, which would compile each step twice and is no stricter."""
    fault = Trial.fault

    def fault_of_a_graph(trial, fast, plain):
        return None if isinstance(fast, ScanLoop) else fault(trial, fast, plain)

    monkeypatch.setattr(Trial, "fault", fault_of_a_graph)
    with rehearsal():
        yield


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_card_agrees(name):
    """In float32 where that has a tolerance, since only float32 has kernels of its own."""
    whole = OPERATIONS[name]
    operation = replace(whole, compute=partial(first_results, whole.compute))
    dtype = "float32" if (operation.kind, "float32") in TOLERANCES else "float64"
    # Outside training JAX runs the same code on either device, and it compiles each problem anew.
    on_jax = re.match("(dense|tiny CNN|residual): .*(step|epoch)", name)
    frameworks = ["torch", "jax"] if on_jax else ["torch"]
    findings = compare(operation, [ib.get_backend(n, "cuda", dtype) for n in frameworks])
    assert [finding.verdict for finding in findings] == ["ok"] * len(frameworks)
