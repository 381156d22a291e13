"""A general network on a device: blocking and training, around one framework's layer rules."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.gram import Block, symmetric_from_blocks
from ibpbench.backends.inputs import Clip, box_around
from ibpbench.backends.layer_tree import arrays_of, layer_arrays, trained, with_arrays
from ibpbench.backends.layers import Array, Dense, Layer
from ibpbench.backends.memory import blocks
from ibpbench.backends.networks import Network
from ibpbench.backends.optimizers import State
from ibpbench.backends.seam import Examples, Runtime, Settings, Step, StepKind

Layers: TypeAlias = tuple[Layer, ...]


class LayerKernels(Protocol):
    """One framework's computations on one block of examples, (n, *input_shape).

    `layers` holds device arrays and ends in a `Dense`. One output stands for the logits (f, 0).
    """

    def outputs(self, layers: Layers, x: Array) -> Array:
        """(n, outputs)."""

    def layer_bounds(self, layers: Layers, lower: Array, upper: Array) -> list[tuple[Array, Array]]:
        """The bounds on each layer's output, each (n, *shape)."""

    def bounds(self, layers: Layers, lower: Array, upper: Array) -> tuple[Array, Array]:
        """The last of `layer_bounds`."""

    def margins(self, layers: Layers, lower: Array, upper: Array, labels: Array) -> Array:
        """(n, classes - 1), with each difference of logits folded into the last layer."""

    def input_gradient(self, layers: Layers, x: Array, weights: Array) -> tuple[Array, Array]:
        """The outputs, and the gradient of Σ weights ∘ outputs with respect to `x`."""


class GradientKernels(LayerKernels, Protocol):
    """What a framework with automatic differentiation adds."""

    def loss_and_grad(
        self, layers: Layers, batch: Examples, box: tuple[Array, Array] | None, kappa: Any
    ) -> tuple[Array, list[Array]]:
        """Σ κ CE(x) + (1 - κ) CE(-margins on the box), and its gradient for the trained arrays.

        Without a box it is the clean loss alone, and without κ the IBP loss alone.
        """

    def margin_gradients(self, layers: Layers, lower: Array, upper: Array, labels: Array) -> Array:
        """(n, parameters): the gradient of each example's smallest margin."""

    def product(self, left: Array, right: Array) -> Array:
        """left rightᵀ."""

    def compiled(self, method: Callable[..., State]) -> Callable[..., State]:
        """A `Step`'s unbound `method` as one computation, where the framework gains by it."""


class LayeredModel:
    """The `Model` of a `Network`. No block holds more than the device's workspace."""

    def __init__(self, kernels: Any, runtime: Runtime, net: Network, clip: Clip) -> None:
        self.kernels: GradientKernels = kernels
        self.runtime, self._net, self._clip = runtime, net, clip
        layers = list(net.layers)
        if not isinstance(layers[-1], Dense):  # margins need a last layer to be folded into
            layers.append(Dense(np.eye(net.outputs), frozen=True))
        on_device = [
            replace(layer, **{name: runtime.put(a) for name, a in layer_arrays(layer).items()})
            for layer in layers
        ]
        self.params = arrays_of(on_device, trained)
        self.fixed = with_arrays(on_device, trained, [()] * len(self.params))  # () holds a place
        tiling = runtime.tiling(math.prod(net.input_shape))
        self._workspace = tiling.workspace // runtime.dtype.itemsize
        # Two bounds, a centre, a radius and their gradients, for every unit.
        per_example = 8 * sum(map(math.prod, net.shapes))
        self._block_size = max(1, self._workspace // per_example)
        self._evaluation_size = min(self._block_size, tiling.examples)

    @property
    def layers(self) -> Layers:
        """The layers with the present `params`."""
        return with_arrays(self.fixed, trained, self.params)

    def shaped(self, x: Array) -> Array:
        """Examples (n, d) as (n, *input_shape)."""
        return x.reshape(len(x), *self._net.input_shape)

    def to_device(self, arrays: Sequence[NDArray[Any]]) -> list[Array]:
        return [self.runtime.put(array) for array in arrays]

    def to_host(self, arrays: Sequence[Array]) -> tuple[NDArray[Any], ...]:
        return tuple(np.array(self.runtime.get(array), order="C") for array in arrays)

    def examples(self, x: NDArray[Any], labels: NDArray[np.int64]) -> Examples:
        return Examples(self.runtime.put(self.shaped(x)), self.runtime.put(labels))

    def bounds(self, lower: NDArray[Any], upper: NDArray[Any]) -> NDArray[Any]:
        parts = self._map(self.kernels.bounds, self.shaped(lower), self.shaped(upper))
        return np.concatenate([np.stack(self.to_host(part)) for part in parts], axis=1)

    def layer_bounds(
        self, lower: NDArray[Any], upper: NDArray[Any]
    ) -> Iterator[list[tuple[NDArray[Any], ...]]]:
        """For one block of boxes after another, the (lower, upper) of each layer's output."""
        for part in self._map(self.kernels.layer_bounds, self.shaped(lower), self.shaped(upper)):
            yield [self.to_host(box) for box in part[: len(self._net.layers)]]

    def box_margins(
        self, lower: NDArray[Any], upper: NDArray[Any], labels: NDArray[np.int64]
    ) -> NDArray[Any]:
        """(n, rivals): the margins over any n boxes, for class indices `labels`."""
        parts = self._map(self.kernels.margins, self.shaped(lower), self.shaped(upper), labels)
        return np.concatenate([self.runtime.get(part) for part in parts])

    def input_gradient(
        self, x: NDArray[Any], weights: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """The outputs (n, outputs), and the gradient of Σ weights ∘ outputs at `x` (n, d)."""
        parts = self._map(self.kernels.input_gradient, self.shaped(x), weights)
        outputs, gradient = map(np.concatenate, zip(*map(self.to_host, parts), strict=True))
        return outputs, gradient.reshape(x.shape)

    def margins(self, examples: Examples, radii: Sequence[float]) -> NDArray[Any]:
        layers, parts = self.layers, []
        for rows in blocks(len(examples.y), self._evaluation_size):
            x, labels = examples.block(rows)
            boxes = [box_around(x, eps, self._clip) for eps in radii]
            parts.append([self.kernels.margins(layers, *box, labels) for box in boxes])
        return np.concatenate([np.stack(self.to_host(part)) for part in parts], axis=1)

    def loss_and_grad(self, examples: Examples, eps: float) -> tuple[Array, list[Array]]:
        objective = _Objective(self.kernels, self._clip, self._block_size)
        return objective(self.layers, examples, eps, None)

    def gram(self, examples: Examples, eps: float) -> NDArray[Any]:
        layers, count = self.layers, len(examples.y)
        parameters = sum(array.size for array in self._net.parameters)
        # Two blocks of gradients are alive at a time, and making one takes as much again.
        size = max(1, min(self._block_size, self._workspace // (2 * parameters)))
        spans = blocks(count, size)

        def gradients(rows: slice) -> Array:
            x, labels = examples.block(rows)
            return self.kernels.margin_gradients(layers, *box_around(x, eps, self._clip), labels)

        def lower_triangle() -> Iterator[Block]:
            for index, rows in enumerate(spans):
                left = gradients(rows)
                for columns in spans[: index + 1]:
                    right = left if columns == rows else gradients(columns)
                    yield rows, columns, self.runtime.get(self.kernels.product(left, right))

        return symmetric_from_blocks(count, self.runtime.dtype, lower_triangle())

    def step(self, kind: StepKind) -> Step:
        objective = _Objective(self.kernels, self._clip, self._block_size)
        return _Step(objective, kind)

    def _map(self, kernel: Callable[..., Any], *arrays: NDArray[Any]) -> Iterator[Any]:
        for rows in blocks(len(arrays[0]), self._evaluation_size):
            with self.runtime.scope():
                result = kernel(self.layers, *(self.runtime.put(array[rows]) for array in arrays))
            yield result


@dataclass(frozen=True)
class _Objective:
    """The summed loss and its gradient, a block at a time. ε = None asks for the clean loss."""

    kernels: GradientKernels
    clip: Clip
    block_size: int

    def __call__(
        self, layers: Layers, examples: Examples, eps: Any, kappa: Any
    ) -> tuple[Array, list[Array]]:
        totals: list[Array] = []
        for rows in blocks(len(examples.y), self.block_size):
            batch = examples.block(rows)
            box = None if eps is None else box_around(batch.x, eps, self.clip)
            loss, grads = self.kernels.loss_and_grad(layers, batch, box, kappa)
            terms = [loss, *grads]
            totals = [a + b for a, b in zip(totals, terms, strict=True)] if totals else terms
        return totals[0], totals[1:]


@dataclass(frozen=True)
class _Step:
    """A `Step` that compares by value, so that runs of one kind share a compilation."""

    objective: _Objective
    kind: StepKind

    def __call__(self, state: State, fixed: Layers, batch: Examples, settings: Settings) -> State:
        # Compiling a batch of many blocks as a whole would compile each block anew.
        whole = len(batch.y) <= self.objective.block_size
        take = self.objective.kernels.compiled(_Step._take) if whole else _Step._take
        return take(self, state, fixed, batch, settings)

    def _take(self, state: State, fixed: Layers, batch: Examples, settings: Settings) -> State:
        eps = settings.eps if self.kind.robust else None
        kappa = settings.kappa if self.kind.mixed else None
        layers = with_arrays(fixed, trained, state.params)
        _, grads = self.objective(layers, batch, eps, kappa)
        return self.kind.optimizer.update(state, [g / len(batch.y) for g in grads], settings.lr)
