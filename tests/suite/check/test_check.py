"""Everything that `ibpbench check` compares, and proof that it can fail."""

import pytest

import ibpbench as ib
from ibpbench.backends.torch import two_layer
from ibpbench.suite.check.compare import backends_to_check, compare
from ibpbench.suite.check.operations import operations
from ibpbench.suite.cli import check
from ibpbench.suite.cli.main import main

OPERATIONS = {f"{operation.problem}: {operation.name}": operation for operation in operations()}


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_backends_agree(name):
    findings = compare(OPERATIONS[name], backends_to_check(["torch", "jax"], "cpu"))
    assert {finding.backend.name for finding in findings} == {"torch", "jax"}
    assert [finding for finding in findings if not finding.passed] == []


def run_check(monkeypatch, capsys, *names):
    monkeypatch.setattr(check, "operations", lambda: [OPERATIONS[name] for name in names])
    return main(["check", "--backend", "torch"]), capsys.readouterr().out


def test_agreement_exits_0(monkeypatch, capsys):
    status, text = run_check(monkeypatch, capsys, "dense: margins")
    assert status == 0
    assert "2 of 2 comparisons agree" in text


def test_a_lost_sign_exits_1(monkeypatch, capsys):
    right = two_layer._row_sums
    monkeypatch.setattr(two_layer, "_row_sums", lambda activations, a: right(activations, a.abs()))
    status, text = run_check(monkeypatch, capsys, "dense: margins")
    assert status == 1
    assert text.count("MISMATCH") == 2


def test_the_first_step_that_differs_is_named(monkeypatch, capsys):
    right, calls = two_layer.Kernels.pull, []

    def pull(self, batch, sums, scale, eps, rate):
        calls.extend([rate] * (rate > 0))
        return right(self, batch, sums, scale, eps, rate * (1.001 if len(calls) >= 37 else 1))

    monkeypatch.setattr(two_layer.Kernels, "pull", pull)
    status, text = run_check(monkeypatch, capsys, "dense: 100 SGD steps")
    assert status == 1
    assert "MISMATCH from step 37" in text


def test_the_problems_reach_both_kinds_of_product():
    from ibpbench.suite.check import problems

    runtime = ib.get_backend("torch").runtime
    models = [
        two_layer.load(runtime, p.net, None, p.x, 512) for p in (problems.mnist(), problems.dense())
    ]
    assert [bool(model._kernels.sparse_panels) for model in models] == [True, False]
    assert min(len(problems.mnist().y), len(problems.dense().y)) >= 700


def test_a_missing_device_exits_2(capsys):
    assert main(["check", "--device", "cuda:99"]) == 2
    assert "'cuda:99' is not available" in capsys.readouterr().err
