"""Bounds of a live module, and weights that go back into one. The module is the oracle."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import ibpbench as ib

SHAPE = (2, 4, 4)


class Model(nn.Module):
    """Its layers are declared out of order, and one weight is used sliced and transposed."""

    def __init__(self, end=lambda model, x: x):
        super().__init__()
        self.head, self.end = nn.Parameter(torch.randn(2, 12, 3) / 3), end
        self.norm, self.conv = nn.BatchNorm2d(3), nn.Conv2d(2, 3, 3)
        self.fc, self.offset = nn.Linear(3, 3), nn.Parameter(torch.zeros(3))
        self.register_buffer("std", torch.tensor([0.5, 2.0]).view(2, 1, 1))
        self.double()

    def forward(self, x):
        x = self.norm(self.conv(x / self.std)).relu().flatten(1) @ self.head[1] - self.offset
        return self.end(self, self.fc(self.fc(x).tanh()))


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.rand(5, *SHAPE, dtype=torch.float64)


def assert_follows(live, x):
    """On boxes of no width, the bounds and their gradients are the module's own."""
    ours, theirs = sum(live.bounds(x, x)) / 2, live.module(x)
    torch.testing.assert_close(ours, theirs)
    parameters = [p for p in live.module.parameters() if p.requires_grad]
    losses = ours.square().sum(), theirs.square().sum()
    grads = [torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in losses]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("training", [False, True])
def test_bounds_follow_the_module_as_it_is_trained(training, x):
    module = Model(lambda model, z: z + model.offset).train(training)
    prune.l1_unstructured(module.conv, "weight", 0.5)
    live, y = ib.bounded(module, SHAPE), torch.tensor([0, 1, 2, 0, 1])
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for bound in "ibp", "crown-ibp":
        live.margins(x - 0.01, x + 0.01, y, bound=bound).mean().neg().backward()
        optimizer.step()
        assert_follows(live, x)
    module.std.mul_(3)
    assert_follows(live, x)
    module.fc.bias.requires_grad_(False)
    assert_follows(live, x)
    module.norm.train(not training)
    assert_follows(live, x)


@pytest.mark.parametrize("bound", ["ibp", "crown-ibp"])
def test_bounds_are_those_of_the_copied_network(bound, x):
    module, y = Model().eval(), torch.tensor([0, 1, 2, 0, 1])
    live, net = ib.bounded(module, SHAPE), ib.from_torch(module, SHAPE)
    reference, box = ib.get_backend("numpy"), (x - 0.1, x + 0.1)
    ours = torch.stack(live.bounds(*box, bound=bound)).detach()
    np.testing.assert_allclose(ours, reference.bounds(net, *box, bound=bound))
    least = live.margins(*box, y, bound=bound).detach().amin(1)
    np.testing.assert_allclose(least, reference.margins(net, x, y, eps=0.1, bound=bound))


def test_batch_statistics_can_come_from_other_examples(x):
    module = Model()
    lower, upper = ib.bounded(module, SHAPE).bounds(x[:2], x[:2], x=x)
    torch.testing.assert_close((lower + upper) / 2, module(x)[:2])


@pytest.mark.parametrize(
    "end",
    [
        lambda model, z: z * model.fc.weight[0].abs(),
        lambda model, z: z + 2 * model.offset,
        lambda model, z: z.clamp(min=model.offset[0]),
        lambda model, z: z / model.fc.bias,
    ],
)
def test_computed_weights_are_refused(end, x):
    module = Model(end)
    nn.init.ones_(module.fc.weight)
    with pytest.raises(ib.InputError, match=r"layer \d+ .* is computed from"):
        ib.bounded(module, SHAPE)


def test_weights_that_the_module_does_not_own_are_refused():
    outside = nn.Linear(3, 3).double()
    for end in lambda _, z: outside(z), lambda model, z: z @ model.fc.weight + outside.bias:
        with pytest.raises(ib.InputError, match="not among the model's parameters"):
            ib.bounded(Model(end), SHAPE)


def test_a_final_softmax_is_dropped_with_a_warning():
    with pytest.warns(UserWarning, match="softmax is dropped"):
        ib.bounded(Model(lambda _, z: z.softmax(1)), SHAPE)


def trained(module, x):
    data, recipe = ib.Dataset.from_labels(x, [0, 1, 1, 0, 1]), ib.Recipe(eps=0.01, lr=0.1, epochs=2)
    backend = ib.get_backend("torch", dtype="float64")
    return ib.train(ib.from_torch(module, SHAPE), data, recipe, backend=backend).net


@pytest.mark.parametrize("one_output", [False, True])
def test_trained_weights_go_back_under_their_own_names(one_output, x, tmp_path):
    module = Model((lambda _, z: z[:, :1].sigmoid()) if one_output else lambda _, z: z).eval()
    ib.save_model(net := trained(module, x), tmp_path / "net.safetensors")
    before = module(x)
    assert ib.to_torch(ib.load_model(tmp_path / "net.safetensors"), into=module) is module
    logits = torch.tensor(ib.get_backend("numpy").bounds(net, x, x)[0]).reshape(5, -1)
    torch.testing.assert_close(module(x), logits.sigmoid() if one_output else logits)
    assert not torch.allclose(module(x), before)


def test_a_module_that_cannot_hold_the_weights_is_left_as_it_is(x):
    pruned, normed = Model(), Model()
    prune.l1_unstructured(pruned.conv, "weight", 0.5)
    parametrizations.weight_norm(normed.fc)
    net = trained(Model(), x)
    cases = (pruned, "cannot hold"), (normed, "computed"), (Model(lambda _, z: -z), "not read from")
    for module, cause in cases:
        before = copy.deepcopy(module.state_dict())
        with pytest.raises(ib.InputError, match=cause):
            ib.to_torch(net, into=module)
        torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_layers_that_are_read_as_other_layers_are_followed_both_ways(x):
    parts = nn.ConvTranspose2d(2, 3, 2, 2), nn.GELU(), nn.Dropout(), nn.Linear(8, 2), nn.Flatten()
    module = nn.Sequential(*parts, nn.Linear(48, 2)).double().eval()
    assert_follows(ib.bounded(module, SHAPE), x)
    net = trained(module, x)
    expected = ib.get_backend("numpy").bounds(net, x, x)[0]
    np.testing.assert_allclose(ib.to_torch(net, into=module)(x).detach(), expected)


def test_a_reading_in_inference_mode_serves_training_too(x):
    module = Model().eval()
    with torch.inference_mode():
        live = ib.bounded(module, SHAPE)
    assert_follows(live, x)
