"""`train`: its schedules, its history and its verdicts."""

import math
from dataclasses import replace

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.suite.training.loop import RunInProgress
from ibpbench.suite.training.schedule import drops_last_batch, epoch_steps
from ibpbench.suite.training.status import LossTrend, judge

NUMPY, TORCH = ib.get_backend("numpy"), ib.get_backend("torch")
DATA = ib.load_dataset("synthetic")
NET = ib.TwoLayerNet.random(16, DATA.x.shape[1])


def test_the_history_has_the_start_each_evaluation_and_the_end(backend):
    before = NET.w.copy()
    run = ib.train(NET, DATA, ib.Recipe(eps=0.01, epochs=7, eval_every=3, lr=1), backend=backend)
    history = run.history
    assert (NET.w == before).all()
    assert history["epoch"].tolist() == [0, 3, 6, 7]
    assert {len(column) for column in history.values()} == {4}
    assert history["seconds"][0] == history["compile_seconds"][0] == 0 < history["eval_seconds"][0]
    assert (np.diff(history["seconds"]) > 0).all()
    margins = NUMPY.margins(run.net, DATA.x, DATA.y, eps=0.01)
    assert history["loss"][-1] == pytest.approx(np.logaddexp(0, -margins).mean(), rel=1e-12)
    assert history["certified_error"][-1] == np.mean(margins <= 0)
    assert history["clean_error"][0] == np.mean(NUMPY.margins(NET, DATA.x, DATA.y, eps=0) <= 0)


def test_a_step_follows_the_mean_loss_and_keeps_the_short_batch(backend):
    recipe, net = ib.Recipe(eps=0.01, epochs=1, batch_size=100, lr=2), NET
    for rows in np.split(epoch_steps(recipe, 0, len(DATA)).order, [100, 200]):
        _, (grad,) = NUMPY.loss_and_grad(net, DATA.x[rows], DATA.y[rows], eps=0.01)
        net = ib.TwoLayerNet(net.w - 2 * grad / len(rows), net.a)
    np.testing.assert_allclose(
        ib.train(NET, DATA, recipe, backend=backend).net.w, net.w, atol=1e-12
    )


@pytest.mark.parametrize("general", [False, True])
def test_kappa_weighs_the_clean_loss_and_train_eps_is_the_radius_trained_at(framework, general):
    recipe = ib.Recipe(eps=0.01, train_eps=0.03, kappa_end=0.25, epochs=1, batch_size=None, lr=1)
    run = ib.train(NET.as_network() if general else NET, DATA, recipe, backend=framework)
    clean, robust = (NUMPY.loss_and_grad(NET, DATA.x, DATA.y, eps=eps)[1][0] for eps in (0, 0.03))
    expected = NET.w - (0.25 * clean + 0.75 * robust) / len(DATA)
    np.testing.assert_allclose(run.net.parameters[0], expected, atol=1e-12)


def test_frozen_layers_stay_as_they_are(framework):
    layers = [{"type": "dense", "units": 5, "frozen": True}, {"type": "relu"}, {"type": "dense"}]
    net = ib.build_network(layers, DATA)
    trained = ib.train(net, DATA, ib.Recipe(epochs=1, lr=0.1), backend=framework).net
    assert (trained.layers[0].weight == net.layers[0].weight).all()
    assert (trained.layers[2].weight != net.layers[2].weight).any()


def schedule(name, **settings):
    recipe = ib.Recipe(eps=1, epochs=5, batch_size=2, lr=1, **settings)
    return np.concatenate([getattr(epoch_steps(recipe, epoch, 4), name) for epoch in range(5)])


def test_schedules():
    assert schedule("eps").tolist() == [1] * 10
    assert schedule("eps", warmup=1, ramp=2).tolist() == [0, 0, 0, 0.25, 0.5, 0.75, 1, 1, 1, 1]
    assert schedule("eps", ramp=2, ramp_shape="smooth")[:5].tolist() == [0, 5 / 32, 0.5, 27 / 32, 1]
    assert schedule("kappa", ramp=1, kappa=1, kappa_end=0.5)[:4].tolist() == [1, 0.75, 0.5, 0.5]
    assert schedule("lr", lr_decay="step") == pytest.approx([1] * 7 + [0.1, 0.1, 0.01])
    assert schedule("lr", lr_decay="cosine")[[0, 5]] == pytest.approx([1, 0.5])


def test_the_quartic_ramp_and_the_milestones():
    quartic = schedule("progress", warmup=0.5, ramp=4, ramp_shape="quartic")
    assert 13 * quartic == pytest.approx([0, 0, 1 / 16, 1, 3, 5, 7, 9, 11, 13])
    assert quartic[-1] == 1
    assert schedule("lr", milestones=[4, 1.5]) == pytest.approx([1] * 3 + [0.2] * 5 + [0.04] * 2)
    both = schedule("lr", milestones=3, milestone_factor=0.5, lr_decay="step")
    assert both == pytest.approx([1] * 6 + [0.5, 0.05, 0.05, 0.005])


def test_each_epoch_visits_every_example_once_in_its_own_order():
    orders = [epoch_steps(ib.Recipe(seed=s), e, 300).order for s, e in [(0, 0), (0, 1), (1, 0)]]
    assert all(sorted(order) == list(range(300)) for order in orders)
    assert len({tuple(order) for order in orders}) == 3


@pytest.mark.parametrize(
    ("examples", "batch_size", "dropped"),
    [
        (1026, 128, True),
        (129, 128, True),
        (159, 128, True),
        (19, 8, True),
        (160, 128, False),
        (20, 8, False),
        (1024, 128, False),
        (5, 128, False),
        (1026, None, False),
    ],
)
def test_only_a_batch_norm_drops_a_last_batch_and_only_a_tiny_one(examples, batch_size, dropped):
    recipe, statistics = ib.Recipe(batch_size=batch_size), np.ones((4, 2))
    assert drops_last_batch(recipe, examples, ib.Network(2, [ib.BatchNorm(*statistics)])) == dropped
    for net in NET, ib.Network(2, [ib.BatchNorm(*statistics, frozen=True)]):
        assert not drops_last_batch(recipe, examples, net)


def test_two_more_examples_do_not_ruin_a_batch_norm_run():
    test = ib.load_dataset("mnist-2v5", "test", limit=500)
    recipe = ib.Recipe(eps=0.05, clip=(0, 1), optimizer="adam", lr=0.003, epochs=12, ramp=5)
    errors = []
    for limit in 1024, 1026:
        data = ib.load_dataset("mnist-2v5", limit=limit)
        net = ib.build_network("mlp", data, width=32, batch_norm=True)
        run = ib.train(net, data, replace(recipe, shi=0.5), backend=TORCH, held_out=test)
        errors.append(run.history["held_out_certified_error"][-1])
    assert errors[1] < errors[0] + 0.03


def test_the_stored_statistics_are_those_of_the_whole_batches(rehearsed):
    x = np.random.default_rng(0).random((10, 2))
    net = ib.Network(2, [ib.BatchNorm(*np.ones((4, 2)), momentum=1.0)])
    recipe = ib.Recipe(epochs=2, batch_size=8, lr=0.1)
    run = ib.train(net, ib.Dataset(x, [1, -1] * 5), recipe, backend=rehearsed)
    last = x[epoch_steps(recipe, 1, len(x)).order[:8]]
    np.testing.assert_allclose(run.net.layers[0].variance, last.var(axis=0, ddof=1))


def test_training_stops_early_only_if_asked():
    recipe = ib.Recipe(eps=0.01, epochs=30, lr=3)
    full = ib.train(NET, DATA, recipe, backend=NUMPY)
    early = ib.train(NET, DATA, replace(recipe, stop_early=True), backend=NUMPY)
    assert full.status == early.status == "converged"
    assert full.history["epoch"][-1] == 30
    assert early.history["epoch"][-1] == np.argmax(full.history["certified_error"] == 0) < 30


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({"eps": 0, "lr": 20, "epochs": 80}, "converged"),
        ({"eps": 0.04, "lr": 40}, "collapsed"),
        ({"eps": 0.04, "lr": 40, "eval_every": 100}, "collapsed"),
        ({"eps": 0.04, "lr": 40, "ramp": 6}, "unfinished"),
        ({"eps": 0.04, "lr": 1e-4}, "unfinished"),  # nothing is certified, but the loss still falls
        ({"eps": 0.3, "lr": 40, "ramp": 1000}, "unfinished"),
    ],
)
def test_status_on_real_digits(settings, status):
    data, net = ib.load_dataset("mnist-2v5", limit=1024), ib.TwoLayerNet.random(32, 784)
    recipe = ib.Recipe(**{"epochs": 24, "batch_size": 32} | settings)
    assert ib.train(net, data, recipe, backend=TORCH).status == status


@pytest.mark.parametrize("settings", [{"train_eps": 0}, {"warmup": 100}])
def test_a_loss_that_grows_only_beyond_the_radius_trained_at_is_not_divergence(settings):
    net, data = ib.Network(1, [ib.Dense([[0.0]])]), ib.Dataset([[1.0], [-1.0]], [1, -1])
    recipe = ib.Recipe(eps=20, epochs=4, lr=10, **settings)
    run = ib.train(net, data, recipe, backend=TORCH)
    assert run.history["loss"][-1] > 100 * run.history["loss"][0]
    assert run.history["clean_error"][-1] == 0
    assert run.status == ("unfinished" if recipe.warmup else "collapsed")


@pytest.mark.parametrize("epochs", [7, 9])
@pytest.mark.parametrize("eval_every", [1, 100])
def test_a_run_that_oscillates_has_not_collapsed(epochs, eval_every):
    """The steps are so long that the bias swings to and fro, and loses each class in turn."""
    data = ib.Dataset([[0.01], [0.02], [-0.01], [-0.02]], [1, 1, -1, -1])
    net = ib.Network(1, [ib.Dense([[0.0]], [9.0])])
    recipe = ib.Recipe(epochs=epochs, eval_every=eval_every, batch_size=None, lr=40)
    unbroken = RunInProgress(net, data, recipe, backend=TORCH)
    checkpoints = [unbroken.checkpoint() for _ in unbroken.epochs()]
    resumed = RunInProgress(checkpoints[-1], data, recipe, backend=TORCH)
    assert unbroken.result().history["clean_error"].min() == 0.5
    assert unbroken.result().status == resumed.result().status == "unfinished"


@pytest.mark.parametrize("method", ["steps", "flow"])
def test_a_class_that_is_never_predicted_is_named(method):
    x, labels = [[1.0, 0]] * 20 + [[0, 1.0]] * 20, ["common"] * 39 + ["rare"]
    net, data = ib.TwoLayerNet.random(16, 2), ib.Dataset.from_labels(x, labels)
    for examples, lost in (data, ["rare"]), (data.take([0, 39]), []), (data.take([0]), ["rare"]):
        if method == "flow":
            run = ib.gradient_flow(net, examples, time=20, evaluations=1, tol=0.5, backend=NUMPY)
        else:
            run = ib.train(net, examples, ib.Recipe(epochs=20), backend=NUMPY)
        assert run.lost_classes == tuple(lost)


def test_a_loss_that_blows_up_at_the_radius_trained_at_is_divergence():
    recipe = ib.Recipe(eps=0.02, train_eps=0.01, epochs=1, batch_size=None, lr=1e9)
    run = ib.train(NET, DATA, recipe, backend=NUMPY)
    assert np.isfinite(run.history["loss"][-1])
    assert run.status == "diverged"


@pytest.mark.parametrize("name", ["net", "data", "recipe", "backend"])
def test_an_argument_of_the_wrong_type_is_named(name):
    arguments = {"net": NET, "data": DATA, "recipe": ib.Recipe(), "backend": NUMPY}
    with pytest.raises(ib.InputError, match=f"{name} must be .*, not str"):
        ib.train(**arguments | {name: "torch"}, diagnostics=ib.Diagnostics())


def test_a_run_that_overflows_is_diverged_and_stops(framework):
    net = ib.build_network("mlp", DATA, width=8, depth=3, init="he")
    run = ib.train(net, DATA, ib.Recipe(eps=0.01, lr=1e200, epochs=50), backend=framework)
    assert (run.status, run.history["certified_error"][-1]) == ("diverged", 1)
    assert run.history["epoch"][-1] < 50


@pytest.mark.parametrize(
    ("margins", "trend", "status"),
    [
        ([1, 1, 1, 1], (9, 9), "converged"),
        ([1, 1, 1, np.inf], (9, 9), "diverged"),
        ([1, 1, 1, np.nan], (9, 9), "diverged"),
        ([1, 1, 1, -1e6], (9, 9), "diverged"),
        ([0, 0, 0, 0], (9, 9), "collapsed"),
        ([9, 9, 0, 0], (9, math.log(2) / 2), "collapsed"),
        ([9, 9, -1, -2], (9, 2), "unfinished"),
        ([9, 0, 9, 0], (9, math.log(2) / 2), "unfinished"),
    ],
)
def test_status_by_hand(margins, trend, status):
    column = np.array(margins, float)[:, None]
    assert judge(column, column, np.array([0, 0, 1, 1]), LossTrend(*trend)) == status


@pytest.mark.parametrize(
    ("clean", "status"),
    [
        ([0, 0, 0, 0, 0, 0], "collapsed"),
        ([5, 4, 3, 0, 0, -2], "collapsed"),  # the first class's neurons fire for one of the second
        ([1, 1, 1, -1, -1, -1], "collapsed"),  # only a bias is left
        ([5, 4, 3, 0, 0, 2], "unfinished"),
        ([1.1, 1.2, 1.3, -1.1, -1.2, -1.3], "unfinished"),  # as an untrained network may be
    ],
)
def test_a_network_that_is_blind_to_a_class_has_collapsed_though_its_loss_falls(clean, status):
    clean, labels = np.array(clean, float)[:, None], np.repeat([0, 1], 3)
    assert judge(clean - 2.5, clean, labels, LossTrend(90, 9)) == status
    assert judge(clean - 2.5, clean, labels, LossTrend(90, 9), at_target=False) == "unfinished"


@pytest.mark.parametrize("method", ["steps", "flow"])
def test_a_silent_network_whose_loss_creeps_down_to_log_2_has_collapsed(method):
    data, net = ib.load_dataset("mnist-2v5", limit=64), ib.TwoLayerNet.random(16, 784)
    if method == "flow":
        run = ib.gradient_flow(net, data, eps=0.1, time=1, evaluations=4, tol=0.1, backend=NUMPY)
    else:
        run = ib.train(net, data, ib.Recipe(eps=0.1, epochs=32, lr=2), backend=NUMPY)
    assert not NUMPY.margins(run.net, data.x, data.y, eps=0).any()
    loss = run.history["loss"]
    assert loss[len(loss) * 3 // 4] > 1.05 * loss[-1] > math.log(2)
    assert run.status == "collapsed"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"eps": -1}, "eps must be"),
        ({"lr": 0}, "lr must be"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"ramp": math.nan}, "ramp must be"),
        ({"optimizer": "adma"}, "did you mean 'adam'"),
        ({"optimizer": "adam", "momentum": 0.9}, "momentum needs SGD"),
        ({"kappa": 2}, "between 0 and 1"),
        ({"stop_early": "no"}, "true or false"),
    ],
)
def test_a_bad_recipe_is_refused(settings, cause):
    with pytest.raises(ib.InputError, match=cause):
        ib.Recipe(**settings)
