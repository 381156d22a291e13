"""The emulated graph repeats what a real one can, and refuses the rest."""

import jax
import numpy as np
import pytest
import torch

import ibpbench as ib
from tests.rehearsal import rehearsal
from tests.rehearsal.graphs import Graph, GraphError, capture


def captured(step):
    graph = Graph()
    with capture(graph):
        step()
    return graph


def adversarial_step(w, x, labels, count):
    """An attack inside a training step, with integers, gathers and writes in place."""

    def loss(w, x):
        logits = (x @ w).relu_() + x.new_zeros(3)
        own = logits[torch.arange(len(x), device=x.device), labels]
        return (logits.logsumexp(1) - own + logits.gather(1, labels[:, None])[:, 0] ** 2).sum()

    trained, point = w.detach().requires_grad_(), x.clone()
    for _ in range(2):
        (slope,) = torch.autograd.grad(loss(trained, point.requires_grad_()), point)
        point = (point.detach() + 0.1 * slope.sign()).clamp_(0, 1)
    w.sub_(torch.autograd.grad(loss(trained, point), trained)[0], alpha=0.1)
    labels.add_(count).remainder_(3)
    count += 1


def test_a_capture_changes_nothing_and_each_replay_is_one_step():
    rng = np.random.default_rng(0)
    start = rng.random((4, 3)), rng.random((5, 4)), rng.integers(0, 3, 5), np.array(1)
    eager, replayed = ([torch.tensor(array) for array in start] for _ in range(2))
    graph = captured(lambda: adversarial_step(*replayed))
    for _ in range(4):
        assert all(map(torch.equal, eager, replayed))
        adversarial_step(*eager)
        graph.replay()
    assert eager[-1] == 5


def test_python_runs_only_once():
    total, amounts = torch.zeros(()), iter([1, 10])
    graph = captured(lambda: total.add_(next(amounts)))
    graph.replay()
    graph.replay()
    assert total == 2


REFUSED = {
    "item": (lambda x: x.sum().item(), "read"),
    "branch": (lambda x: bool(x[0] > 0), "read"),
    "numpy": (lambda x: x.numpy(), "read"),
    "tolist": (lambda x: x.tolist(), "read"),
    "cpu": (lambda x: x.cpu(), "read"),
    "nonzero": (lambda x: x.nonzero(), "read"),
    "mask": (lambda x: x[x > 0], "read"),
    "tensor": (lambda x: torch.tensor([1.0], device=x.device), "upload"),
    "new_tensor": (lambda x: x.new_tensor([1.0]), "upload"),
    "from_numpy": (lambda x: torch.from_numpy(np.ones(3)), "upload"),
    "as_tensor": (lambda x: torch.as_tensor(np.ones(3), device=x.device), "upload"),
    "list of indices": (lambda x: x[[0, 2]], "upload"),
    "no device": (lambda x: torch.arange(3), "upload"),
    "synchronize": (lambda x: torch.cuda.synchronize(), "wait"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_traffic_with_the_host_is_refused(name):
    (step, cause), x = REFUSED[name], torch.ones(3)
    with pytest.raises(GraphError, match=cause):
        captured(lambda: step(x))


@pytest.mark.parametrize("freed", [0, 1], ids=["written", "read"])
def test_a_freed_tensor_is_refused(freed):
    tensors = [torch.ones(3), torch.ones(3)]
    graph = captured(lambda: tensors[0].add_(tensors[1][:1]))
    graph.replay()
    tensors[freed] = torch.ones(3)
    with pytest.raises(GraphError, match="freed"):
        graph.replay()


def test_only_the_card_takes_the_gpus_branches_and_nothing_is_left_behind():
    def patched():
        return dict(vars(torch.cuda)), dict(vars(torch.Tensor)), jax.devices

    before = patched()
    with rehearsal():
        for device in "cuda", "cpu":
            with ib.get_backend("torch", device).runtime.scope():
                assert torch.ones(1).is_cpu == (device == "cpu")
    assert patched() == before
