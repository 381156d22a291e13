"""The built-in training objectives. Each maps a `Batch` to its mean loss.

The cross-entropy of the margins m is log(1 + Σ_k exp(-m_k)). The settings `steps`, `step_size`,
`restarts` and `decay` are those of `Batch.attack`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

from ibpbench.backends.compute.ops import Box
from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.layers import Array
from ibpbench.backends.objectives.attack import step_sizes
from ibpbench.backends.objectives.batch import Batch
from ibpbench.backends.objectives.fusion import fused_losses
from ibpbench.backends.objectives.latent import classifier_after, classifier_start, latent_margins
from ibpbench.checks import fraction, non_negative, positive, require_type, switch, whole_number
from ibpbench.errors import InputError

_LEAST_LOSS = 1e-12  # a loss can round to 0, where its powers have no gradient


def _setting(default: Any, check: Callable[[str, object], Any], *, added: bool = False) -> Any:
    """A field with its own check, so that a subclass may give the name another meaning.

    Runs were stored before an `added` one, so a run's key leaves out its default.
    """
    return field(default=default, metadata={"check": check, "added": added})


def _layer_name(name: str, value: object) -> object:
    require_type(name, value, str | None, 'the name of a layer, such as "relu3"')
    return value


@dataclass(frozen=True)
class Method(ABC):
    """A built-in objective. At ε = 0 each is the clean loss, so training computes only that."""

    name: ClassVar[str]
    ranges: ClassVar[Mapping[str, str]] = {}  # what a sweep's trials vary, unless it is given

    def __post_init__(self) -> None:
        for spec in fields(self):
            if check := spec.metadata.get("check"):
                object.__setattr__(self, spec.name, check(spec.name, getattr(self, spec.name)))

    @classmethod
    def added_defaults(cls) -> dict[str, Any]:
        """The settings that a stored run may leave out, with the values that they then have."""
        return {spec.name: spec.default for spec in fields(cls) if spec.metadata.get("added")}

    def without_tuned(self) -> tuple[Self, list[float]]:
        """A copy with 1 for each setting in `ranges` that is not 0, and their real values.

        A step takes those as arrays, so that the trials of a method share one compilation.
        """
        tuned = self._tuned()
        return replace(self, **dict.fromkeys(tuned, 1.0)), [getattr(self, name) for name in tuned]

    def with_tuned(self, values: Sequence[Array]) -> Self:
        """Undo `without_tuned`, given the values as arrays without axes."""
        filled = copy.copy(self)
        vars(filled).update(zip(self._tuned(), values, strict=True))
        return filled

    def _tuned(self) -> list[str]:
        return [name for name in self.ranges if getattr(self, name)]

    @property
    def needs_boxes(self) -> bool:
        """Whether it shrinks or widens the ε-boxes, and so is not defined for ℓ2 balls."""
        scales = (getattr(self, name, 1) for name in ("relu_shrink", "attack_scale"))
        return hasattr(self, "shrink") or any(scale != 1 for scale in scales)

    @abstractmethod
    def __call__(self, batch: Batch) -> Array:
        """The mean loss of `batch`."""


@dataclass(frozen=True, kw_only=True)
class Attacking(Method):
    """An objective that runs PGD."""

    steps: int = _setting(5, whole_number)
    step_size: float = _setting(0.4, positive)
    restarts: int = _setting(1, whole_number, added=True)
    decay: float = _setting(1.0, positive, added=True)

    def _attack(self, batch: Batch, box: Box | None = None) -> Array:
        effort = self.steps, self.step_size
        return batch.attack(*effort, restarts=self.restarts, decay=self.decay, box=box)


@dataclass(frozen=True)
class IBP(Method):
    """The cross-entropy of IBP's margin bounds (Gowal et al., 2018; Mirman et al., 2018)."""

    name = "ibp"

    def __call__(self, batch: Batch) -> Array:
        return batch.loss(batch.margin_bounds())


@dataclass(frozen=True, kw_only=True)
class PGD(Attacking):
    """Adversarial training: the cross-entropy at PGD's adversarial example (Madry et al., 2018)."""

    name = "pgd"

    def __call__(self, batch: Batch) -> Array:
        return batch.loss(batch.margins_at(self._attack(batch)))


@dataclass(frozen=True, kw_only=True)
class CrownIBP(Method):
    """The cross-entropy of a mix of CROWN-IBP's and IBP's margin bounds (Zhang et al., 2020).

    The margins are β m_CROWN-IBP + (1 - β) m_IBP, where β falls from 1 to `beta_end` along the
    ramp. With `loss_fusion` (Xu et al., 2020), the bounds that are mixed are on Σ_k exp(-m_k),
    which takes one backward row in place of one for each class.
    """

    name = "crown-ibp"
    ranges: ClassVar = {"beta_end": "0..1"}
    beta_end: float = _setting(0.0, fraction)
    loss_fusion: bool = _setting(False, switch, added=True)

    def __call__(self, batch: Batch) -> Array:
        ends_at_zero = isinstance(self.beta_end, float) and not self.beta_end  # no array is 0
        if ends_at_zero and not batch.ramping:
            return IBP()(batch)
        beta = 1 - batch.progress * (1 - self.beta_end)
        if self.loss_fusion:
            return batch.mean(fused_losses(batch, beta))
        interval = batch.margin_bounds()
        return batch.loss(beta * batch.margin_bounds(bound="crown-ibp") + (1 - beta) * interval)


@dataclass(frozen=True, kw_only=True)
class SABR(Attacking):
    """The IBP loss on a small box round PGD's adversarial example (Müller et al., 2023).

    That box is `shrink` times as wide as the ε-box, and is moved so that it lies inside it. The
    upper bound of each unstable ReLU is multiplied by `relu_shrink`. With `shi_on_small_box`, Shi's
    regularisers read these bounds, which spares them a pass over the ε-box.
    """

    name = "sabr"
    ranges: ClassVar = {"shrink": "0.05..1"}
    shrink: float = _setting(0.6, fraction)
    relu_shrink: float = _setting(1.0, fraction, added=True)
    shi_on_small_box: bool = _setting(False, switch, added=True)

    def __call__(self, batch: Batch) -> Array:
        box = _small_box(batch, self._attack(batch), self.shrink)
        propagation = batch.propagated(box, self.relu_shrink)
        if self.shi_on_small_box:
            batch.regularised = propagation
        return batch.loss(propagation.margins(batch.y, "ibp"))


@dataclass(frozen=True, kw_only=True)
class Expressive(Attacking):
    """A loss from PGD's at `alpha` = 0 to IBP's at 1 (De Palma et al., 2024).

    The attack's box has the radius `attack_scale` ε. By default one step reaches a corner of it.
    """

    alpha: float = _setting(0.5, fraction)
    steps: int = _setting(1, whole_number)
    step_size: float = _setting(2.0, positive)
    attack_scale: float = _setting(1.0, positive, added=True)

    def _attacked_margins(self, batch: Batch) -> Array:
        box = None if self.attack_scale == 1 else batch.box_at(self.attack_scale * batch.eps)
        return batch.margins_at(self._attack(batch, box))


@dataclass(frozen=True, kw_only=True)
class MtlIBP(Expressive):
    """(1 - `alpha`) times PGD's loss, plus `alpha` times IBP's. See `Expressive`."""

    name = "mtl-ibp"
    ranges: ClassVar = {"alpha": "0.002..1:log"}

    def __call__(self, batch: Batch) -> Array:
        adversarial = batch.loss(self._attacked_margins(batch))
        return (1 - self.alpha) * adversarial + self.alpha * IBP()(batch)


@dataclass(frozen=True, kw_only=True)
class CCIBP(Expressive):
    """The cross-entropy of (1 - `alpha`) PGD's margins + `alpha` IBP's. See `Expressive`."""

    name = "cc-ibp"
    ranges: ClassVar = {"alpha": "0.002..1:log"}

    def __call__(self, batch: Batch) -> Array:
        attacked = self._attacked_margins(batch)
        return batch.loss((1 - self.alpha) * attacked + self.alpha * batch.margin_bounds())


@dataclass(frozen=True, kw_only=True)
class ExpIBP(Expressive):
    """PGD's mean loss to the power 1 - `alpha`, times IBP's to `alpha`. See `Expressive`."""

    name = "exp-ibp"
    ranges: ClassVar = {"alpha": "0.02..1"}

    def __call__(self, batch: Batch) -> Array:
        adversarial = batch.loss(self._attacked_margins(batch)).clip(min=_LEAST_LOSS)
        return adversarial ** (1 - self.alpha) * IBP()(batch).clip(min=_LEAST_LOSS) ** self.alpha


@dataclass(frozen=True, kw_only=True)
class TAPS(Attacking):
    """The IBP loss times the loss of PGD in a hidden layer's IBP box (Mao et al., 2023).

    PGD attacks the last `dense_layers` dense layers, or else all that follows the layer `split`,
    such as "relu3". Its point passes gradient to a face of the hidden box if it lies within
    `connector` times the box's width of that face. The gradient through PGD's loss is multiplied
    by `gradient_scale`. During the ramp the loss is IBP's alone. `relu_shrink` is as in `SABR`, and
    holds for Shi's regularisers too.
    """

    name = "taps"
    ranges: ClassVar = {"gradient_scale": "0.5..16:log"}
    dense_layers: int = _setting(2, whole_number)
    split: str | None = _setting(None, _layer_name, added=True)
    connector: float = _setting(0.5, positive)
    gradient_scale: float = _setting(4.0, non_negative)
    relu_shrink: float = _setting(1.0, fraction, added=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split is not None and self.dense_layers != TAPS.dense_layers:
            raise InputError(f"{self.name} takes split or dense_layers, and not both")

    def first_attacked(self, graph: Graph) -> int:
        """The index of the first node that PGD attacks in `graph`, which is not folded."""
        if self.split is None:
            return classifier_start(graph, self.dense_layers)
        return classifier_after(graph, self.split)

    def __call__(self, batch: Batch) -> Array:
        first = self.first_attacked(batch.unfolded)  # now, to be refused early
        propagation = batch.regularised = batch.propagated(self._box(batch), self.relu_shrink)
        factor = 1 if batch.ramping else self._factor(batch, first, propagation.boxes[first - 1])
        return factor * batch.loss(propagation.margins(batch.y, "ibp"))

    def _factor(self, batch: Batch, first: int, hidden: Box) -> Array:
        effort = self.restarts, step_sizes(self.steps, self.step_size, self.decay)
        loss = batch.loss(latent_margins(batch, first, hidden, self.connector, *effort))
        value = batch.ops.stop_gradient(loss)
        return value + self.gradient_scale * (loss - value)

    def _box(self, batch: Batch) -> Box | None:
        """The box that IBP starts from, if it is not the ε-box."""
        return None


@dataclass(frozen=True, kw_only=True)
class STAPS(TAPS):
    """`TAPS` on the small box of `SABR`, which Shi's regularisers read too (Mao et al., 2023).

    The attack that places that box has the same `steps` and `restarts` as the one in the hidden
    box, but a constant `input_step_size`.
    """

    name = "staps"
    ranges: ClassVar = {**TAPS.ranges, **SABR.ranges}
    shrink: float = _setting(0.6, fraction)
    input_step_size: float = _setting(0.4, positive)

    def _box(self, batch: Batch) -> Box:
        point = batch.attack(self.steps, self.input_step_size, restarts=self.restarts)
        return _small_box(batch, point, self.shrink)


def _small_box(batch: Batch, point: Array, shrink: float) -> Box:
    lower, upper = batch.box
    radius = (upper - lower) * (shrink / 2)
    centre = point.clip(lower + radius, upper - radius)
    return centre - radius, centre + radius


METHODS: dict[str, type[Method]] = {
    method.name: method for method in (IBP, PGD, CrownIBP, SABR, MtlIBP, CCIBP, ExpIBP, TAPS, STAPS)
}
