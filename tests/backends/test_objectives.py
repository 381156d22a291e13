"""Each objective and penalty against its definition, which `ibpbench check` ships."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.backends.objectives import IBP, PGD, SABR, STAPS, TAPS, CrownIBP, ExpIBP, MtlIBP
from ibpbench.backends.objectives.loss import Loss
from ibpbench.backends.objectives.methods import METHODS
from ibpbench.suite.check import problems
from ibpbench.suite.check.definitions import defined_loss
from ibpbench.suite.check.differences import differences
from ibpbench.suite.check.objectives import OPTIONS, VARIED_METHODS, SingleStep
from ibpbench.suite.training.loop import RunInProgress
from ibpbench.suite.training.schedule import epoch_steps
from tests.backends.cases import assert_close
from tests.backends.objective_cases import DATA, EPS, X, Y, flat, small_cnn, state_of
from tests.rehearsal import rehearsal


@dataclass
class OwnMtlIBP:
    """An objective of the user's own. Like most such classes, it cannot be hashed."""

    alpha: float = 0.3

    def __call__(self, batch):
        attacked = batch.loss(batch.margins_at(batch.attack(1, 2.0)))
        return (1 - self.alpha) * attacked + self.alpha * batch.loss(batch.margin_bounds())


TORCH, NUMPY = ib.get_backend("torch", dtype="float64"), ib.get_backend("numpy")
PENALTIES = {"l1": 0.003, "weight_decay": 0.02, "shi": 0.5}
# The loss, and the ramp's progress.
STEPS = {
    **{name: (Loss(method), 1.0) for name, method in VARIED_METHODS.items()},
    **OPTIONS,
    "class weights": (Loss(ExpIBP(), class_weights=(0.2, 3, 1)), 1.0),
    "staps in the ramp, with shi": (Loss(STAPS(steps=1, relu_shrink=0.7), shi=0.5), 0.4),
    "taps that decays": (Loss(TAPS(steps=4, decay=0.3)), 1.0),
    "crown-ibp in the ramp": (Loss(CrownIBP()), 0.4),
    "taps in the ramp": (Loss(TAPS()), 0.4),
    "taps through two layers": (Loss(TAPS(steps=2)), 1.0),
    "pgd that overshoots": (Loss(PGD(steps=4, step_size=2)), 1.0),
    **{name: (Loss(**{name: weight}), 0.4) for name, weight in PENALTIES.items()},
}
# One kind of step, since JAX takes seconds to compile each.
STEADY = ib.Recipe(eps=EPS, clip=(0, 1), epochs=2, batch_size=6, lr=0.01, momentum=0.5)
RAMPING = replace(STEADY, ramp=3, kappa=0.4, **PENALTIES)


def problem(net, rows=slice(None), eps=EPS):
    return problems.Problem("small CNN", net, DATA.x[rows], Y[rows], eps, (0, 1))


def defined_run(net, recipe):
    """The weights after SGD with momentum, on gradients of the definition by differences."""
    objective, velocity = Loss(recipe.objective), 0
    whole = replace(objective, **{name: getattr(recipe, name) for name in PENALTIES})
    for epoch in range(recipe.epochs):
        drawn = epoch_steps(recipe, epoch, len(X))
        batches = np.split(drawn.order, range(recipe.batch_size, len(X), recipe.batch_size))
        for index, (rows, key) in enumerate(zip(batches, drawn.noise_key, strict=True)):
            progress = np.clip((epoch + index / len(batches) - recipe.warmup) / recipe.ramp, 0, 1)
            p = problem(net, rows, max(EPS * progress, 1e-6))
            total, robust, clean = (
                differences(q, defined_loss(q, loss, progress, key))
                for q, loss in [(p, whole), (p, objective), (problem(net, rows, 0.0), Loss())]
            )
            kappa = recipe.kappa * (1 - progress)
            velocity = recipe.momentum * velocity + total + kappa * (clean - robust)
            moves = np.split(recipe.lr * velocity, np.cumsum([w.size for w in net.parameters]))
            net = net.with_parameters(
                [w - move.reshape(w.shape) for w, move in zip(net.parameters, moves, strict=False)]
            )
    return flat(net.parameters)


def assert_runs_as_torchs_cpu_does_and_resumes(backend, recipe):
    unbroken = RunInProgress(small_cnn(), DATA, recipe, backend=backend)
    checkpoints = [unbroken.checkpoint() for _ in unbroken.epochs()]
    end = state_of(unbroken.result().net)
    assert_close(end, state_of(ib.train(small_cnn(), DATA, recipe, backend=TORCH).net), 1e-10)
    resumed = RunInProgress(checkpoints[0], DATA, recipe, backend=backend)
    assert list(resumed.epochs()) == [2]
    np.testing.assert_equal(state_of(resumed.result().net), end)


@pytest.mark.parametrize("batch_norm", [True, False])
@pytest.mark.parametrize("name", STEPS)
def test_a_step_follows_the_gradient_of_the_definition(name, batch_norm):
    step = SingleStep(problem(small_cnn(batch_norm)), *STEPS[name])
    assert_close(step.taken(TORCH), step.defined(NUMPY), 1e-7)


def test_taps_finds_its_hidden_box_behind_a_residual_block():
    loss = Loss(TAPS(dense_layers=1, steps=1))
    step = SingleStep(problems.residual().first(4), loss, progress=1.0)
    assert_close(step.taken(TORCH), step.defined(NUMPY), 1e-7)


def test_a_whole_run_follows_the_definition():
    """Batches of 7 and 5. The warm-up ends within the first epoch, and the ramp in the second."""
    recipe = replace(RAMPING, objective=MtlIBP(alpha=0.2), batch_size=7, warmup=0.3, ramp=1.1)
    net = small_cnn()
    start, run = flat(net.parameters), ib.train(net, DATA, recipe, backend=TORCH)
    assert_close(flat(run.net.parameters) - start, defined_run(net, recipe) - start, 1e-5)


@pytest.mark.parametrize("objective", [*VARIED_METHODS.values(), OwnMtlIBP()], ids=repr)
def test_a_run_through_torchs_graphs(objective):
    with rehearsal():
        backend = ib.get_backend("torch", "cuda", "float64")
        recipe = replace(RAMPING, objective=objective, ramp=1)
        assert_runs_as_torchs_cpu_does_and_resumes(backend, recipe)


@pytest.mark.parametrize("name", METHODS)
def test_a_run_on_jax(name):
    recipe = {"ibp": RAMPING, "crown-ibp": replace(STEADY, ramp=3)}.get(name, STEADY)
    recipe = replace(recipe, objective=VARIED_METHODS[name])
    assert_runs_as_torchs_cpu_does_and_resumes(ib.get_backend("jax", dtype="float64"), recipe)


def test_the_trials_of_a_method_share_one_trace_on_jax_but_not_their_settings(monkeypatch):
    traces, call = [], MtlIBP.__call__
    monkeypatch.setattr(MtlIBP, "__call__", lambda *given: traces.append(1) or call(*given))

    def trained(objective, backend):
        recipe = replace(STEADY, objective=objective, momentum=0.4)  # a step of no other test
        return state_of(ib.train(small_cnn(), DATA, recipe, backend=backend).net)

    alphas, jax = (0.2, 0.7), ib.get_backend("jax", dtype="float64")
    for alpha in alphas:
        assert_close(trained(MtlIBP(alpha=alpha), jax), trained(OwnMtlIBP(alpha), TORCH), 1e-10)
    assert len(traces) == 1


def test_shis_penalty_in_the_warm_up_is_not_rounding_noise():
    recipe, net = replace(STEADY, epochs=1, batch_size=None, warmup=1, shi=0.5), small_cnn()
    p = problem(net, eps=1e-6)
    expected = recipe.lr * differences(p, defined_loss(p, Loss(shi=0.5), 0.0, 0))
    run = ib.train(net, DATA, recipe, backend=ib.get_backend("torch", dtype="float32"))
    assert_close(flat(net.parameters) - flat(run.net.parameters), expected, 1e-2)


def test_ones_own_objective_is_called_in_the_warm_up_too():
    def doubled(batch):
        return 2 * batch.loss(batch.clean_margins)

    net, warm_up = small_cnn(), replace(STEADY, warmup=2)
    recipes = replace(warm_up, objective=doubled), replace(warm_up, lr=2 * warm_up.lr)
    assert_close(*(state_of(ib.train(net, DATA, r, backend=TORCH).net) for r in recipes), 1e-12)


def test_ones_own_objective_trains_as_the_built_in_one_does_on_a_gpu(rehearsed):
    own = ib.train(small_cnn(), DATA, replace(STEADY, objective=OwnMtlIBP()), backend=rehearsed)
    run = ib.train(small_cnn(), DATA, replace(STEADY, objective=MtlIBP(alpha=0.3)), backend=TORCH)
    assert_close(state_of(own.net), state_of(run.net), 1e-10)
    assert_close(own.history["own_loss"], run.history["own_loss"], 1e-10)


ONE_STEP = replace(STEADY, epochs=1, batch_size=None, class_weights=(0.2, 3, 1))


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": TAPS(split="relu1", steps=4, restarts=2, decay=0.3)},
        {"objective": CrownIBP(beta_end=0.5, loss_fusion=True)},
        {"objective": SABR(steps=1, shi_on_small_box=True), "shi": 0.5, "ramp": 1},
    ],
)
def test_the_objectives_options_act_alike_on_a_gpu(rehearsed, settings):
    recipe = replace(ONE_STEP, **settings)
    found, expected = (ib.train(small_cnn(), DATA, recipe, backend=b) for b in (rehearsed, TORCH))
    assert found.fallback is None
    assert_close(state_of(found.net), state_of(expected.net), 1e-10)


def test_a_subclass_may_reuse_a_name_and_keeps_the_checks_that_it_inherits():
    @dataclass(frozen=True)
    class Scaled(IBP):
        alpha: float = 2.0

    @dataclass(frozen=True, kw_only=True)
    class Weighted(PGD):
        shrink: str = "much"

    assert (Scaled().alpha, Weighted().shrink) == (2, "much")
    with pytest.raises(ib.InputError, match="steps"):
        Weighted(steps=0)
