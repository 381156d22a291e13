"""Index arrays that say which values of a flat example each layer reads.

A *place* is an index into the flat example. The index one past its end stands for padding.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ibpbench.backends.network.graph import Node
from ibpbench.backends.network.layers import AvgPool, Conv, MaxPool, Pad, Permute, Upsample
from ibpbench.backends.network.windows import Borders, Shape, Window, borders
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.rounding import Floats


def gathered(x: Floats, places: Indices) -> Floats:
    """(n, *places.shape): the values of `x` (n, d) at `places`, with zeros for padding."""
    return np.hstack([x, np.zeros((len(x), 1))]).take(places, axis=1)


def own_places(shape: Shape) -> Indices:
    """An array of `shape` that holds each value's place."""
    return np.arange(math.prod(shape)).reshape(shape)


def padded_places(shape: Shape, amounts: Borders) -> Indices:
    """`own_places`, padded by `amounts` (before, after) on each axis. Negative amounts crop."""
    kept = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in amounts)
    return np.pad(own_places(shape)[kept], np.maximum(amounts, 0), constant_values=math.prod(shape))


def moved_places(layer: Permute | Pad | Upsample, shape: Shape) -> Indices:
    """(outputs,): the place that each of the layer's outputs is taken from."""
    if isinstance(layer, Permute):
        return own_places(shape).transpose(layer.axes).ravel()
    if isinstance(layer, Upsample):
        reads = (np.arange(n * k) // k for n, k in zip(shape, layer.factors, strict=True))
        return own_places(shape)[np.ix_(*reads)].ravel()
    return padded_places(shape, layer.amounts).ravel()


def window_places(shape: Shape, window: Window) -> Indices:
    """(channels, values in a window, positions): the places that each window reads."""
    places, axes = padded_places(shape, ((0, 0), *window.padding)), tuple(range(1, len(shape)))
    view: Any = sliding_window_view
    steps = (slice(None, None, step) for step in (1, *window.stride, *window.dilation))
    windows = view(places, window.reach, axes)[tuple(steps)]
    by_position = windows.reshape(shape[0], -1, math.prod(window.kernel))
    return np.ascontiguousarray(by_position.transpose(0, 2, 1))


def pooled_places(layer: MaxPool, shape: Shape) -> Indices:
    """A max pool's `window_places`, with padding replaced by another place in the same window."""
    places = window_places(shape, layer.window(shape[1:]))
    return np.where(places < math.prod(shape), places, places.min(axis=1, keepdims=True))


def averaged_counts(layer: AvgPool, shape: Shape) -> NDArray[np.int64]:
    """(channels, positions): how many values each of the layer's means is taken over."""
    window = layer.window(shape[1:])
    if layer.count_padding:  # as if it were part of the example, unlike what `ceil_mode` adds
        own = borders(layer.padding)
        overhang = [(0, full[1] - pair[1]) for full, pair in zip(window.padding, own, strict=True)]
        shape, window = _padded_shape(shape, own), window._replace(padding=tuple(overhang))
    return (window_places(shape, window) < math.prod(shape)).sum(axis=1)


def largest_array(node: Node) -> int:
    """The most values in an array that `node` needs for one example."""
    layer, given, produced = node.layer, node.given, node.shape
    shapes = [given, produced]
    if isinstance(layer, Conv | AvgPool | MaxPool):
        window = layer.window(given[1:])
        shapes += [_padded_shape(given, window.padding), (given[0], *window.kernel, *produced[1:])]
    return max(map(math.prod, shapes))


def _padded_shape(shape: Shape, padding: Borders) -> Shape:
    return shape[0], *(side + sum(pair) for side, pair in zip(shape[1:], padding, strict=True))
