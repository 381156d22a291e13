"""One training step of a general network, on any framework."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ibpbench.backends.inputs import Clip
from ibpbench.backends.layer_tree import tracked, trained, with_arrays
from ibpbench.backends.layers import Array, Layers
from ibpbench.backends.memory import blocks
from ibpbench.backends.objectives.batch import Batch
from ibpbench.backends.ops import Ops
from ibpbench.backends.optimizers import State
from ibpbench.backends.seam import Examples, Settings, StepKind


class Fixed(NamedTuple):
    """What a step reads and never changes."""

    layers: Layers  # with placeholders for the trained arrays and the tracked statistics
    levels: Array = None  # (256,): what each byte stands for, if the examples are stored as bytes

    def filled(self, params: Sequence[Array], statistics: Sequence[Array]) -> Layers:
        """The layers with these trained arrays and tracked statistics."""
        return with_arrays(with_arrays(self.layers, trained, params), tracked, statistics)

    def floats(self, ops: Ops, x: Array) -> Array:
        """The values of stored examples. A table is exact where a device's division is not."""
        return x if self.levels is None else self.levels[ops.cast(x, ops.arange(1, x))]


@dataclass(frozen=True)
class LayeredStep:
    """A `Step` that compares by value, so that runs of one kind share a compilation.

    A batch of more than `block_size` examples is cut into blocks only where that cannot change the
    result. Batch norm and most objectives look at the whole batch, and so take it whole.
    """

    ops: Ops
    clip: Clip
    block_size: int
    kind: StepKind

    def __call__(self, state: State, fixed: Fixed, batch: Examples, settings: Settings) -> State:
        count, compile = len(batch.y), self.ops.compile
        if count <= self.block_size or not self.kind.loss.is_separable or state.statistics:
            return compile(LayeredStep._whole, 1, True)(self, state, fixed, batch, settings)
        # Compiling a batch of many blocks as a whole would compile each block anew.
        gradient, totals = compile(LayeredStep._gradient, 1, False), [0] * len(state.params)
        for rows in blocks(count, self.block_size):
            _, grads = gradient(self, state, fixed, batch.block(rows), settings)
            share = (rows.stop - rows.start) / count
            totals = [total + share * grad for total, grad in zip(totals, grads, strict=True)]
        return self.kind.optimizer.update(state, totals, settings.lr)

    def _whole(self, state: State, fixed: Fixed, batch: Examples, settings: Settings) -> State:
        statistics, grads = self._gradient(state, fixed, batch, settings)
        return self.kind.optimizer.update(state, grads, settings.lr)._replace(statistics=statistics)

    def _gradient(
        self, state: State, fixed: Fixed, examples: Examples, settings: Settings
    ) -> tuple[list[Array], list[Array]]:
        """The statistics to store after the step, and the gradient of the mean loss."""
        ops, kind, x = self.ops, self.kind, fixed.floats(self.ops, examples.x)
        eps, _, kappa, progress, noise_key = (ops.cast(value, x) for value in settings)
        kappa = kappa if kind.mixed else None
        if kind.loss.augmentation:
            x = kind.loss.augmentation(ops, x, noise_key)

        def loss(params: list[Array]) -> tuple[Array, list[Array]]:
            layers = fixed.filled(params, state.statistics)
            batch = Batch(
                ops,
                layers,
                x,
                examples.y,
                eps=kind.loss.radius(eps, kind.ramping),
                clip=self.clip,
                progress=progress,
                ramping=kind.ramping,
                noise_key=noise_key,
            )
            return kind.loss(batch, layers, kind.robust, kappa), batch.statistics

        (_, statistics), grads = ops.value_and_grad(loss, state.params)
        return statistics, grads
