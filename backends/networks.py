"""The two families of networks: the paper's two-layer network, and general stacks of layers.

Both hold NumPy arrays, which nothing in this package changes, and answer the same questions.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.layer_tree import arrays_of, tracked, trained, with_arrays
from ibpbench.backends.layers import Dense, Layer, ReLU, Shape, example_shape, fitted_stack
from ibpbench.backends.memory import require_memory
from ibpbench.checks import finite_array, require_type, whole_number
from ibpbench.errors import InputError

Classes: TypeAlias = tuple[str, ...] | None


@dataclass(frozen=True, eq=False)
class Network:
    """A stack of `layers` that maps an example of `input_shape` to a vector of outputs.

    `input_shape` is (features,), (channels, length) or (channels, height, width). `shapes[k]` is
    the shape that layer k is given, and `shapes[-1]` that of the output. `classes` has the label of
    each output, or for a single output the positive label and the other. It is None if unknown.
    """

    input_shape: Shape
    layers: Sequence[Layer]
    classes: Classes = field(default=None, kw_only=True)
    shapes: tuple[Shape, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        layers, shapes = fitted_stack(self.layers, example_shape("input_shape", self.input_shape))
        if not layers or len(shapes[-1]) != 1:
            raise InputError("a network must end in a vector: add a Flatten or a Dense layer")
        object.__setattr__(self, "input_shape", shapes[0])
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "shapes", shapes)
        object.__setattr__(self, "classes", _checked_classes(self.classes, self.outputs))

    @property
    def outputs(self) -> int:
        """The number of outputs."""
        return self.shapes[-1][0]

    @property
    def parameters(self) -> tuple[NDArray[Any], ...]:
        """The trained arrays: the weight, then the bias, of each layer that is not frozen."""
        return tuple(arrays_of(self.layers, trained))

    def with_parameters(self, parameters: Sequence[NDArray[Any]]) -> "Network":
        """The same network with other trained arrays."""
        return replace(self, layers=with_arrays(self.layers, trained, parameters))

    def as_network(self) -> "Network":
        """Itself, so that code need not ask which family it has."""
        return self


@dataclass(frozen=True, eq=False)
class TwoLayerNet:
    """f(x) = m^-1/2 Σ_r a_r relu(w_r·x), for `w` (m, d) and `a` (m,) of ±1. Only `w` is trained."""

    w: NDArray[Any]
    a: NDArray[Any]
    classes: Classes = field(default=None, kw_only=True)  # the labels of f > 0 and of f < 0

    def __post_init__(self) -> None:
        w, a = finite_array("w", self.w), finite_array("a", self.a)
        if w.ndim != 2 or w.size == 0:
            raise InputError(f"w must have shape (width, dim), neither zero, not {w.shape}")
        if a.shape != w.shape[:1]:
            raise InputError(f"a must have shape {w.shape[:1]}, one per row of w, not {a.shape}")
        if (np.abs(a) != 1).any():
            raise InputError("a must hold only +1 and -1")
        object.__setattr__(self, "w", w)
        object.__setattr__(self, "a", a)
        object.__setattr__(self, "classes", _checked_classes(self.classes, 1))

    @classmethod
    def random(
        cls, width: int, dim: int, seed: int = 0, nonzeros: int | None = None
    ) -> "TwoLayerNet":
        """The paper's initial network, drawn in float32: w ~ N(0, 1), and a uniform on ±1.

        With `nonzeros` = k, each neuron keeps k of those weights, at random places, times √(d / k).
        Its expected squared ℓ₂ norm stays d, and its expected ℓ₁ norm falls by the factor √(k / d).
        """
        shape = whole_number("width", width), whole_number("dim", dim)
        kept = check_nonzeros(nonzeros, dim)
        require_memory(
            4 * math.prod(shape), f"a network of width {width:,}", "choose a narrower one"
        )
        rng = np.random.default_rng(whole_number("seed", seed, minimum=0))
        w = rng.standard_normal(shape, dtype=np.float32)
        a = rng.choice(np.array([-1, 1], np.float32), width)
        if kept < dim:
            gains = np.where(np.arange(dim) < kept, math.sqrt(dim / kept), 0).astype(np.float32)
            for neuron in w:
                neuron *= rng.permutation(gains)
        return cls(w, a)

    @property
    def width(self) -> int:
        """m, the number of hidden neurons."""
        return len(self.w)

    @property
    def input_shape(self) -> Shape:
        """(d,)."""
        return self.w.shape[1:]

    @property
    def outputs(self) -> int:
        """The number of outputs: one."""
        return 1

    @property
    def parameters(self) -> tuple[NDArray[Any], ...]:
        """The trained arrays: (w,)."""
        return (self.w,)

    def with_parameters(self, parameters: Sequence[NDArray[Any]]) -> "TwoLayerNet":
        """The same network with other trained arrays."""
        if len(parameters) != 1:
            raise InputError(f"the network has 1 trained array, but {len(parameters)} were given")
        return replace(self, w=parameters[0])

    def as_network(self) -> Network:
        """The same function as a stack of layers, with a / √m rounded to float64."""
        readout = self.a.astype(np.float64)[None] / math.sqrt(self.width)
        layers = [Dense(self.w), ReLU(), Dense(readout, frozen=True)]
        return Network(self.input_shape, layers, classes=self.classes)


def _checked_classes(classes: Classes, outputs: int) -> Classes:
    if classes is None:
        return None
    require_type("classes", classes, tuple | list, "a list of labels")
    names, count = tuple(map(str, classes)), max(2, outputs)
    if len(names) != count or len(set(names)) != count:
        raise InputError(f"classes must be {count:,} different labels, not {classes!r:.80}")
    return names


def check_nonzeros(nonzeros: int | None, dim: int) -> int:
    """How many of a neuron's `dim` weights start nonzero. None means all of them."""
    if nonzeros is not None and whole_number("nonzeros", nonzeros) > dim:
        raise InputError(
            f"nonzeros is {nonzeros:,}, but a neuron has only {dim:,} weights: give none for all"
        )
    return int(nonzeros or dim)


Net: TypeAlias = TwoLayerNet | Network
Arrays: TypeAlias = Sequence[NDArray[Any]]


def rebuilder(net: Net) -> Callable[[Arrays, Arrays], Net]:
    """A function from trained arrays and tracked statistics to `net` with those in its own place.

    It shares no array with `net`, which its owner may change. Nor does it hold on to the trained
    arrays, which can fill the memory.
    """
    classes = net.classes
    if isinstance(net, TwoLayerNet):
        signs = net.a.copy()
        return lambda parameters, _: TwoLayerNet(parameters[0], signs, classes=classes)
    shape, blank = net.input_shape, with_arrays(net.layers, trained, [()] * len(net.parameters))
    layers = copy.deepcopy(blank)
    return lambda parameters, statistics: Network(
        shape,
        with_arrays(with_arrays(layers, trained, parameters), tracked, statistics),
        classes=classes,
    )
