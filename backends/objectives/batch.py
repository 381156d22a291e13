"""What an objective is given: one batch, and what the network can do with it."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import count
from typing import TypeAlias

from ibpbench.backends.bounds.margins import cross_entropy, differences, point_margins
from ibpbench.backends.bounds.propagation import BOUNDS, Bound, Propagation
from ibpbench.backends.compute.batch_norm import clean_pass, folded
from ibpbench.backends.compute.forward import channels_last
from ibpbench.backends.compute.noise import uniform
from ibpbench.backends.compute.ops import Box, Ops
from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.head import with_logits
from ibpbench.backends.network.layers import Array, Shape, tracked
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.backends.objectives.attack import attack
from ibpbench.checks import positive, whole_number
from ibpbench.errors import InputError, require_known


class Batch:
    """One training step's examples, with the network at its present weights.

    Arrays are the framework's own, and gradients flow through every method but `attack`. Margins
    are logit[label] - logit[k] for each other class k, as (n, classes - 1). Batch norm has the
    statistics of the clean batch in every pass.

    Attributes:
        x: the examples, (n, *input_shape), after any crops and flips.
        y: their class indices, (n,). For a network with one output, the label +1 is class 0.
        eps: the radius at this step, as an array without axes.
        box: the corners (lower, upper) of the ε-boxes, cut to the recipe's `clip`.
        progress: how far the ramp has gone, from 0 to 1, as an array without axes.
        ramping: whether `progress` is below 1, as a Python bool that an `if` can test.
        ops: functions that are spelt alike on both frameworks, such as `ops.relu`.

    Members that are not named here or in the manual serve the built-in objectives, and may change.
    """

    def __init__(
        self,
        ops: Ops,
        graph: Graph,
        x: Array,
        y: Array,
        *,
        perturbation: Perturbation,
        progress: Array,
        ramping: bool,
        noise_key: Array,
    ) -> None:
        self.ops, self.x, self.y, self.eps = ops, x, y, perturbation.eps
        self.progress, self.ramping = progress, ramping
        self._perturbation, self._noise_key, self._streams = perturbation, noise_key, count(1)
        self.used_boxes: list[Box] = []  # those that were bounded or attacked
        graph = with_logits(graph, ops.concatenate)
        if graph.arrays(tracked):
            self.graph, logits, self.statistics = clean_pass(ops, graph, channels_last(ops, x))
            self.clean_margins = differences(ops, logits, y)
        else:
            self.graph, self.statistics = folded(graph), []

    @cached_property
    def box(self) -> Box:
        return self._perturbation.box(self.x)

    @cached_property
    def clean_margins(self) -> Array:
        """The margins at the examples themselves."""
        return self.margins_at(self.x)

    def margins_at(self, points: Array) -> Array:
        """The margins at `points`, which are shaped like `x`."""
        return point_margins(self.ops, self.graph, self._like_x("points", points), self.y)

    def margin_bounds(self, box: Box | None = None, bound: Bound = "ibp") -> Array:
        """Lower bounds on the margins over `box`, by default the ε-boxes, by IBP or CROWN-IBP."""
        if not (box is None or (isinstance(box, tuple | list) and len(box) == 2)):
            raise InputError("box must be one pair (lower, upper); name a bound as bound=...")
        require_known("bound", bound, BOUNDS)
        if box is None:
            self._note(self.box)
            return self.propagation.margins(self.y, bound)
        lower, upper = (self._like_x("a box's corners", corner) for corner in box)
        self._note((lower, upper))
        return Propagation(self.ops, self.graph, (lower, upper)).margins(self.y, bound)

    def attack(self, steps: int = 5, step_size: float = 0.4) -> Array:
        """The point of each ε-box with the greatest cross-entropy that PGD finds.

        PGD starts at a uniform point, and takes `steps` signed steps of `step_size` half-widths.
        """
        constant = self.graph.map_arrays(self.ops.stop_gradient)
        margins_at = partial(point_margins, self.ops, constant, labels=self.y)
        effort = whole_number("steps", steps), positive("step_size", step_size)
        self._note(self.box)
        return attack(self.ops, margins_at, self.box, self.noise(), *effort)

    def noise(self, shape: Shape | None = None) -> Array:
        """New values from the run's seed, uniform on [0, 1), and by default shaped like `x`."""
        shape = self.x.shape if shape is None else shape
        if not isinstance(shape, tuple | list):
            raise InputError(f"the shape of noise must be a tuple, such as (3,), not {shape!r}")
        return uniform(self.ops, self._noise_key, next(self._streams), shape)

    def losses(self, margins: Array) -> Array:
        """(n,): each example's cross-entropy, log(1 + Σ_k exp(-margin_k))."""
        if len(shape := tuple(getattr(margins, "shape", ()))) != 2:
            given = f"of shape {shape}" if shape else f"a {type(margins).__name__}"
            raise InputError(f"a loss is taken of margins, (n, classes - 1), and not {given}")
        return cross_entropy(self.ops, margins)

    def loss(self, margins: Array) -> Array:
        """The mean of `losses` over the batch."""
        return self.losses(margins).mean()

    @cached_property
    def propagation(self) -> Propagation:
        """IBP on the ε-boxes, which the objective and the penalties share."""
        return Propagation(self.ops, self.graph, self.box)

    def _note(self, box: Box) -> None:
        if not any(used[0] is box[0] and used[1] is box[1] for used in self.used_boxes):
            self.used_boxes.append(box)

    def _like_x(self, name: str, array: Array) -> Array:
        if (shape := tuple(getattr(array, "shape", ()))) != tuple(self.x.shape):
            raise InputError(f"{name} must be shaped like x, {tuple(self.x.shape)}, not {shape}")
        return array


# A batch → the loss to minimise, as an array without axes.
Objective: TypeAlias = Callable[[Batch], Array]


def boxes_used_by(
    objective: Objective,
    ops: Ops,
    boxes: Perturbation,
    graph: Graph,
    x: Array,
    y: Array,
    eps: Array,
) -> list[Box]:
    """The boxes that `objective` bounds or attacks after the ramp; the ε-boxes if there are none.

    Batch norm has its stored statistics, as in any evaluation.
    """
    zero = 0 * eps
    after_ramp = {"progress": zero + 1, "ramping": False, "noise_key": zero}
    batch = Batch(ops, folded(graph), x, y, perturbation=boxes.at(eps), **after_ramp)
    objective(batch)
    used = batch.used_boxes or [batch.box]
    return [(ops.stop_gradient(lower), ops.stop_gradient(upper)) for lower, upper in used]
