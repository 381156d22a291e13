"""A small network's outputs and IBP bounds in exact rational arithmetic, to decide ties."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.network.activations import Activation, Clamp, LeakyReLU, ReLU, Sigmoid, Tanh
from ibpbench.backends.network.graph import Graph, Node
from ibpbench.backends.network.layers import (
    Affine,
    BatchNorm,
    Conv,
    Dense,
    Layer,
    Normalize,
    layer_arrays,
)
from ibpbench.backends.network.networks import Network
from ibpbench.backends.numpy.rules import apply, interval
from ibpbench.checks import finite_array
from ibpbench.suite.certification.prover.places import largest_array
from ibpbench.suite.formats.vnnlib.meaning import Terms

Fractions: TypeAlias = NDArray[np.object_]

_MOST_OPERATIONS = 20_000  # in a forward pass: a tenth of a second in fractions
_MOST_BITS = 10_000  # in a denominator, which grows with each different divisor

fractions: Any = np.frompyfunc(Fraction, 1, 1)


class _NotExactError(Exception):
    """A value may be irrational, or its denominator has grown too long to compute with."""


def exact_outputs(net: Network, points: NDArray[Any]) -> dict[int, Fractions]:
    """The exact outputs (1, outputs) at each of `points` (n, d), keyed by the point's index.

    A point is left out if a value on the way may be irrational or grows too long. All are left out
    if the network is too large.
    """
    if _operations(net) > _MOST_OPERATIONS:
        return {}
    graph, outputs = _in_fractions(net.graph), {}
    for row, point in enumerate(points):
        with suppress(_NotExactError):
            x = fractions(point).reshape(1, *net.input_shape)
            outputs[row] = graph.output(lambda node, *z: _apply(node.layer, *z), x)
    return outputs


def exact_least(
    net: Network, lower: Fractions, upper: Fractions, sums: Sequence[Terms]
) -> list[Fraction] | None:
    """IBP's exact lower bound on each of the weighted `sums` of the outputs, over one box.

    The corners are (d,). The sums are folded into the last layer, if that is dense. The result is
    None in the cases that `exact_outputs` leaves out.
    """
    last = net.graph.nodes[-1].layer
    row_length = last.weight.shape[1] if isinstance(last, Dense) else 1
    if max(_operations(net), row_length * sum(map(len, sums))) > _MOST_OPERATIONS:
        return None
    graph = _in_fractions(net.graph)
    if isinstance(head := graph.nodes[-1].layer, Dense):
        graph = graph.before(graph.last)
    lower, upper = (end.reshape(1, *net.input_shape) for end in (lower, upper))
    try:
        (lower,), (upper,) = graph.output(_interval, (lower, upper))
    except _NotExactError:
        return None
    return [_least(terms, head, lower, upper) for terms in sums]


def _least(terms: Terms, head: Layer, lower: Fractions, upper: Fractions) -> Fraction:
    places, constant = [index for index, _ in terms], Fraction(0)
    weights = np.array([weight for _, weight in terms], object)
    if isinstance(head, Dense):
        constant += 0 if head.bias is None else weights @ head.bias[places]
        weights = weights @ head.weight[places]
    else:
        lower, upper = lower[places], upper[places]
    return constant + weights @ np.where(weights > 0, lower, upper)


def _operations(net: Network) -> int:
    total = 0
    for node in net.graph.nodes:
        terms = node.layer.weight[0].size if isinstance(node.layer, Dense | Conv) else 1
        total += max(terms * math.prod(node.shape), largest_array(node))
    return total


def _in_fractions(graph: Graph) -> Graph:
    """`graph` with every float turned into a Fraction, since a float would round the results."""
    return graph.with_layers({node.index: _layer_in_fractions(node.layer) for node in graph.nodes})


def _layer_in_fractions(layer: Layer) -> Layer:
    arrays = {name: finite_array(name, array) for name, array in layer_arrays(layer).items()}
    scalars = {name: value for name, value in vars(layer).items() if isinstance(value, float)}
    return replace(layer, **{name: fractions(value) for name, value in (arrays | scalars).items()})


def _interval(node: Node, *boxes: Any) -> Any:
    reference: Any = interval
    return tuple(map(_kept_short, reference(node.layer, *boxes, apply=_apply)))


def _kept_short(values: NDArray[Any]) -> Fractions:
    x = fractions(values)  # a whole number would be divided in floats
    if any(value.denominator.bit_length() > _MOST_BITS for value in x.flat):
        raise _NotExactError
    return x


def _apply(layer: Layer, x: Fractions, *others: Fractions) -> Fractions:
    """Apply `layer` exactly, by the NumPy reference's rule wherever that keeps Fractions."""
    reference: Any = apply
    match layer:
        case BatchNorm(weight, bias, mean, variance, epsilon):
            roots = np.array([_root(value + epsilon) for value in variance])
            scaling = Affine(np.ones_like(roots) if weight is None else weight, bias)
            return _apply(scaling, _apply(Normalize(mean, roots), x))
        case Sigmoid() | Tanh() if not x.any():  # 0 is the only place where they are rational
            return x + Fraction(1, 2) if isinstance(layer, Sigmoid) else x
        case Activation() if not isinstance(layer, ReLU | LeakyReLU | Clamp):
            raise _NotExactError
    return _kept_short(reference(layer, x, *others))


def _root(square: Fraction) -> Fraction:
    root = Fraction(math.isqrt(square.numerator), math.isqrt(square.denominator))
    if root**2 != square:
        raise _NotExactError
    return root
