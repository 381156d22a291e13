"""General networks in JAX: an affine layer maps a centre c to W c + b, a radius r to |W| r.

Between layers an image is (n, height, width, channels), which XLA's convolutions prefer.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from operator import itemgetter
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax

from ibpbench.backends.inputs import Clip
from ibpbench.backends.jax.products import convolution, product
from ibpbench.backends.layer_tree import arrays_of, trained, with_arrays
from ibpbench.backends.layered import LayeredModel, Layers
from ibpbench.backends.layers import AvgPool, Conv, Dense, Flatten, Layer, MaxPool, Normalize, ReLU
from ibpbench.backends.memory import blocks
from ibpbench.backends.networks import Network
from ibpbench.backends.optimizers import State
from ibpbench.backends.seam import Examples, Runtime

for _kind in get_args(Layer):  # so that layers can be the arguments of compiled functions
    _static = [field.name for field in fields(_kind) if field.name not in _kind.array_names]
    jax.tree_util.register_dataclass(_kind, _kind.array_names, _static)

_kernel = partial(jax.jit, static_argnames="self")

# On the CPU, XLA overlaps the convolutions of a batch's shares, whose images then fit in the cache.
_CPU_SHARES, _SMALLEST_SHARE = 4, 64


def load(runtime: Runtime, net: Network, clip: Clip) -> LayeredModel:
    """The `Model` of `net`."""
    convolves_on_cpu = runtime.device == "cpu" and any(isinstance(k, Conv) for k in net.layers)
    return LayeredModel(Kernels(_CPU_SHARES if convolves_on_cpu else 1), runtime, net, clip)


@dataclass(frozen=True)
class Kernels:
    """See `layered.GradientKernels`. A gradient is summed over up to `shares` of its batch."""

    shares: int

    @_kernel
    def outputs(self, layers: Layers, x: Array) -> Array:
        x = _channels_last(x)
        for layer in layers:
            x = _apply(layer, x)
        return x

    @_kernel
    def layer_bounds(self, layers: Layers, lower: Array, upper: Array) -> list[tuple[Array, Array]]:
        boxes = [(_channels_last(lower), _channels_last(upper))]
        for layer in layers:
            boxes.append(_propagate(layer, *boxes[-1]))
        return [(_channels_first(low), _channels_first(high)) for low, high in boxes[1:]]

    @_kernel
    def bounds(self, layers: Layers, lower: Array, upper: Array) -> tuple[Array, Array]:
        return self.layer_bounds(layers, lower, upper)[-1] if layers else (lower, upper)

    @_kernel
    def margins(self, layers: Layers, lower: Array, upper: Array, labels: Array) -> Array:
        by_class = self._class_margins(layers, lower, upper, labels)
        rivals = jnp.arange(by_class.shape[1] - 1)[None]
        return jnp.where(rivals < labels[:, None], by_class[:, :-1], by_class[:, 1:])

    @_kernel
    def input_gradient(self, layers: Layers, x: Array, weights: Array) -> tuple[Array, Array]:
        outputs, pull_back = jax.vjp(partial(self.outputs, layers), x)
        return outputs, pull_back(weights)[0]

    @_kernel
    def loss_and_grad(
        self, layers: Layers, batch: Examples, box: tuple[Array, Array] | None, kappa: Any
    ) -> tuple[Array, list[Array]]:
        count = len(batch.y)
        spans = blocks(count, max(_SMALLEST_SHARE, math.ceil(count / self.shares)))

        def loss(params: list[Array]) -> Array:
            trial = with_arrays(layers, trained, params)
            shares = [jax.tree.map(itemgetter(rows), (batch, box)) for rows in spans]
            losses = [self._loss(trial, part, its_box, kappa) for part, its_box in shares]
            return jnp.stack(losses).sum()

        return jax.value_and_grad(loss)(arrays_of(layers, trained))

    @_kernel
    def margin_gradients(self, layers: Layers, lower: Array, upper: Array, labels: Array) -> Array:
        def least_margin(params: list[Array], *example: Array) -> Array:
            batch = (array[None] for array in example)
            margins = self.margins(with_arrays(layers, trained, params), *batch)[0]
            return margins[margins.argmin()]  # min() would share the gradient among ties

        per_example = jax.vmap(jax.grad(least_margin), in_axes=(None, 0, 0, 0))
        grads = per_example(arrays_of(layers, trained), lower, upper, labels)
        return jnp.concatenate([grad.reshape(len(labels), -1) for grad in grads], axis=1)

    def product(self, left: Array, right: Array) -> Array:
        return product(left, right)

    def compiled(self, method: Callable[..., State]) -> Callable[..., State]:
        return _compiled(method)

    def _loss(
        self, layers: Layers, batch: Examples, box: tuple[Array, Array] | None, kappa: Any
    ) -> Array:
        logits = self.outputs((*layers[:-1], _logit_layer(layers[-1])), batch.x)
        clean = _cross_entropy(logits, batch.y)  # XLA drops it where it is not used
        if box is None:
            return clean
        robust = _cross_entropy(-self._class_margins(layers, *box, batch.y), batch.y)
        return robust if kappa is None else kappa * clean + (1 - kappa) * robust

    def _class_margins(self, layers: Layers, lower: Array, upper: Array, labels: Array) -> Array:
        """(n, classes): lower bounds on logit[label] - logit[k], and 0 for k = label."""
        lower, upper = self.bounds(layers[:-1], lower, upper)
        head = _logit_layer(layers[-1])
        logits, radius = _apply(head, (upper + lower) / 2), (upper - lower) / 2
        classes = len(head.weight)
        if classes**2 <= len(labels):  # a table for all pairs of classes is the smaller
            table = _abs(head.weight[:, None] - head.weight[None]).reshape(classes**2, -1)
            spread = _own(product(radius, table).reshape(-1, classes, classes), labels)
        else:
            differences = head.weight[labels, None] - head.weight[None]
            spread = (_abs(differences) * radius[:, None]).sum(2)
        return _own(logits, labels)[:, None] - logits - spread


@functools.cache
def _compiled(method: Callable[..., State]) -> Callable[..., State]:
    return jax.jit(method, static_argnames="self", donate_argnames="state")


def _logit_layer(head: Any) -> Dense:
    """The last layer, with one output f widened to the logits (f, 0)."""
    if len(head.weight) > 1:
        return head
    bias = None if head.bias is None else jnp.pad(head.bias, (0, 1))
    return Dense(jnp.pad(head.weight, ((0, 1), (0, 0))), bias)


def _apply(layer: Layer, x: Array) -> Array:
    match layer:
        case Dense(weight, bias) | Conv(weight, bias):
            return _affine(layer, x, weight, bias)
        case Normalize(mean, std):
            return (x - _by_channel(mean, x)) / _by_channel(std, x)
        case ReLU():
            return jax.nn.relu(x)
        case Flatten():
            return _channels_first(x).reshape(len(x), -1)
        case AvgPool(kernel, stride):
            sums = lax.reduce_window(x, 0.0, lax.add, (1, *kernel, 1), (1, *stride, 1), "VALID")
            return sums / math.prod(kernel)
        case MaxPool(kernel, stride):
            return lax.reduce_window(
                x, -jnp.inf, lax.max, (1, *kernel, 1), (1, *stride, 1), "VALID"
            )


def _propagate(layer: Layer, lower: Array, upper: Array) -> tuple[Array, Array]:
    if not isinstance(layer, Dense | Conv):  # it is increasing in every input
        return _apply(layer, lower), _apply(layer, upper)
    centre = _affine(layer, (upper + lower) / 2, layer.weight, layer.bias)
    radius = _affine(layer, (upper - lower) / 2, _abs(layer.weight), None)
    return centre - radius, centre + radius


def _affine(layer: Dense | Conv, x: Array, weight: Array, bias: Array | None) -> Array:
    if isinstance(layer, Dense):
        sums = product(x, weight)
    else:
        sums = convolution(x, weight, layer.stride, layer.padding)
    return sums if bias is None else sums + _by_channel(bias, sums)


def _abs(x: Array) -> Array:
    """|x| with derivative 0 at 0, where jnp.abs has 1."""
    return x * jnp.sign(x)


def _cross_entropy(logits: Array, labels: Array) -> Array:
    return -_own(jax.nn.log_softmax(logits), labels).sum()


def _own(by_class: Array, labels: Array) -> Array:
    """by_class[i, labels[i]] for each example i."""
    return by_class[jnp.arange(len(labels)), labels]


def _by_channel(values: Array, x: Array) -> Array:
    return values.reshape(*[1] * (x.ndim - 1), -1)


def _channels_last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1)


def _channels_first(x: Array) -> Array:
    return jnp.moveaxis(x, -1, 1)
