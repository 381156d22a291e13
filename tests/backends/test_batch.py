"""What a `Batch` offers to an objective of one's own, against the NumPy reference."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.numpy.gradients import at_statistics_of
from ibpbench.backends.numpy.rules import apply, forward, intervals
from ibpbench.backends.objectives import TAPS, CrownIBP, ExpIBP
from ibpbench.suite.check.differences import differences
from ibpbench.suite.check.problems import Problem, residual
from tests.backends.cases import assert_close
from tests.backends.objective_cases import DATA, EPS, SHAPE, X, Y, flat, small_cnn

TORCH = ib.get_backend("torch", dtype="float64")
ONE_STEP = ib.Recipe(eps=EPS, clip=(0, 1), epochs=1, batch_size=None, lr=1)
NET = small_cnn()
TEACHER = NET.with_parameters([0.5 - array for array in NET.parameters])


@dataclass
class EveryHook:
    frozen_network: object = TEACHER

    def __call__(self, batch):
        teacher = batch.frozen

        def nearness_to_grey(points):  # greatest at the corner that is nearest to 0.5
            return -((points - 0.5) ** 2).reshape(len(points), -1).sum(1)

        points = batch.attack(1, 2.0, box=batch.box_at(2 * batch.eps), loss=nearness_to_grey)
        lower, upper = batch.bounds("batchnorm1")
        terms = (
            batch.logits * teacher.logits_at(points),
            batch.values("relu1", points)[:, 0] * teacher.values("relu1")[:, 1],
            lower[:, 2] * upper[:, 1],
            batch.bounds("dense2", (batch.x, batch.x + batch.eps))[1] * teacher.bounds("dense2")[0],
            batch.parameters[2] ** 2,
        )
        return sum(term.mean() for term in terms)


def every_hook_defined(x, net):
    def values(graph, points):
        return list(graph.walk(lambda node, *inputs: apply(node.layer, *inputs), points))

    student, teacher = at_statistics_of(x, net.graph), TEACHER.graph
    box, points = np.clip([x - EPS, x + EPS], 0, 1), x + 2 * EPS * np.sign(0.5 - x)
    lower, upper = list(intervals(student, tuple(box)))[3]
    terms = (
        forward(student, x) * forward(teacher, points),
        values(student, points)[4][:, 0] * values(teacher, x)[4][:, 1],
        lower[:, 2] * upper[:, 1],
        list(intervals(student, (x, x + EPS)))[-1][1] * list(intervals(teacher, tuple(box)))[-1][0],
        net.parameters[2] ** 2,
    )
    return sum(term.mean() for term in terms)


def step(objective, net=NET, data=DATA, backend=TORCH, **settings):
    run = ib.train(net, data, replace(ONE_STEP, objective=objective, **settings), backend=backend)
    return flat(net.parameters) - flat(run.net.parameters)


def test_the_hooks_follow_their_definitions_on_a_gpu(rehearsed):
    x = np.where(X < 0.5, 0.7 * X, 0.3 + 0.7 * X)  # no box holds 0.5
    data = ib.Dataset.from_labels(x, Y)
    problem = Problem("small CNN", NET, data.x, Y, EPS, (0, 1))
    expected = differences(problem, lambda moved: every_hook_defined(x, moved.net))
    assert_close(step(EveryHook(), data=data, backend=rehearsed), expected, 1e-7)


def test_a_frozen_network_may_take_images_where_the_trained_one_takes_vectors():
    data = ib.Dataset.from_labels(X, Y % 2)
    teacher, net = (ib.build_network(name, data, width=4) for name in ("cnn7", "two-layer"))

    def objective(batch):
        return (batch.logits * batch.frozen.logits_at(batch.x)).sum()

    objective.frozen_network = teacher
    slopes = (data.x @ net.w.T > 0) * net.a / 2 * forward(teacher.graph, X)[:, :1]
    assert_close(step(objective, net, data), (slopes.T @ data.x).ravel(), 1e-6)


def test_a_frozen_network_gives_the_logit_before_its_sigmoid_and_must_be_a_network():
    data, logit = ib.Dataset.from_labels(X, Y % 2), ib.Dense(np.ones((1, X[0].size)))
    net, steps = ib.TwoLayerNet.random(4, X[0].size).with_classes(("1", "0")), []

    def objective(batch):
        return (batch.logits * batch.frozen.logits).sum()

    for layers in [logit], [logit, ib.Sigmoid()]:
        objective.frozen_network = ib.Network(X[0].size, layers)
        steps.append(step(objective, net, data))
    assert_close(*steps, 1e-12)
    objective.frozen_network = logit
    with pytest.raises(ib.InputError, match="frozen_network"):
        step(objective, net, data)


def test_class_weights_are_in_the_order_of_the_networks_classes():
    labels = np.where(Y, "b", "a")
    data = ib.Dataset.from_labels(X, labels)
    net = ib.build_network("two-layer", data, width=4)
    first = ib.train(net, data, ONE_STEP, backend=TORCH).net.classes[0]
    blanked = X * (labels == first)[:, None, None, None]  # at 0, this network has no gradient
    weighted = step("ibp", net, data, eps=0, class_weights=(3, 0))
    assert_close(
        weighted, 3 * step("ibp", net, ib.Dataset.from_labels(blanked, labels), eps=0), 1e-6
    )


@pytest.mark.parametrize("objective", [CrownIBP(beta_end=1, loss_fusion=True), ExpIBP()], ids=repr)
@pytest.mark.parametrize(("scale", "eps"), [(1e4, 1e-9), (1e4, 0.3), (1, 1e-30)])
def test_extreme_margins_and_radii_give_finite_gradients(objective, scale, eps):
    net = ib.Network(SHAPE, [ib.Flatten(), ib.Dense(scale * np.eye(3, 40))])
    data = ib.Dataset.from_labels(X, X.reshape(len(X), -1)[:, :3].argmax(1))
    assert np.isfinite(step(objective, net, data, ib.get_backend("torch"), eps=eps)).all()


@pytest.mark.parametrize(
    ("objective", "cause"),
    [
        (lambda batch: batch.values("relu3"), "unknown layer 'relu3'"),
        (lambda batch: batch.bounds("conv1"), "name batchnorm1"),
        (lambda batch: batch.attack(loss=batch.margins_at), r"must be \(12,\)"),
        (lambda batch: batch.frozen, "attribute frozen_network"),
        (EveryHook(residual().net), "but the trained one has 40 inputs"),
        (EveryHook(TEACHER.with_classes(("2", "1", "0"))), r"classes \('2', '1', '0'\)"),
        (TAPS(split="dense2"), "cannot split at dense2"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(objective, cause):
    with pytest.raises(ib.InputError, match=cause):
        step(objective)


def test_a_wrong_count_of_class_weights_is_refused():
    with pytest.raises(ib.InputError, match="must have 3 values"):
        step("ibp", class_weights=(1, 2))
