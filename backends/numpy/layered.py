"""General networks from the definitions: a weight splits into its positive and negative parts."""

from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ibpbench.backends.inputs import Clip
from ibpbench.backends.layered import LayeredModel, Layers
from ibpbench.backends.layers import AvgPool, Conv, Dense, Flatten, Layer, MaxPool, Normalize, ReLU
from ibpbench.backends.networks import Network
from ibpbench.backends.seam import Runtime

Floats: TypeAlias = NDArray[np.float64]


def load(runtime: Runtime, net: Network, clip: Clip) -> LayeredModel:
    """The `Model` of `net`."""
    return LayeredModel(Kernels(), runtime, net, clip)


class Kernels:
    """See `layered.LayerKernels`."""

    def outputs(self, layers: Layers, x: Floats) -> Floats:
        for layer in layers:
            x = _apply(layer, x)
        return x

    def layer_bounds(
        self, layers: Layers, lower: Floats, upper: Floats
    ) -> list[tuple[Floats, Floats]]:
        boxes = [(lower, upper)]
        for layer in layers:
            boxes.append(_propagate(layer, *boxes[-1]))
        return boxes[1:]

    def bounds(self, layers: Layers, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        for layer in layers:
            lower, upper = _propagate(layer, lower, upper)
        return lower, upper

    def margins(
        self, layers: Layers, lower: Floats, upper: Floats, labels: NDArray[np.int64]
    ) -> Floats:
        lower, upper = self.bounds(layers[:-1], lower, upper)
        head: Any = layers[-1]
        classes = max(2, len(head.weight))
        margins = np.empty((len(labels), classes - 1))
        for label in np.unique(labels):
            identity = np.eye(classes, len(head.weight))
            differences = np.delete(identity[label] - identity, label, axis=0)
            bias = None if head.bias is None else differences @ head.bias
            folded, rows = Dense(differences @ head.weight, bias), labels == label
            margins[rows] = _propagate(folded, lower[rows], upper[rows])[0]
        return margins

    def input_gradient(self, layers: Layers, x: Floats, weights: Floats) -> tuple[Floats, Floats]:
        inputs = [x]
        for layer in layers:
            inputs.append(_apply(layer, inputs[-1]))
        outputs, gradient = inputs.pop(), weights
        for layer in reversed(layers):
            gradient = _pull_back(layer, inputs.pop(), gradient)
        return outputs, gradient


def _apply(layer: Layer, x: Floats) -> Floats:
    match layer:
        case Dense(weight, bias):
            return x @ weight.T + (0 if bias is None else bias)
        case Conv(weight, bias, stride, padding):
            windows = _windows(_padded(x, padding), weight.shape[2:], stride)
            sums = np.einsum("ncyxij,ocij->noyx", windows, weight, optimize=True)
            return sums + (0 if bias is None else _by_channel(bias, x))
        case Normalize(mean, std):
            return (x - _by_channel(mean, x)) / _by_channel(std, x)
        case ReLU():
            return np.maximum(x, 0)
        case Flatten():
            return x.reshape(len(x), -1)
        case AvgPool(kernel, stride):
            return _windows(x, kernel, stride).mean(axis=(4, 5))
        case MaxPool(kernel, stride):
            return _windows(x, kernel, stride).max(axis=(4, 5))


def _propagate(layer: Layer, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    if not isinstance(layer, Dense | Conv):  # it is increasing in every input
        return _apply(layer, lower), _apply(layer, upper)
    rising = replace(layer, weight=np.maximum(layer.weight, 0))
    falling = replace(layer, weight=np.minimum(layer.weight, 0), bias=None)
    return (
        _apply(rising, lower) + _apply(falling, upper),
        _apply(rising, upper) + _apply(falling, lower),
    )


def _pull_back(layer: Layer, x: Floats, gradient: Floats) -> Floats:
    """The gradient at a layer's input `x`, from the `gradient` at its output."""
    match layer:
        case Dense(weight):
            return gradient @ weight
        case Conv(weight, _, stride, (top, left)):
            by_window = np.einsum("noyx,ocij->ncyxij", gradient, weight, optimize=True)
            padded = _summed_into(_padded(x, (top, left)), by_window, stride)
            return padded[:, :, top : top + x.shape[2], left : left + x.shape[3]]
        case Normalize(_, std):
            return gradient / _by_channel(std, x)
        case ReLU():
            return gradient * (x > 0)
        case AvgPool(kernel, stride):
            shares = np.full(kernel, 1 / np.prod(kernel))
            return _summed_into(x, gradient[..., None, None] * shares, stride)
        case MaxPool(kernel, stride):
            first = _windows(x, kernel, stride).reshape(*gradient.shape, -1).argmax(axis=-1)
            chosen = first[..., None, None] == np.arange(np.prod(kernel)).reshape(kernel)
            return _summed_into(x, gradient[..., None, None] * chosen, stride)
    return gradient.reshape(x.shape)


def _by_channel(values: Floats, x: Floats) -> Floats:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _padded(x: Floats, padding: tuple[int, int]) -> Floats:
    return np.pad(x, [(0, 0), (0, 0), *((side, side) for side in padding)])


def _windows(x: Floats, kernel: tuple[int, int], stride: tuple[int, int]) -> Floats:
    """(n, channels, rows, columns, *kernel): a view of every window of the images `x`."""
    windows: Any = sliding_window_view(x, kernel, axis=(2, 3))
    return windows[:, :, :: stride[0], :: stride[1]]


def _summed_into(x: Floats, by_window: Floats, stride: tuple[int, int]) -> Floats:
    """The transpose of `_windows`: each window's values added back into images shaped like `x`."""
    images, (rows, columns) = np.zeros_like(x), by_window.shape[2:4]
    for i, j in np.ndindex(by_window.shape[4:]):
        images[:, :, i :: stride[0], j :: stride[1]][:, :, :rows, :columns] += by_window[..., i, j]
    return images
