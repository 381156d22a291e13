"""A network's bounds on a framework's own arrays, for a loss that the user writes."""

from collections.abc import Callable, Sequence
from typing import Any

from ibpbench.backends.inputs import check_example_shape, check_label_shape, check_labels
from ibpbench.backends.layered import LayeredModel
from ibpbench.backends.layers import Array
from ibpbench.backends.networks import Net
from ibpbench.errors import InputError


class Differentiable:
    """A network as functions of a framework's own arrays, which that framework can differentiate.

    `params` holds copies of the network's `parameters` on the device. Each function takes such a
    list first. Examples and the corners of boxes are (n, d) or (n, *input_shape).
    """

    def __init__(self, net: Net, model: LayeredModel) -> None:
        self._net, self._model = net, model
        self.params = model.params

    def outputs(self, params: Sequence[Array], x: Array) -> Array:
        """(n, outputs): the plain forward pass."""
        return self._call(self._model.kernels.outputs, params, self._shaped(x, "x"))

    def bounds(self, params: Sequence[Array], lower: Array, upper: Array) -> tuple[Array, Array]:
        """The IBP bounds on the outputs, each (n, outputs)."""
        return self._call(self._model.kernels.bounds, params, *self._box(lower, upper))

    def margins(self, params: Sequence[Array], lower: Array, upper: Array, y: Array) -> Array:
        """(n, rivals): the margin against each other class. `y` is as in `Backend.margins`."""
        box = self._box(lower, upper)
        return self._call(self._model.kernels.margins, params, *box, self._labels(y, len(lower)))

    def _shaped(self, x: Array, name: str) -> Array:
        check_example_shape(self._net, tuple(x.shape), name)
        return self._model.shaped(x)

    def _box(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        box = self._shaped(lower, "lower"), self._shaped(upper, "upper")
        if len(lower) != len(upper):
            raise InputError(f"lower has {len(lower)} examples, but upper has {len(upper)}")
        return box

    def _labels(self, y: Array, count: int) -> Array:
        runtime = self._model.runtime
        try:
            values = runtime.get(y)
        except (TypeError, RuntimeError):  # how JAX and torch say that `y` is being traced
            check_label_shape(tuple(y.shape), count)
            return (y < 0) * 1 if self._net.outputs == 1 else y
        with runtime.scope():
            return runtime.put(check_labels(self._net, values, count))

    def _call(self, kernel: Callable[..., Any], params: Sequence[Array], *arrays: Array) -> Any:
        layers = self._model.fixed.filled(params, self._model.statistics)
        with self._model.runtime.scope():
            return kernel(layers, *arrays)
