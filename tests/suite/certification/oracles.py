"""Independent answers for small networks: IBP in fractions, and robustness by MILP."""

from fractions import Fraction
from itertools import pairwise

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from ibpbench.backends.layers import AvgPool, Conv, Dense, Flatten, Normalize, ReLU
from ibpbench.backends.networks import Network

fractions = np.frompyfunc(Fraction, 1, 1)


def random_mlp(rng, sizes):
    layers = []
    for inputs, outputs in pairwise(sizes):
        weight = rng.normal(size=(outputs, inputs)) * np.sqrt(2 / inputs)
        layers += [Dense(weight, rng.normal(size=outputs) * 0.2 - weight.sum(axis=1) / 2), ReLU()]
    return Network((sizes[0],), layers[:-1])


def exact_box(x, eps, clip=None):
    lower, upper = fractions(x) - Fraction(eps), fractions(x) + Fraction(eps)
    if clip is None:
        return lower, upper
    return np.maximum(lower, Fraction(clip[0])), np.minimum(upper, Fraction(clip[1]))


def exact_margins(net, lower, upper, label):
    """IBP's margin against each rival on one box, with no rounding. The last layer is Dense."""
    lower, upper = (fractions(end).reshape(net.input_shape) for end in (lower, upper))
    *body, head = net.layers
    for layer in body:
        lower, upper = _end(layer, lower, upper), _end(layer, upper, lower)
    weight, bias = [*fractions(head.weight), 0 * lower], [*_bias(head), 0]
    rivals = [rival for rival in range(max(2, net.outputs)) if rival != label]
    return [_dot(weight[label] - weight[k], lower, upper) + bias[label] - bias[k] for k in rivals]


def _end(layer, same, other):
    """The layer's lower end from (lower, upper), or its upper end from (upper, lower)."""
    if isinstance(layer, ReLU):
        return fractions(np.maximum(same, 0))
    if isinstance(layer, Flatten):
        return same.ravel()
    if isinstance(layer, Normalize):
        return ((same.T - fractions(layer.mean)) / fractions(layer.std)).T
    if isinstance(layer, Dense):
        return np.array([_dot(row, same, other) for row in fractions(layer.weight)]) + _bias(layer)
    if isinstance(layer, Conv):
        border = [(0, 0), *((side, side) for side in layer.padding)]
        same, other = (np.pad(end, border, constant_values=Fraction(0)) for end in (same, other))
        windows = _windows(same, layer.weight.shape[2:], layer.stride)
        return np.array(
            [
                [[_dot(kernel, same[at], other[at]) + bias for at in row] for row in windows]
                for kernel, bias in zip(fractions(layer.weight), _bias(layer), strict=True)
            ]
        )
    pool = (lambda v: sum(v) / len(v)) if isinstance(layer, AvgPool) else max
    windows = _windows(same, layer.kernel, layer.stride)
    return np.array([[[pool(c[at].ravel()) for at in row] for row in windows] for c in same])


def _windows(image, kernel, stride):
    return [
        [
            np.s_[..., top : top + kernel[0], left : left + kernel[1]]
            for left in range(0, image.shape[2] - kernel[1] + 1, stride[1])
        ]
        for top in range(0, image.shape[1] - kernel[0] + 1, stride[0])
    ]


def _dot(weights, same, other):
    terms = zip(weights.flat, same.flat, other.flat, strict=True)
    return sum(w * (a if w > 0 else b) for w, a, b in terms)


def _bias(layer):
    return fractions(np.zeros(len(layer.weight)) if layer.bias is None else layer.bias)


def true_margin(net, lower, upper, label):
    """The least of logit[label] - logit[k] over the box, for Dense layers with ReLUs between."""
    *hidden, head = net.layers[::2]
    size = len(lower) + 2 * sum(len(layer.bias) for layer in hidden)
    pick, start = np.eye(size), len(lower)
    values, least, most, binary, rows = pick[:start], [lower], [upper], [0] * start, []
    for layer in hidden:
        count, bias = len(layer.bias), layer.bias
        centre = layer.weight @ (lower + upper) / 2 + bias
        radius = np.abs(layer.weight) @ (upper - lower) / 2
        low, high = centre - radius, centre + radius
        sums = layer.weight @ values
        values, gates = pick[start : start + count], pick[start + count : start + 2 * count]
        rows += [
            LinearConstraint(values - sums, lb=bias),
            LinearConstraint(values - sums - low[:, None] * gates, ub=bias - low),
            LinearConstraint(values - high[:, None] * gates, ub=0),
        ]
        lower, upper, start = np.maximum(low, 0), np.maximum(high, 0), start + 2 * count
        least += [lower, low >= 0]
        most += [upper, (high > 0) | (low >= 0)]
        binary += [0] * count + [1] * count
    bounds = Bounds(np.concatenate(least), np.concatenate(most))
    margins = []
    for rival in set(range(net.outputs)) - {label}:
        cost = (head.weight[label] - head.weight[rival]) @ values
        solution = milp(cost, constraints=rows, integrality=binary, bounds=bounds)
        assert solution.success
        margins.append(solution.fun + head.bias[label] - head.bias[rival])
    return min(margins)
