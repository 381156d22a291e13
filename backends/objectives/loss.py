"""The whole loss of a training step: an objective, the clean loss beside it, and penalties."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self, TypeAlias

import numpy as np

from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.head import with_head
from ibpbench.backends.network.layers import Array
from ibpbench.backends.network.networks import Net
from ibpbench.backends.objectives.augmentation import Augmentation
from ibpbench.backends.objectives.batch import Batch, Objective
from ibpbench.backends.objectives.methods import IBP, CrownIBP, Method
from ibpbench.backends.objectives.penalties import penalised_weights, shi_penalty
from ibpbench.errors import InputError

Criterion: TypeAlias = Literal["ibp", "crown-ibp", "attack"]

_LEAST_RADIUS_FOR_SHI = 1e-6  # as in Shi et al.'s code


@dataclass(frozen=True)
class Loss:
    """The loss that a training step minimises, on a batch after any `augmentation`:

        κ clean + (1 - κ) objective + l1 Σ|W| + weight_decay ΣW² / 2 + shi (1 - progress) R

    W runs over `penalised_weights`, R is `shi_penalty`, and `progress` is that of the ε ramp.
    Any `class_weights` multiply each example's term in the clean loss and in the objective.
    """

    objective: Objective = field(default_factory=IBP)
    l1: float = 0.0
    weight_decay: float = 0.0
    shi: float = 0.0
    augmentation: Augmentation | None = None
    bf16: bool = False  # whether the network's products are in bfloat16
    class_weights: tuple[float, ...] | None = None

    @property
    def criterion(self) -> Criterion:
        """Which margins tell whether training is succeeding: a bound's, or an attack's.

        IBP and CROWN-IBP are judged by the bound that they train on after the ramp. Every other
        objective gives networks that IBP may be unable to certify, however robust they are, so an
        attack judges those.
        """
        if isinstance(self.objective, CrownIBP):
            return "crown-ibp" if self.objective.beta_end else "ibp"
        return "ibp" if self.objective == IBP() else "attack"

    @property
    def is_separable(self) -> bool:
        """Whether it is a mean over examples and draws no noise, so a batch can be split."""
        return isinstance(self.objective, IBP | CrownIBP) and not (self.shi or self.augmentation)

    @property
    def follows_the_ramp(self) -> bool:
        """Whether steps during the ε ramp and after it may differ, and so are compiled apart."""
        return self.objective != IBP() or self.shi > 0

    @property
    def is_users_own(self) -> bool:
        """Whether the objective is the user's code, of which nothing is known until it is run."""
        return not isinstance(self.objective, Method)

    def may_use_linear_bounds(self, *, ramping: bool = True) -> bool:
        """Whether a step takes CROWN-IBP's bounds, or runs the user's own code, which could."""
        if isinstance(self.objective, CrownIBP):
            return ramping or self.objective.beta_end > 0
        return self.is_users_own

    def frozen_graph(self, net: Net) -> Graph | None:
        """The objective's `frozen_network`, if it has one, checked against the trained `net`."""
        frozen = getattr(self.objective, "frozen_network", None)
        if frozen is None:
            return None
        ours, theirs = (
            f"{math.prod(each.input_shape)} inputs and {max(2, each.outputs)} classes"
            + (f" {each.classes}" if net.classes and frozen.classes else "")
            for each in (net, frozen)
        )
        if ours != theirs:
            raise InputError(f"the frozen_network has {theirs}, but the trained one has {ours}")
        return with_head(frozen.as_network().graph)

    def with_tuned(self, values: Sequence[Array]) -> Self:
        """The loss with these arrays in its objective. See `Method.without_tuned`."""
        if isinstance(self.objective, Method):
            return replace(self, objective=self.objective.with_tuned(values))
        return self

    def radius(self, eps: Array, ramping: bool) -> Array:
        """The ε of a step. Shi's penalty sets a floor, as its ratios are rounding noise near 0."""
        return eps.clip(min=_LEAST_RADIUS_FOR_SHI) if self.shi and ramping else eps

    def __call__(self, batch: Batch, graph: Graph, robust: bool, kappa: Array | None) -> Array:
        """The loss of `batch`, as an array without axes.

        The weight penalties are taken on `graph`, in which no batch norm is folded. `robust` is
        false if ε is 0, and `kappa` is None if the clean loss has no part.
        """
        if self.class_weights and len(self.class_weights) != batch.graph.outputs:
            given, classes = len(self.class_weights), batch.graph.outputs
            raise InputError(f"class_weights must have {classes} values, one a class, not {given}")
        batch.class_weights = self.class_weights or ()
        if robust or self.is_users_own:
            loss = _checked(self.objective(batch))
        else:
            loss = batch.loss(batch.clean_margins)
        if kappa is not None:
            loss = kappa * batch.loss(batch.clean_margins) + (1 - kappa) * loss
        weights = penalised_weights(graph)
        if self.l1:
            loss = loss + self.l1 * sum(batch.ops.abs(weight).sum() for weight in weights)
        if self.weight_decay:
            loss = loss + self.weight_decay / 2 * sum((weight * weight).sum() for weight in weights)
        if self.shi and batch.ramping:
            loss = loss + self.shi * (1 - batch.progress) * shi_penalty(batch)
        return loss


PLAIN_IBP = Loss()  # the only loss that the two-layer network has closed forms for


def _checked(loss: Array) -> Array:
    shape = getattr(loss, "shape", None)
    if shape != () or isinstance(loss, np.generic | np.ndarray):  # NumPy's carry no gradient
        given = type(loss).__name__ if not shape else f"an array of shape {tuple(shape)}"
        raise InputError(f"an objective must return one loss, as batch.loss does, not {given}")
    return loss
