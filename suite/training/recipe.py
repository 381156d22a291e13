"""The settings of training by steps. Flags, experiment files and a run's key derive from them."""

from dataclasses import dataclass, field
from typing import Any

from ibpbench.backends.inputs import check_clip
from ibpbench.backends.optimizers import Optimizer
from ibpbench.checks import non_negative, positive, whole_number
from ibpbench.errors import InputError, require_known


def setting(default: Any, meaning: str, choices: tuple[str, ...] | None = None) -> Any:
    """A dataclass field that carries its own line of help."""
    return field(default=default, metadata={"help": meaning, "choices": choices})


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. By default: plain SGD on each batch's mean loss, at a fixed ε.

    Training spends `warmup` epochs at ε = 0. Over the next `ramp` epochs, step by step, ε rises to
    `train_eps` and the weight of the clean loss goes from `kappa` to `kappa_end`.
    """

    eps: float = setting(0.0, "the radius to certify; 0 is standard training")
    epochs: int = setting(70, "passes over the training set")
    batch_size: int | None = setting(128, "examples in a step; none for all of them")
    lr: float = setting(10.0, "the learning rate, on a batch's mean loss")
    ramp: float = setting(0.0, "epochs over which the radius rises from 0")
    seed: int = setting(0, "the seed of the order of the batches")
    eval_every: int = setting(1, "epochs between evaluations")
    clip: tuple[float, float] | None = setting(None, "the range to which each box is cut")
    train_eps: float | None = setting(None, "the radius to train at, if not eps")
    warmup: float = setting(0.0, "epochs of standard training before the ramp")
    ramp_shape: str = setting("linear", "how the radius rises", ("linear", "smooth"))
    kappa: float = setting(0.0, "the weight of the clean loss when the ramp starts")
    kappa_end: float = setting(0.0, "the weight of the clean loss when the ramp ends")
    optimizer: str = setting("sgd", "the update rule", ("sgd", "adam"))
    momentum: float = setting(0.0, "SGD's momentum")
    lr_decay: str = setting("none", "how the learning rate falls", ("none", "cosine", "step"))
    grad_clip: float | None = setting(None, "the largest norm of a step's gradient")
    stop_early: bool = setting(False, "stop at the first evaluation that certifies every example")
    tf32: bool = setting(False, "train with a GPU's TF32 products; evaluation never uses them")
    plain: bool = setting(False, "train on a GPU without graphs or custom kernels")

    def __post_init__(self) -> None:
        # Numbers are stored in one type, so that lr=10 and lr=10.0 are the same recipe.
        for name, value in self._checked().items():
            object.__setattr__(self, name, value)
        for name, spec in self.__dataclass_fields__.items():
            if spec.metadata["choices"]:
                require_known(name, getattr(self, name), spec.metadata["choices"])
            if spec.type is bool and not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be true or false, not {getattr(self, name)!r}")
        if max(self.kappa, self.kappa_end) > 1:
            raise InputError("kappa and kappa_end are weights, and must lie between 0 and 1")
        if self.momentum >= 1:
            raise InputError(f"momentum must be below 1, not {self.momentum:g}")
        if self.momentum and self.optimizer != "sgd":
            raise InputError("momentum belongs to SGD: leave it at 0 with Adam, which has its own")

    def _checked(self) -> dict[str, Any]:
        checks: dict[str, Any] = {
            **dict.fromkeys(["eps", "ramp", "warmup", "kappa", "kappa_end"], non_negative),
            "momentum": non_negative,
            "epochs": whole_number,
            "eval_every": whole_number,
            "lr": positive,
        }
        optional = {"batch_size": whole_number, "train_eps": non_negative, "grad_clip": positive}
        checks |= {name: c for name, c in optional.items() if getattr(self, name) is not None}
        values = {name: check(name, getattr(self, name)) for name, check in checks.items()}
        seed = whole_number("seed", self.seed, minimum=0)
        return values | {"seed": seed, "clip": check_clip(self.clip)}


def optimizer_of(recipe: Recipe) -> Optimizer:
    """The update rule that `recipe` asks for."""
    return Optimizer(recipe.optimizer, recipe.momentum, recipe.grad_clip)  # type: ignore[arg-type]
