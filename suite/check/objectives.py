"""Training steps by each objective, as a backend takes them and as their definitions give them."""

from dataclasses import dataclass, fields
from functools import cache, cached_property
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.backend import Backend
from ibpbench.backends.compute.optimizers import Optimizer
from ibpbench.backends.execution.steps import Steps
from ibpbench.backends.network.graph import Selector
from ibpbench.backends.network.layers import held, trained
from ibpbench.backends.network.networks import Net
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.backends.objectives.augmentation import Augmentation
from ibpbench.backends.objectives.loss import Loss
from ibpbench.backends.objectives.methods import METHODS, PGD, SABR, TAPS, CrownIBP, Method
from ibpbench.backends.trainer import Trainer
from ibpbench.suite.check import problems
from ibpbench.suite.check.definitions import defined_loss
from ibpbench.suite.check.differences import differences
from ibpbench.suite.check.problems import Problem

_NOISE_KEY = 12345


def _varied(method: type[Method]) -> Method:
    """No weight is 1/2, which would hide a swap of x and 1 - x. Attacks take one step."""
    weights, numbers = cycle((0.3, 0.7, 0.6)), [f for f in fields(method) if f.type in (int, float)]
    return method(**{f.name: 1 if f.type is int else next(weights) for f in numbers})


VARIED_METHODS = {name: _varied(method) for name, method in METHODS.items()}
# The settings that those leave at rest, each with the ramp's progress at which it acts.
OPTIONS = {
    "restarts and decay": (Loss(PGD(steps=4, restarts=2, decay=0.3)), 0.4),
    "loss fusion": (Loss(CrownIBP(loss_fusion=True), class_weights=(0.5, 2.0, 1.5)), 0.4),
    "shi on the small box": (Loss(SABR(steps=1, shi_on_small_box=True), shi=0.5), 0.4),
    "a split at a layer": (Loss(TAPS(split="relu1", steps=1, restarts=2)), 1.0),
}


@dataclass(frozen=True)
class SingleStep:
    """One step of SGD at rate 1 on the whole `problem`, when the ramp has made this `progress`."""

    problem: Problem
    loss: Loss
    progress: float = 0.4

    def taken(self, backend: Backend) -> NDArray[Any]:
        """The weights before the step minus those after it, which is the backend's gradient."""
        p, one = self.problem, np.ones(1)
        steps = Steps(p.eps * one, one, 0 * one, progress=self.progress, noise_key=_NOISE_KEY)
        return _flat(p.net, trained) - _flat(_after(p, self.loss, steps, backend), trained)

    def defined(self, reference: Backend) -> NDArray[Any]:
        """The gradient by central differences of the loss's definition. It needs no backend."""
        return self._gradient

    @cached_property
    def _gradient(self) -> NDArray[Any]:
        loss_of = defined_loss(self.problem, self.loss, self.progress, _NOISE_KEY)
        return differences(self.problem, loss_of)


@cache
def single_steps() -> dict[str, SingleStep]:
    """Each objective and option, and then the penalties on a network with batch norm."""
    cnn, residual = problems.tiny_cnn().first(8), problems.residual().first(8)
    steps = {
        f"{name} step": SingleStep(cnn, Loss(method), 1.0 if isinstance(method, TAPS) else 0.4)
        for name, method in VARIED_METHODS.items()  # within the ramp, TAPS is IBP
    }
    steps |= {f"step with {name}": SingleStep(cnn, *step) for name, step in OPTIONS.items()}
    penalised = Loss(l1=0.01, weight_decay=0.1, shi=0.5)
    return steps | {"step with penalties": SingleStep(residual, penalised)}


def augmented_epoch(p: Problem, backend: Backend) -> NDArray[Any]:
    """Every array of the network, with batch norm's statistics, after three batches of 8."""
    loss = Loss(augmentation=Augmentation(p.net.input_shape, crop=2, flip=True))
    progress, lr = np.array([0.2, 0.5, 0.8]), np.full(3, 0.1)
    steps = Steps(p.eps * progress, lr, np.zeros(3), np.arange(24), 8, progress, np.arange(3))
    return _flat(_after(p, loss, steps, backend), held)


def _after(p: Problem, loss: Loss, steps: Steps, backend: Backend) -> Net | None:
    """The network after `steps`; None if it is not finite."""
    trainer = Trainer(
        backend, p.net, p.x, p.y, Optimizer(), loss=loss, perturbation=Perturbation(clip=p.clip)
    )
    trainer.advance(steps)
    return trainer.network()


def _flat(net: Net | None, select: Selector) -> NDArray[Any]:
    """NaN, which matches nothing, if there is no network."""
    if net is None:
        return np.array(np.nan)
    return np.concatenate([array.ravel() for array in net.as_network().graph.arrays(select)])
