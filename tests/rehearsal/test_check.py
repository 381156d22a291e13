"""The operations of `check` agree by the GPU's path, and those that train, with every optimiser."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest

import ibpbench as ib
from ibpbench.backends.guard import Trial
from ibpbench.backends.jax.loops import ScanLoop
from ibpbench.backends.trainer import Trainer
from ibpbench.suite.check.compare import compare
from ibpbench.suite.check.operations import operations
from ibpbench.suite.check.tolerances import TOLERANCES, relative_error
from tests.rehearsal import rehearsal

RULES = {
    "sgd": {"name": "sgd", "momentum": 0.0},
    "momentum": {"name": "sgd", "momentum": 0.9},
    "adam": {"name": "adam", "momentum": 0.0},
}


def first_results(compute, backend):
    """A trajectory is cut short: after a few steps, a graph only does the same again."""
    result = compute(backend)
    return islice(result, 4) if isinstance(result, Iterator) else iter([result])


def optimizer_of(operation):
    """None if it does not train. With no backend, it gets no further than making a `Trainer`."""
    found = []
    with pytest.MonkeyPatch.context() as patch, suppress(AttributeError):
        patch.setattr(Trainer, "__init__", lambda *arguments, **_: found.append(arguments[5]))
        next(first_results(operation.compute, None))
    return found[0] if found else None


OPERATIONS = {str(operation): operation for operation in operations()}
TRAINING = {name: rule for name in OPERATIONS if (rule := optimizer_of(OPERATIONS[name]))}
OTHER_RULES = [
    (name, rule)
    for name, own in TRAINING.items()
    for rule in RULES
    if replace(own, **RULES[rule]) != own
]


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """JAX's loop skips its trial, which would compile each step twice and is no stricter."""
    fault = Trial.fault

    def fault_of_a_graph(trial, fast, plain):
        return None if isinstance(fast, ScanLoop) else fault(trial, fast, plain)

    monkeypatch.setattr(Trial, "fault", fault_of_a_graph)
    with rehearsal():
        yield


def test_what_trains_is_found():
    assert TRAINING["dense: flow step"].name == "proximal"
    assert TRAINING["CNN: 50 Adam steps"].name == "adam"
    assert "dense: gradient" not in TRAINING


@pytest.mark.parametrize("name", OPERATIONS)
def test_as_it_stands(name):
    """In float32 where that has a tolerance, since only float32 has kernels of its own."""
    whole = OPERATIONS[name]
    operation = replace(whole, compute=partial(first_results, whole.compute))
    if whole.kind == "differences" and name not in TRAINING:
        # They are slow, and `tests/suite/check` has held the CPU's results against them.
        operation = replace(
            operation, expected=lambda _: whole.compute(ib.get_backend("torch", "cpu", "float64"))
        )
    dtype = "float32" if (operation.kind, "float32") in TOLERANCES else "float64"
    # Outside training, JAX runs the same code on either device.
    frameworks = ["torch", "jax"] if name in TRAINING else ["torch"]
    findings = compare(operation, [ib.get_backend(n, "cuda", dtype) for n in frameworks])
    assert [finding.passed for finding in findings] == [True] * len(frameworks)


@pytest.mark.parametrize(("name", "rule"), OTHER_RULES)
def test_with_every_other_optimiser(name, rule, monkeypatch):
    """Against torch on the CPU. JAX compiles every case anew, and so takes one problem."""
    start, advance, operation = Trainer.__init__, Trainer.advance, OPERATIONS[name]

    def start_with_rule(trainer, backend, net, x, y, optimizer, **options):
        start(trainer, backend, net, x, y, replace(optimizer, **RULES[rule]), **options)

    def advance_gently(trainer, steps):
        """At SGD's rates Adam is chaotic, and two correct runs part within a few steps."""
        advance(trainer, replace(steps, lr=steps.lr.clip(max=0.01)) if rule == "adam" else steps)

    def results(framework, device):
        return list(first_results(operation.compute, ib.get_backend(framework, device, "float64")))

    monkeypatch.setattr(Trainer, "__init__", start_with_rule)
    monkeypatch.setattr(Trainer, "advance", advance_gently)
    expected = results("torch", "cpu")
    tolerance = TOLERANCES["adam" if rule == "adam" else "trajectory", "float64"]
    for framework in ["torch", "jax"] if operation.problem == "dense" else ["torch"]:
        assert relative_error(results(framework, "cuda"), expected) <= tolerance
