import math
from itertools import pairwise

import numpy as np
import pytest

from ibpbench.backends.inputs import Inputs
from ibpbench.backends.networks import TwoLayerNet
from ibpbench.backends.registry import get_backend
from ibpbench.datasets.dataset import Dataset
from ibpbench.datasets.load import load_dataset
from ibpbench.datasets.synthetic import synthetic
from ibpbench.errors import InputError
from ibpbench.suite.evaluation import inputs_of
from ibpbench.suite.proximal import flow_steps, flow_trainer, stable_step
from ibpbench.suite.training.flow import FlowRecipe, ToleranceWarning, gradient_flow, integrate
from ibpbench.suite.training.trajectory import Grid

EPS = 0.02
DATA = synthetic(12, dim=8)
NET = TwoLayerNet.random(24, 8, seed=1)
REFERENCE = get_backend("numpy")


def follow(net, backend, *, time, steps, data=DATA, eps=EPS):
    trainer = flow_trainer(net, data, backend)
    trainer.advance(flow_steps(steps, time / steps, eps, len(data)))
    return trainer.network()


def summed_loss(net):
    return REFERENCE.loss_and_grad(net, DATA.x, DATA.y, eps=EPS)[0]


@pytest.mark.parametrize("name", ["torch", "jax"])
@pytest.mark.parametrize("eps", [0, 0.005])
def test_backends_agree_on_real_digits(name, eps):
    data, net = load_dataset("mnist-2v5", limit=12), TwoLayerNet.random(12, 784)
    settings = {"eps": eps, "time": 0.5, "tol": 0.05, "evaluations": 5}
    expected = gradient_flow(net, data, backend=REFERENCE, **settings)
    run = gradient_flow(net, data, backend=get_backend(name, dtype="float64"), **settings)
    assert (run.step, run.status) == (expected.step, expected.status)
    np.testing.assert_allclose(run.history["loss"], expected.history["loss"], rtol=1e-8)
    np.testing.assert_allclose(run.net.w, expected.net.w, rtol=0, atol=1e-8)


def test_the_scheme_is_of_first_order(backend):
    exact = follow(NET, backend, time=1, steps=2048).w
    counts = np.array([16, 32, 64, 128])
    errors = [np.linalg.norm(follow(NET, backend, time=1, steps=k).w - exact) for k in counts]
    assert np.polyfit(np.log(1 / counts), np.log(errors), 1)[0] == pytest.approx(1, abs=0.15)


def test_the_fall_in_loss_is_the_energy_over_windows_of_steps(backend):
    window, trainer, nets = 0.02, flow_trainer(NET, DATA, backend), [NET]
    for _ in range(50):
        trainer.advance(flow_steps(20, window / 20, EPS, len(DATA)))
        nets.append(trainer.network())
    energy = sum(np.sum((after.w - before.w) ** 2) / window for before, after in pairwise(nets))
    assert energy == pytest.approx(summed_loss(NET) - summed_loss(nets[-1]), rel=0.01)


def test_margins_move_at_h_times_p_away_from_kinks(backend):
    time = 1e-7
    before, after = (
        backend.margins(net, DATA.x, DATA.y, eps=EPS)
        for net in (NET, follow(NET, backend, time=time, steps=1))
    )
    predicted = backend.gram(NET, DATA.x, DATA.y, eps=EPS) @ (1 / (1 + np.exp(before)))
    np.testing.assert_allclose((after - before) / time, predicted, rtol=1e-6)


def test_a_weight_sticks_at_zero_while_its_pull_is_within_the_shrinkage(backend):
    # One active neuron and one example: b_k = p x_k and μ = p ε, so only x_k > ε pulls free.
    data, eps = Dataset([[1, 0.05, 0.05, 0.15, 0.15]], [1]), 0.1
    net = TwoLayerNet([[1, 0.01, -0.01, 0, -0.01]], [1])
    for _ in range(3):
        net = follow(net, backend, time=2, steps=50, data=data, eps=eps)
        assert net.w[0, 1:3].tolist() == [0, 0]
        assert (net.w[0, 3:] > 0).all()


@pytest.mark.parametrize("eps", [0, 0.04, 2])
def test_the_first_step_is_stable(eps):
    all_active = TwoLayerNet(np.ones((4, 8)), -np.ones(4))  # the worst case, for labels of +1
    gram = REFERENCE.gram(all_active, DATA.x, np.ones(len(DATA)), eps=eps)
    curvature = np.linalg.eigvalsh(gram)[-1] / 4
    assert 1.9 < stable_step(inputs_of(DATA), eps) * curvature <= 2 + 1e-12


@pytest.mark.parametrize("tol", [2e-2, 2e-3])
def test_the_reported_error_is_near_the_true_one(tol):
    run = gradient_flow(NET, DATA, eps=EPS, time=1, tol=tol, evaluations=1, backend=REFERENCE)
    exact = summed_loss(follow(NET, REFERENCE, time=1, steps=4096)) / len(DATA)
    assert run.tol_reached
    assert run.step_error <= tol
    assert 0.5 < abs(run.history["loss"][-1] / exact - 1) / run.step_error < 2


def test_the_history_is_that_of_the_reported_step():
    initial = NET.w.copy()
    run = gradient_flow(NET, DATA, eps=EPS, time=3, tol=5e-3, evaluations=6, backend=REFERENCE)
    history = run.history
    np.testing.assert_allclose(history["time"], np.linspace(0, 3, 7))
    assert set(history["step"]) == {run.step}
    assert set(history["step_error"]) == {run.step_error}
    replayed = follow(NET, REFERENCE, time=3, steps=round(3 / run.step))
    np.testing.assert_allclose(run.net.w, replayed.w, atol=1e-12)
    assert history["loss"][-1] == pytest.approx(summed_loss(replayed) / len(DATA))
    np.testing.assert_array_equal(NET.w, initial)


def test_the_loss_falls_but_no_faster_than_one_over_time():
    history = gradient_flow(NET, DATA, eps=EPS, time=20, backend=REFERENCE).history
    loss = history["loss"] * len(DATA)
    reach = np.linalg.norm(DATA.x, axis=1).max() + EPS * math.sqrt(8)
    assert (np.diff(loss) < 0).all()
    assert (loss[1:] >= 1 / (1 / loss[0] + reach**2 * history["time"][1:])).all()


def test_a_tolerance_that_is_not_reached_is_said_plainly():
    with pytest.warns(ToleranceWarning, match="tol = 1e-09 was not reached") as caught:
        run = gradient_flow(NET, DATA, eps=EPS, tol=1e-9, max_halvings=2, backend=REFERENCE)
    assert caught[0].filename == __file__
    assert not run.tol_reached
    assert run.step_error > 1e-9
    assert run.history["time"][-1] == 2


def test_it_can_stop_at_zero_certified_error():
    run = gradient_flow(
        NET, DATA, eps=EPS, time=50, evaluations=200, stop_early=True, backend=REFERENCE
    )
    errors = run.history["certified_error"]
    assert run.status == "converged"
    assert errors[-1] == 0
    assert errors[:-1].min() > 0


@pytest.mark.parametrize(
    ("eps", "time", "status"), [(0.3, 60, "collapsed"), (EPS, 0.01, "unfinished")]
)
def test_status(eps, time, status):
    assert gradient_flow(NET, DATA, eps=eps, time=time, backend=REFERENCE).status == status


def test_all_zero_examples_leave_the_network_alone():
    run = gradient_flow(NET, Dataset(np.zeros((2, 8)), [1, -1]), backend=REFERENCE)
    np.testing.assert_array_equal(run.net.w, NET.w)
    assert (run.status, run.step_error) == ("collapsed", 0)


def test_progress_ends_at_the_final_time_and_step():
    seen = []
    run = integrate(
        NET, DATA, FlowRecipe(eps=EPS), backend=REFERENCE, progress=lambda *at: seen.append(at)
    )
    assert seen[-1] == (2, run.step)


def test_halving_keeps_the_number_of_steps_in_a_call():
    grid = Grid.within(1e-3, time=7, intervals=3)
    assert 0.95e-3 < grid.step <= 1e-3
    assert (grid.halved().step, grid.halved().burst) == (grid.step / 2, grid.burst)


@pytest.mark.parametrize(
    "wrong",
    [
        {"eps": -1},
        {"time": 0},
        {"time": math.inf},
        {"tol": math.nan},
        {"evaluations": 0},
        {"max_halvings": 1.5},
        {"stop_early": "yes"},
        {"diagnostics": True},
    ],
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        gradient_flow(NET, DATA, backend=REFERENCE, **wrong)


@pytest.mark.parametrize(
    ("net", "data", "cause"),
    [
        (NET.as_network(), DATA, "TwoLayerNet only"),
        (NET, DATA.x, "must be a Dataset"),
        (NET, synthetic(4, dim=3), "the network takes"),
    ],
)
def test_what_has_no_flow_is_refused(net, data, cause):
    with pytest.raises(InputError, match=cause):
        gradient_flow(net, data, backend=REFERENCE)


@pytest.mark.parametrize("shape", [(9000, 3), (3, 9000)])
def test_the_stable_step_of_bytes_is_that_of_their_values(shape):
    stored = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    expected = 8 / np.linalg.norm(stored / 255, 2) ** 2
    assert stable_step(Inputs(stored, 255), 0) == pytest.approx(expected, rel=1e-12)
