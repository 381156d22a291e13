"""A network's bounds on a framework's own arrays, for a loss that the user writes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ibpbench.backends.bounds.propagation import BOUNDS, Bound
from ibpbench.backends.compute.batch_norm import CleanPass
from ibpbench.backends.layered.kernels import Kernels
from ibpbench.backends.layered.model import LayeredModel
from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.inputs import (
    check_example_shape,
    check_label_shape,
    check_labels,
    require_logits,
)
from ibpbench.backends.network.layers import Array, BatchNorm, tracked
from ibpbench.backends.network.networks import Net, rebuilder
from ibpbench.errors import InputError, require_known


class Differentiable:
    """A network as functions of a framework's own arrays, which that framework can differentiate.

    `params` holds copies of the network's `parameters` on the device. Each function takes such a
    list first. Examples and the corners of boxes are (n, d) or (n, *input_shape). `bound` is
    "ibp" or "crown-ibp".

    Batch norm has its stored statistics, unless `training` is given. Then it has those of a batch,
    and gradients flow through them. That batch is `training` itself if it is an array of examples,
    and if it is True, the points or the centres of the boxes. `network` stores such statistics.
    """

    def __init__(self, net: Net, model: LayeredModel) -> None:
        self._net, self._model, self._ops = net, model, model.kernels.ops
        self.params = model.params

    def outputs(self, params: Sequence[Array], x: Array, *, training: Any = False) -> Array:
        """(n, outputs): the plain forward pass."""
        x = self._shaped(x, "x")
        return self._call(self._model.kernels.outputs, self._graph(params, training, x, x), x)

    def bounds(
        self,
        params: Sequence[Array],
        lower: Array,
        upper: Array,
        *,
        bound: Bound = "ibp",
        training: Any = False,
    ) -> tuple[Array, Array]:
        """Lower and upper bounds on the outputs, each (n, outputs)."""
        box = self._box(lower, upper)
        return self._call(self._kernels(bound).bounds, self._graph(params, training, *box), *box)

    def margins(
        self,
        params: Sequence[Array],
        lower: Array,
        upper: Array,
        y: Array,
        *,
        bound: Bound = "ibp",
        training: Any = False,
    ) -> Array:
        """(n, rivals): the margin against each other class. `y` is as in `Backend.margins`.

        A label that the network cannot have is refused. If `y` is being traced, as under `jax.jit`,
        its margins are NaN instead, and so is the gradient of any loss of them.
        """
        require_logits(self._net)
        box, (labels, faults) = self._box(lower, upper), self._labels(y, len(lower))
        graph = self._graph(params, training, *box)
        margins = self._call(self._kernels(bound).margins, graph, *box, labels)
        if faults is None:
            return margins
        return margins * self._ops.where(faults[:, None], math.nan, self._ops.cast(1.0, margins))

    def network(self, params: Sequence[Array], x: Array | None = None) -> Net:
        """The network with these weights, whose batch norms store the statistics of examples `x`.

        Without `x` they keep the stored ones, which is right only if `training` was never given.
        """
        graph, statistics = self._graph(params), self._model.statistics
        if x is not None:
            norms = ((n.index, n.layer) for n in graph.nodes if isinstance(n.layer, BatchNorm))
            graph = graph.with_layers({index: replace(k, momentum=1.0) for index, k in norms})
            statistics = self._clean_pass(graph, x).statistics
        weights = list(map(self._ops.stop_gradient, params))
        return rebuilder(self._net)(self._model.to_host(weights), self._model.to_host(statistics))

    def filled(self, params: Sequence[Array]) -> Graph:
        """The graph with these weights and the stored statistics, from which every bound starts."""
        return self._model.fixed.filled(params, self._model.statistics)

    def _kernels(self, bound: Bound) -> Kernels:
        require_known("bound", bound, BOUNDS)
        return replace(self._model.kernels, bound=bound)

    def _graph(self, params: Sequence[Array], training: Any = False, *box: Array) -> Graph:
        graph = self.filled(params)
        if training is False or not graph.arrays(tracked):
            return graph
        return self._clean_pass(
            graph, (box[0] + box[1]) / 2 if training is True else training
        ).graph

    def _clean_pass(self, graph: Graph, x: Array) -> CleanPass:
        x = self._shaped(x, "the batch")
        if len(x) < 2:
            raise InputError("batch norm needs the statistics of at least two examples")
        return self._call(self._model.kernels.clean_pass, graph, x)

    def _shaped(self, x: Array, name: str) -> Array:
        check_example_shape(self._net, tuple(x.shape), name)
        return self._model.shaped(x)

    def _box(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        box = self._shaped(lower, "lower"), self._shaped(upper, "upper")
        if len(lower) != len(upper):
            raise InputError(f"lower has {len(lower)} examples, but upper has {len(upper)}")
        return box

    def _labels(self, y: Array, count: int) -> tuple[Array, Array | None]:
        """The class indices (n,), and if `y` could not be checked, a mask of the wrong ones."""
        runtime, outputs = self._model.runtime, self._net.outputs
        try:
            values = runtime.get(y)
        except (TypeError, RuntimeError):  # how JAX and torch say that `y` is being traced
            check_label_shape(tuple(y.shape), count)
            classes = (1 - y) / 2 if outputs == 1 else y
            labels = self._ops.cast(classes, self._ops.arange(1, y)).clip(0, max(1, outputs - 1))
            return labels, labels != classes
        with runtime.scope():
            return runtime.put(check_labels(self._net, values, count)), None

    def _call(self, kernel: Callable[..., Any], graph: Graph, *arrays: Array) -> Any:
        with self._model.runtime.scope():
            return kernel(graph, *arrays)
