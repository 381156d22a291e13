"""One training step of a general network, on any framework."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ibpbench.backends.compute.bfloat16 import with_bfloat16_products
from ibpbench.backends.compute.dropout import with_masks
from ibpbench.backends.compute.ops import Ops
from ibpbench.backends.compute.optimizers import State
from ibpbench.backends.execution.footprint import values_per_example
from ibpbench.backends.execution.interface import Examples, Settings, StepKind
from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.layers import Array, tracked, trained
from ibpbench.backends.network.networks import Net
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.backends.objectives.batch import Batch
from ibpbench.backends.objectives.loss import Loss

_SMALLEST_SHARE = 64
_WORTH_FUSING = 2**25  # values in a step: fewer would not pay back a minute of compiling


def is_worth_fusing(net: Net, loss: Loss, batch_size: int) -> bool:
    """Whether to fuse steps of this size. That changes their rounding, so no clock has a say."""
    return loss.bf16 and batch_size * values_per_example(net.as_network()) >= _WORTH_FUSING


class Fixed(NamedTuple):
    """What a step reads and never changes."""

    graph: Graph  # with placeholders for the trained arrays and the tracked statistics
    levels: Array = None  # (256,): what each byte stands for, if the examples are stored as bytes
    frozen: Graph | None = None  # the objective's second network
    tuned: tuple[Array, ...] = ()  # see `Method.without_tuned`

    def filled(self, params: Sequence[Array], statistics: Sequence[Array]) -> Graph:
        """The graph with these trained arrays and tracked statistics."""
        return self.graph.with_arrays(trained, params).with_arrays(tracked, statistics)

    def floats(self, ops: Ops, x: Array) -> Array:
        """Stored examples as floats. A lookup table is exact where a device's division is not."""
        return x if self.levels is None else self.levels[ops.cast(x, ops.arange(1, x))]


@dataclass(frozen=True)
class LayeredStep:
    """A `Step` that compares by value, so that runs of one kind share a compilation.

    A batch of more than `block_size` examples is processed in blocks, with their gradients
    accumulated, if that cannot change the result. Batch norm and most objectives depend on the
    whole batch, and so rule it out. On the same condition, a smaller batch is divided into up to
    `shares` parts within one compiled computation, which lets the framework overlap them.
    """

    ops: Ops
    perturbation: Perturbation  # at radius 0, since each step has its own
    block_size: int
    shares: int
    kind: StepKind

    def __call__(self, state: State, fixed: Fixed, batch: Examples, settings: Settings) -> State:
        compile = self.ops.fuse if self.kind.fused else self.ops.compile
        if len(batch.y) <= self.block_size or not self._can_cut(state):
            return compile(LayeredStep._in_one_computation, 1, True)(
                self, state, fixed, batch, settings
            )
        # Compiling a batch of many blocks as a whole would compile each block anew.
        gradient = partial(compile(LayeredStep._gradient, 1, False), self)
        return self._in_blocks(self.block_size, gradient, state, fixed, batch, settings)

    def _can_cut(self, state: State) -> bool:
        return self.kind.loss.is_separable and not state.statistics

    def _in_one_computation(
        self, state: State, fixed: Fixed, batch: Examples, settings: Settings
    ) -> State:
        size = max(_SMALLEST_SHARE, math.ceil(len(batch.y) / self.shares))
        if size < len(batch.y) and self._can_cut(state):
            return self._in_blocks(size, self._gradient, state, fixed, batch, settings)
        places = self.ops.arange(len(batch.y), batch.y)
        statistics, grads = self._gradient(state, fixed, batch, places, settings)
        return self.kind.optimizer.update(state._replace(statistics=statistics), grads, settings.lr)

    def _in_blocks(
        self,
        size: int,
        gradient: Callable[..., tuple[list[Array], list[Array]]],
        state: State,
        fixed: Fixed,
        batch: Examples,
        settings: Settings,
    ) -> State:
        count, totals = len(batch.y), [0] * len(state.params)
        places = self.ops.arange(count, batch.y)
        for rows in blocks(count, size):
            _, grads = gradient(state, fixed, batch.block(rows), places[rows], settings)
            share = (rows.stop - rows.start) / count
            totals = [total + share * grad for total, grad in zip(totals, grads, strict=True)]
        return self.kind.optimizer.update(state, totals, settings.lr)

    def _gradient(
        self, state: State, fixed: Fixed, examples: Examples, places: Array, settings: Settings
    ) -> tuple[list[Array], list[Array]]:
        """The statistics to store after the step, and the gradient of the mean loss."""
        ops, kind, x = self.ops, self.kind, fixed.floats(self.ops, examples.x)
        ops = with_bfloat16_products(ops) if kind.loss.bf16 else ops
        eps, _, kappa, progress, noise_key = (ops.cast(value, x) for value in settings)
        kappa = kappa if kind.mixed else None
        whole_loss = kind.loss.with_tuned(fixed.tuned)
        if kind.loss.augmentation:
            x = kind.loss.augmentation(ops, x, noise_key)

        def loss(params: list[Array]) -> tuple[Array, list[Array]]:
            graph = with_masks(ops, fixed.filled(params, state.statistics), noise_key, places)
            batch = Batch(
                ops,
                graph,
                x,
                examples.y,
                perturbation=self.perturbation.at(kind.loss.radius(eps, kind.ramping)),
                progress=progress,
                ramping=kind.ramping,
                noise_key=noise_key,
                frozen=fixed.frozen,
            )
            return whole_loss(batch, graph, kind.robust, kappa), batch.statistics

        (_, statistics), grads = ops.value_and_grad(loss, state.params)
        return statistics, grads
