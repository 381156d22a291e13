"""What an objective is given: one batch, and what the network can do with it."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import count
from typing import TypeAlias

from ibpbench.backends.bounds.margins import cross_entropy, differences
from ibpbench.backends.bounds.propagation import BOUNDS, Bound, Propagation
from ibpbench.backends.compute.batch_norm import clean_pass, folded
from ibpbench.backends.compute.forward import channels_first, channels_last, forward
from ibpbench.backends.compute.noise import uniform
from ibpbench.backends.compute.ops import Box, Elementwise, Ops
from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.head import with_logits
from ibpbench.backends.network.layers import Array, Shape, tracked, trained
from ibpbench.backends.network.perturbation import UNCLIPPED, Perturbation
from ibpbench.backends.objectives.attack import attack_loss, step_sizes, worst_point
from ibpbench.backends.objectives.layer_names import layer_index
from ibpbench.checks import positive, whole_number
from ibpbench.errors import InputError, require_known


class Batch:
    """One training step's examples, with the network at its present weights.

    Arrays are the framework's own, and gradients flow through every method but `attack`. Margins
    are logit[label] - logit[k] for each other class k, as (n, classes - 1). Batch norm has the
    statistics of the clean batch in every pass. A layer is named by its kind and its count from
    the input, such as "relu2".

    Attributes:
        x: the examples, (n, *input_shape), after any crops and flips.
        y: their class indices, (n,). For a network with one output, the label +1 is class 0.
        eps: the radius at this step, or the largest of the features', as an array without axes.
        box: the corners (lower, upper) of the ε-boxes, cut to the recipe's `clip`. In the ℓ2 norm
            it is refused, and each method that defaults to the ε-boxes takes the balls.
        progress: how far the ramp has gone, from 0 to 1, as an array without axes.
        ramping: whether `progress` is below 1, as a Python bool that an `if` can test.
        parameters: the trained arrays, in the order of the network's `parameters`.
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
        frozen: Graph | None = None,
        training: bool = True,
    ) -> None:
        """`frozen` is a second network. Unless `training`, batch norm has its stored statistics."""
        self.ops, self.x, self.y, self.eps = ops, x, y, perturbation.eps
        self.progress, self.ramping = progress, ramping
        self._perturbation, self._noise_key, self._streams = perturbation, noise_key, count(1)
        self._frozen, self.parameters = frozen, graph.arrays(trained)
        self.used_boxes: list[Box] = []  # those that were bounded or attacked
        self.class_weights: tuple[float, ...] = ()
        self.regularised: Propagation | None = None  # for Shi's penalty, if not `propagation`
        self.unfolded = graph = with_logits(graph, ops.concatenate)
        if training and graph.arrays(tracked):
            self.graph, self.logits, self.statistics = clean_pass(ops, graph, channels_last(ops, x))
        else:
            self.graph, self.statistics = folded(graph), []

    @cached_property
    def box(self) -> Box:
        return self.box_at(self.eps)

    def box_at(self, eps: Array) -> Box:
        """The boxes of another radius around the examples, cut to the recipe's `clip`."""
        if self._perturbation.is_ball:
            raise InputError("the objective reads the ε-boxes, which the norm 2 does not have")
        return self._perturbation.at(eps).box(self.x)

    @cached_property
    def _corners(self) -> Box:
        """The ε-boxes, or those around the balls."""
        return self._perturbation.box(self.x) if self._perturbation.is_ball else self.box

    @cached_property
    def logits(self) -> Array:
        """(n, classes) at the examples themselves. A single output f stands for (f, 0)."""
        return self.logits_at(self.x)

    def logits_at(self, points: Array) -> Array:
        """The logits at `points`, which are shaped like `x`."""
        return self._output(self.graph, points)

    @cached_property
    def clean_margins(self) -> Array:
        """The margins at the examples themselves."""
        return differences(self.ops, self.logits, self.y)

    def margins_at(self, points: Array) -> Array:
        """The margins at `points`, which are shaped like `x`."""
        return differences(self.ops, self.logits_at(points), self.y)

    def margin_bounds(self, box: Box | None = None, bound: Bound = "ibp") -> Array:
        """Lower bounds on the margins over `box`, by default the ε-boxes, by IBP or CROWN-IBP."""
        propagation = self.propagated(box)
        require_known("bound", bound, BOUNDS)
        return propagation.margins(self.y, bound)

    def values(self, layer: str, points: Array | None = None) -> Array:
        """The output of `layer` at `x` or at `points`, (n, *shape) with the channels first."""
        upstream = self.graph.before(layer_index(self.unfolded, layer) + 1)
        return self._output(upstream, self.x if points is None else points)

    def bounds(self, layer: str, box: Box | None = None) -> Box:
        """IBP's lower and upper bounds on `values(layer)` over `box`, by default the ε-boxes."""
        index, propagation = layer_index(self.unfolded, layer), self.propagated(box)
        if index == self.graph.last:
            return propagation.output_bounds("ibp")
        lower, upper = propagation.boxes[index]
        return channels_first(self.ops, lower), channels_first(self.ops, upper)

    def attack(
        self,
        steps: int = 5,
        step_size: float = 0.4,
        *,
        restarts: int = 1,
        decay: float = 1.0,
        box: Box | None = None,
        loss: Elementwise | None = None,
    ) -> Array:
        """The point of each `box` with the greatest `loss` that PGD finds in `restarts` runs.

        Each run starts at a uniform point, and takes `steps` signed steps of `step_size`
        half-widths, of which the last 30% are multiplied by `decay`. `loss` maps points to one
        value each. By default, the cross-entropy is maximised over the ε-boxes.
        """
        kind = self._perturbation if box is None else UNCLIPPED
        ops, box = self.ops, self._noted(box)
        constant = self.graph.map_arrays(ops.stop_gradient)
        loss = loss or attack_loss(
            ops, lambda x: differences(ops, self._output(constant, x), self.y)
        )
        effort = whole_number("steps", steps), positive("step_size", step_size)
        starts = (self.noise() for _ in range(whole_number("restarts", restarts)))
        sizes, known = step_sizes(*effort, positive("decay", decay)), len(self.used_boxes)
        points = worst_point(ops, partial(_one_each, loss), box, starts, sizes, kind)
        del self.used_boxes[known:]  # any that `loss` made have no meaning outside the attack
        return points

    @cached_property
    def frozen(self) -> "Batch":
        """The same batch for the objective's `frozen_network`, with its stored statistics."""
        if self._frozen is None:
            raise InputError("batch.frozen needs an objective with the attribute frozen_network")
        other = Batch(
            self.ops,
            self._frozen,
            self.x,
            self.y,
            perturbation=self._perturbation,
            progress=self.progress,
            ramping=self.ramping,
            noise_key=self._noise_key,
            training=False,
        )
        other._streams, other.class_weights = self._streams, self.class_weights
        return other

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
        """The `mean` of `losses`."""
        return self.mean(self.losses(margins))

    def mean(self, losses: Array) -> Array:
        """The mean of one loss for each example, (n,), times any weight of the example's class."""
        if self.class_weights:
            weights = enumerate(self.class_weights)
            losses = losses * sum(w * self.ops.cast(self.y == k, losses) for k, w in weights)
        return losses.mean()

    @cached_property
    def propagation(self) -> Propagation:
        """IBP on the ε-boxes, which the objective and the penalties share."""
        return self._ibp(self._corners, ball=self._perturbation.is_ball)

    def propagated(self, box: Box | None, relu_shrink: float = 1.0) -> Propagation:
        """IBP on `box`, or on the ε-boxes if that is None."""
        corners = self._noted(self.box if box is None and relu_shrink != 1 else box)
        return (
            self.propagation
            if box is None and relu_shrink == 1
            else self._ibp(corners, relu_shrink)
        )

    def _ibp(self, box: Box, relu_shrink: float = 1.0, *, ball: bool = False) -> Propagation:
        corners = self._as_input(box[0]), self._as_input(box[1])
        return Propagation(self.ops, self.graph, corners, relu_shrink, ball=ball)

    def _output(self, graph: Graph, points: Array) -> Array:
        first = channels_last(self.ops, self._as_input(self._like_x("points", points)))
        return channels_first(self.ops, forward(self.ops, graph, first))

    def _as_input(self, points: Array) -> Array:
        """A frozen network may take images where the trained one takes vectors, or the reverse."""
        return points.reshape(len(points), *self.graph.input_shape)

    def _noted(self, box: Box | None) -> Box:
        """`box`, checked, or else the ε-boxes. It is added to `used_boxes`."""
        box = self._corners if box is None else box
        if not (isinstance(box, tuple | list) and len(box) == 2):
            raise InputError("box must be one pair (lower, upper); name a bound as bound=...")
        lower, upper = (self._like_x("a box's corners", corner) for corner in box)
        if not any(used[0] is lower and used[1] is upper for used in self.used_boxes):
            self.used_boxes.append((lower, upper))
        return lower, upper

    def _like_x(self, name: str, array: Array) -> Array:
        if (shape := tuple(getattr(array, "shape", ()))) != tuple(self.x.shape):
            raise InputError(f"{name} must be shaped like x, {tuple(self.x.shape)}, not {shape}")
        return array


def _one_each(loss: Elementwise, points: Array) -> Array:
    each = loss(points)
    if (shape := tuple(getattr(each, "shape", ()))) != (len(points),):
        raise InputError(
            f"an attack's loss must be ({len(points)},), as batch.losses is, not {shape}"
        )
    return each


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
    frozen: Graph | None = None,
) -> list[Box]:
    """The boxes that `objective` bounds or attacks after the ramp; the ε-boxes if there are none.

    Batch norm has its stored statistics, as in any evaluation.
    """
    zero = 0 * eps
    after_ramp = {"progress": zero + 1, "ramping": False, "noise_key": zero, "training": False}
    batch = Batch(ops, graph, x, y, perturbation=boxes.at(eps), frozen=frozen, **after_ramp)
    objective(batch)
    used = batch.used_boxes or [batch.box]
    return [(ops.stop_gradient(lower), ops.stop_gradient(upper)) for lower, upper in used]
