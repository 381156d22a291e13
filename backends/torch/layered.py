"""General networks in PyTorch: an affine layer maps a centre c to W c + b, a radius r to |W| r."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ibpbench.backends.inputs import Clip
from ibpbench.backends.layer_tree import arrays_of, trained, with_arrays
from ibpbench.backends.layered import LayeredModel, Layers
from ibpbench.backends.layers import AvgPool, Conv, Dense, Flatten, Layer, MaxPool, Normalize, ReLU
from ibpbench.backends.networks import Network
from ibpbench.backends.optimizers import State
from ibpbench.backends.seam import Examples, Runtime
from ibpbench.backends.torch.products import product

# A convolution with at most this many outputs leaves vector registers part empty. It is quicker as
# one of twice the size, [[W⁺, W⁻], [W⁻, W⁺]], which maps corners straight to corners.
_NARROW = 16


def load(runtime: Runtime, net: Network, clip: Clip) -> LayeredModel:
    """The `Model` of `net`."""
    return LayeredModel(Kernels(), runtime, net, clip)


@dataclass(frozen=True)
class Kernels:
    """See `layered.GradientKernels`."""

    def outputs(self, layers: Layers, x: Tensor) -> Tensor:
        for layer in layers:
            x = _apply(layer, x)
        return x

    def layer_bounds(
        self, layers: Layers, lower: Tensor, upper: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        boxes = [_stacked(lower, upper)]
        for layer in layers:
            boxes.append(_propagate(layer, boxes[-1]))
        return [_corners(box) for box in boxes[1:]]

    def bounds(self, layers: Layers, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        box = _stacked(lower, upper)
        for before, layer in zip([None, *layers], layers, strict=False):
            # An affine layer's gradient does not need its output, which is the largest array here.
            in_place = isinstance(layer, ReLU) and isinstance(before, Dense | Conv)
            box = box.relu_() if in_place else _propagate(layer, box)
        return _corners(box)

    def margins(self, layers: Layers, lower: Tensor, upper: Tensor, labels: Tensor) -> Tensor:
        by_class = self._class_margins(layers, lower, upper, labels)
        rivals = torch.arange(by_class.shape[1] - 1, device=labels.device)
        return by_class.gather(1, rivals + (rivals >= labels[:, None]))

    def input_gradient(self, layers: Layers, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            outputs = self.outputs(layers, x.requires_grad_())
            return outputs.detach(), torch.autograd.grad(outputs, x, weights)[0]

    def loss_and_grad(
        self, layers: Layers, batch: Examples, box: tuple[Tensor, Tensor] | None, kappa: Any
    ) -> tuple[Tensor, list[Tensor]]:
        params = [array.detach().requires_grad_() for array in arrays_of(layers, trained)]
        layers = with_arrays(layers, trained, params)

        def clean() -> Tensor:
            logits = self.outputs((*layers[:-1], _logit_layer(layers[-1])), batch.x)
            return functional.cross_entropy(logits, batch.y, reduction="sum")

        with torch.enable_grad():
            if box is None:
                loss = clean()
            else:
                worst_logits = -self._class_margins(layers, *box, batch.y)
                loss = functional.cross_entropy(worst_logits, batch.y, reduction="sum")
                if kappa is not None:
                    loss = kappa * clean() + (1 - kappa) * loss
            return loss.detach(), list(torch.autograd.grad(loss, params))

    def margin_gradients(
        self, layers: Layers, lower: Tensor, upper: Tensor, labels: Tensor
    ) -> Tensor:
        def least_margin(params: list[Tensor], *example: Tensor) -> Tensor:
            batch = (tensor[None] for tensor in example)
            return self.margins(with_arrays(layers, trained, params), *batch)[0].min(0).values

        per_example = torch.func.vmap(torch.func.grad(least_margin), in_dims=(None, 0, 0, 0))
        grads = per_example(arrays_of(layers, trained), lower, upper, labels)
        return torch.cat([grad.flatten(1) for grad in grads], dim=1)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return product(left, right)

    def compiled(self, method: Callable[..., State]) -> Callable[..., State]:
        return method

    def _class_margins(
        self, layers: Layers, lower: Tensor, upper: Tensor, labels: Tensor
    ) -> Tensor:
        """(n, classes): lower bounds on logit[label] - logit[k], and 0 for k = label."""
        lower, upper = self.bounds(layers[:-1], lower, upper)
        head = _logit_layer(layers[-1])
        logits, radius = _apply(head, (upper + lower) / 2), (upper - lower) / 2
        classes = len(head.weight)
        if classes**2 <= len(labels):  # a table for all pairs of classes is the smaller
            table = (head.weight[:, None] - head.weight).abs().flatten(0, 1)
            own_rows = labels[:, None] * classes + torch.arange(classes, device=labels.device)
            spread = product(radius, table).gather(1, own_rows)
        else:
            spread = ((head.weight[labels, None] - head.weight).abs() * radius[:, None]).sum(2)
        return logits.gather(1, labels[:, None]) - logits - spread


def _logit_layer(head: Any) -> Dense:
    """The last layer, with one output f widened to the logits (f, 0)."""
    if len(head.weight) > 1:
        return head
    bias = None if head.bias is None else functional.pad(head.bias, (0, 1))
    return Dense(functional.pad(head.weight, (0, 0, 0, 1)), bias)


def _apply(layer: Layer, x: Tensor) -> Tensor:
    match layer:
        case Dense(weight, bias) | Conv(weight, bias):
            return _affine(layer, x, weight, bias)
        case Normalize(mean, std):
            by_channel = (-1, *[1] * (x.ndim - 2))
            return (x - mean.view(by_channel)) / std.view(by_channel)
        case ReLU():
            return x.relu()
        case Flatten():
            return _flattened(x)
        case AvgPool(kernel, stride):
            return functional.avg_pool2d(x, kernel, stride)
        case MaxPool(kernel, stride):
            return functional.max_pool2d(x, kernel, stride)


def _propagate(layer: Layer, box: Tensor) -> Tensor:
    """The box after `layer`. A box is its two corners, stacked along the channels."""
    if isinstance(layer, Normalize):
        return _apply(Normalize(layer.mean.repeat(2), layer.std.repeat(2)), box)
    if not isinstance(layer, Dense | Conv):  # it is increasing in every input
        return _apply(layer, box)
    half = layer.weight / 2  # cheaper than halving the centre and the radius
    if isinstance(layer, Conv) and len(half) <= _NARROW:
        rising, falling = half + half.abs(), half - half.abs()
        weight = torch.cat([torch.cat([rising, falling], 1), torch.cat([falling, rising], 1)])
        return _affine(layer, box, weight, None if layer.bias is None else layer.bias.repeat(2))
    lower, upper = _corners(box)
    centre = _affine(layer, upper + lower, half, layer.bias)
    radius = _affine(layer, upper - lower, half.abs(), None)
    return _stacked(centre - radius, centre + radius)


def _stacked(lower: Tensor, upper: Tensor) -> Tensor:
    return torch.cat([lower.movedim(1, -1), upper.movedim(1, -1)], dim=-1).movedim(-1, 1)


def _corners(box: Tensor) -> tuple[Tensor, Tensor]:
    lower, upper = box.chunk(2, dim=1)
    return lower, upper


def _affine(layer: Dense | Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(layer, Dense):
        return product(x, weight) if bias is None else product(x, weight) + bias
    return functional.conv2d(_channels_last(x), weight, bias, layer.stride, layer.padding)


def _channels_last(x: Tensor) -> Tensor:
    """`x`, stored so that convolutions need not reorder it. This spelling works under vmap."""
    return x.permute(0, 2, 3, 1).contiguous().view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)


def _flattened(x: Tensor) -> Tensor:
    """Spelt so that the gradient comes back channels last, as the layers before it need."""
    if x.ndim == 2:
        return x
    pixels = x.permute(0, 2, 3, 1).flatten(1, 2)
    return (pixels.flatten(1).view_as(pixels)).mT.flatten(1)
