"""The built-in training objectives. Each maps a `Batch` to its mean loss.

The cross-entropy of the margins m is log(1 + Σ_k exp(-m_k)). An attack takes `steps` steps of PGD,
each of `step_size` times the box's half-width.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from ibpbench.backends.network.layers import Array
from ibpbench.backends.objectives.batch import Batch
from ibpbench.backends.objectives.latent import classifier_start, latent_margins
from ibpbench.checks import fraction, non_negative, positive, whole_number


def _setting(default: float, check: Callable[[str, object], Any]) -> Any:
    """A field with its own check, so that a subclass may give the name another meaning."""
    return field(default=default, metadata={"check": check})


@dataclass(frozen=True)
class Method(ABC):
    """A built-in objective. At ε = 0 each is the clean loss, so training computes only that."""

    name: ClassVar[str]

    def __post_init__(self) -> None:
        for spec in fields(self):
            if check := spec.metadata.get("check"):
                object.__setattr__(self, spec.name, check(spec.name, getattr(self, spec.name)))

    @abstractmethod
    def __call__(self, batch: Batch) -> Array:
        """The mean loss of `batch`."""


@dataclass(frozen=True)
class IBP(Method):
    """The cross-entropy of IBP's margin bounds (Gowal et al., 2018; Mirman et al., 2018)."""

    name = "ibp"

    def __call__(self, batch: Batch) -> Array:
        return batch.loss(batch.margin_bounds())


@dataclass(frozen=True, kw_only=True)
class PGD(Method):
    """Adversarial training: the cross-entropy at PGD's adversarial example (Madry et al., 2018)."""

    name = "pgd"
    steps: int = _setting(5, whole_number)
    step_size: float = _setting(0.4, positive)

    def __call__(self, batch: Batch) -> Array:
        return batch.loss(batch.margins_at(batch.attack(self.steps, self.step_size)))


@dataclass(frozen=True, kw_only=True)
class CrownIBP(Method):
    """The cross-entropy of a mix of CROWN-IBP's and IBP's margin bounds (Zhang et al., 2020).

    The margins are β m_CROWN-IBP + (1 - β) m_IBP, where β falls from 1 to `beta_end` along the
    ramp.
    """

    name = "crown-ibp"
    beta_end: float = _setting(0.0, fraction)

    def __call__(self, batch: Batch) -> Array:
        margins = batch.margin_bounds()
        if batch.ramping or self.beta_end:
            beta = 1 - batch.progress * (1 - self.beta_end)
            margins = beta * batch.margin_bounds(bound="crown-ibp") + (1 - beta) * margins
        return batch.loss(margins)


@dataclass(frozen=True, kw_only=True)
class SABR(Method):
    """The IBP loss on a small box round PGD's adversarial example (Müller et al., 2023).

    That box is `shrink` times as wide as the ε-box, and is moved so that it lies inside it.
    """

    name = "sabr"
    shrink: float = _setting(0.6, fraction)
    steps: int = _setting(5, whole_number)
    step_size: float = _setting(0.4, positive)

    def __call__(self, batch: Batch) -> Array:
        lower, upper = batch.box
        radius = (upper - lower) * (self.shrink / 2)
        centre = batch.attack(self.steps, self.step_size).clip(lower + radius, upper - radius)
        return batch.loss(batch.margin_bounds((centre - radius, centre + radius)))


@dataclass(frozen=True, kw_only=True)
class MtlIBP(Method):
    """(1 - `alpha`) times PGD's loss, plus `alpha` times IBP's (De Palma et al., 2024).

    By default the attack is one step, which reaches a corner of the ε-box.
    """

    name = "mtl-ibp"
    alpha: float = _setting(0.5, fraction)
    steps: int = _setting(1, whole_number)
    step_size: float = _setting(2.0, positive)

    def __call__(self, batch: Batch) -> Array:
        adversarial = PGD(steps=self.steps, step_size=self.step_size)(batch)
        return (1 - self.alpha) * adversarial + self.alpha * IBP()(batch)


@dataclass(frozen=True, kw_only=True)
class TAPS(Method):
    """The IBP loss times the loss of PGD in a hidden layer's IBP box (Mao et al., 2023).

    PGD attacks the last `dense_layers` dense layers. Its point passes gradient to a face of the
    hidden box if it lies within `connector` times the box's width of that face. The gradient
    through PGD's loss is multiplied by `gradient_scale`. During the ramp the loss is IBP's alone.
    """

    name = "taps"
    dense_layers: int = _setting(2, whole_number)
    connector: float = _setting(0.5, positive)
    gradient_scale: float = _setting(4.0, non_negative)
    steps: int = _setting(5, whole_number)
    step_size: float = _setting(0.4, positive)

    def __call__(self, batch: Batch) -> Array:
        split = classifier_start(batch.graph, self.dense_layers)  # first, to be refused early
        if batch.ramping:
            return IBP()(batch)
        effort = self.steps, self.step_size
        loss = batch.loss(latent_margins(batch, split, self.connector, *effort))
        value = batch.ops.stop_gradient(loss)
        return (value + self.gradient_scale * (loss - value)) * IBP()(batch)


METHODS: dict[str, type[Method]] = {m.name: m for m in (IBP, PGD, CrownIBP, SABR, MtlIBP, TAPS)}
