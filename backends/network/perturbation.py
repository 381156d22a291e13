"""The set of inputs around an example on which a network must keep its answer."""

from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

from ibpbench.checks import finite_array, non_negative
from ibpbench.errors import InputError

Clip: TypeAlias = tuple[float, float] | None


@dataclass(frozen=True)
class Perturbation:
    """The ℓ∞ box of radius `eps` around each example, cut to the range `clip` if there is one.

    Its methods take any framework's arrays. Within a training step, `eps` is such an array too.
    """

    eps: Any = 0.0
    clip: Clip = None

    @classmethod
    def checked(cls, eps: Any, clip: Any = None) -> Self:
        """The perturbation that a user's `eps` and `clip` stand for."""
        return cls(non_negative("eps", eps) + 0.0, check_clip(clip))  # -0.0 is 0.0

    def at(self, eps: Any) -> Self:
        """The same kind of perturbation, at another radius."""
        return replace(self, eps=eps)

    def box(self, x: Any) -> tuple[Any, Any]:
        """The lower and upper corners around the examples `x`, rounded as usual."""
        lower, upper = x - self.eps, x + self.eps
        if self.clip is None:
            return lower, upper
        return lower.clip(*self.clip), upper.clip(*self.clip)

    def require_inside(self, x: Any) -> None:
        """Refuse examples `x` that lie outside the clip range."""
        if self.clip is not None and (x.min() < self.clip[0] or x.max() > self.clip[1]):
            raise InputError(
                f"the data run from {x.min():g} to {x.max():g}, outside the clip range "
                f"[{self.clip[0]:g}, {self.clip[1]:g}]: rescale the data or change clip"
            )


UNCLIPPED = Perturbation()


def check_clip(clip: Any) -> Clip:
    """`clip` as None or a pair (low, high)."""
    if clip is None:
        return None
    ends = finite_array("clip", clip)
    if ends.shape != (2,) or ends[0] >= ends[1]:
        raise InputError(f"clip must be a pair (low, high) with low < high, not {clip!r}")
    return float(ends[0]), float(ends[1])
