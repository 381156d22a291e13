"""A run that stops converging is a regression to asv, in every figure that is tracked."""

import pytest

import ibpbench as ib
from ibpbench.suite.benchmarks import convergence, flow, operations
from ibpbench.suite.speed.workload import two_layer_workload

compare = pytest.importorskip("asv.commands.compare")


def tracked_figures(benchmark):
    return {
        name: getattr(benchmark, name)() for name in dir(benchmark) if name.startswith("track_")
    }


def not_worse(before, after):
    """The figures that asv would not call a regression."""
    better = compare._is_result_better
    return [name for name in before if not better(before[name], after[name], None, None, 1.1)]


@pytest.mark.parametrize("broken_rate", [1e-3, 1e38], ids=["too slow", "diverged"])
def test_training_that_misses_its_target(broken_rate, monkeypatch):
    setting, data = ("torch:cpu", 128, 0.001), ib.load_dataset("mnist-2v5", limit=1024)
    monkeypatch.setattr(ib, "load_dataset", lambda name: data)
    monkeypatch.setattr(convergence.Convergence, "params", [[value] for value in setting])

    def figures():
        benchmark = convergence.Convergence()
        benchmark.setup(benchmark.setup_cache(), *setting)
        return tracked_figures(benchmark)

    before = figures()
    monkeypatch.setattr(convergence, "LEARNING_RATE", broken_rate)
    assert len(before) == 4
    assert not_worse(before, figures()) == []


def test_a_flow_that_misses_its_target(monkeypatch):
    monkeypatch.setattr(flow, "EXAMPLES", 8)
    benchmark = flow.Flow()
    benchmark.setup("torch:cpu", 64, 0.0)
    before = tracked_figures(benchmark)
    benchmark.integrate.keywords.update(time=1e-3, evaluations=1)
    assert len(before) == 2
    assert not_worse(before, tracked_figures(benchmark)) == []


def test_resident_operations_give_the_public_results(rehearsed, monkeypatch):
    monkeypatch.setattr(operations, "backend_at", lambda place: rehearsed)
    margins, _ = operations._resident_operations.__wrapped__("", 16, 0.01)
    work = two_layer_workload(16, 1)
    x, y = work.x[work.batches[0]], work.y[work.batches[0]]
    expected = ib.get_backend("numpy").margins(work.net, x, y, eps=0.01)
    assert margins().ravel() == pytest.approx(expected, rel=1e-9)
