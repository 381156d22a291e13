"""The two families of networks: the paper's two-layer network, and general graphs of layers.

Both hold NumPy arrays, which nothing in this package changes, and answer the same questions.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.machine.memory import require_memory
from ibpbench.backends.network.activations import ReLU
from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.layers import (
    Conv,
    Dense,
    Layer,
    Shape,
    example_shape,
    tracked,
    trained,
)
from ibpbench.backends.network.stacks import Residual, Stack, lowered, nested
from ibpbench.checks import finite_array, require_type, whole_number
from ibpbench.errors import InputError

Classes: TypeAlias = tuple[str, ...] | None


class Network:
    """A stack of `layers` that maps an example of `input_shape` to a vector of outputs.

    `input_shape` is (features,), (channels, length) or (channels, height, width). `classes` has
    the label of each output, or for a single output the positive label and the other. It is None
    if they are unknown. The layers are held as a `graph`, and one of them may be a graph itself.
    """

    # What a file or a module that these very weights came from says of how they are run
    stated_precision: str | None = None
    squashing: str | None = None  # a final "Softmax", "LogSoftmax" or "Sigmoid" that is left out

    def __init__(self, input_shape: Any, layers: Stack, *, classes: Classes = None) -> None:
        self.graph = lowered(layers, example_shape("input_shape", input_shape))
        if not self.graph.nodes or len(self.graph.shapes[-1]) != 1:
            raise InputError("a network must end in a vector: add a Flatten or a Dense layer")
        self.classes = _checked_classes(classes, self.outputs)

    def __repr__(self) -> str:
        kinds = ", ".join(type(node.layer).__name__ for node in self.graph.nodes)
        return f"<Network from {self.input_shape} to {self.outputs} outputs: {kinds}>"

    @property
    def input_shape(self) -> Shape:
        """The shape of one example."""
        return self.graph.input_shape

    @property
    def outputs(self) -> int:
        """The number of outputs."""
        return self.graph.outputs

    @property
    def precision(self) -> np.dtype[Any]:
        """The type that it is run in: as stated, or else its weights' narrowest, or float32."""
        if self.stated_precision:
            import ml_dtypes  # slow to import, which every command would pay

            return np.dtype(getattr(ml_dtypes, self.stated_precision, self.stated_precision))
        layers = (node.layer for node in self.graph.nodes)
        weights = (layer.weight for layer in layers if isinstance(layer, Dense | Conv))
        types = {array.dtype for array in (*self.parameters, *weights)}
        return min(types, key=lambda dtype: dtype.itemsize, default=np.dtype(np.float32))

    @property
    def layers(self) -> tuple[Layer | Residual | Graph, ...]:
        """The layers as a list. If no list says how they are wired or tied, it is the one graph."""
        layers: list[Layer | Residual] | None = nested(
            self.graph, lambda node: [node.layer], lambda *parts: Residual(*map(tuple, parts))
        )
        is_tied = any(node.ties for node in self.graph.nodes)
        return (self.graph,) if layers is None or is_tied else tuple(layers)

    @property
    def parameters(self) -> tuple[NDArray[Any], ...]:
        """The trained arrays: the weight, then the bias, of each layer that is not frozen."""
        return tuple(self.graph.arrays(trained))

    def with_parameters(self, parameters: Sequence[NDArray[Any]]) -> Self:
        """The same network with other trained arrays."""
        net = self.with_layers([self.graph.with_arrays(trained, parameters)])
        net.stated_precision = None
        return net

    def with_layers(self, layers: Stack, input_shape: Shape | None = None) -> Self:
        """A network with the same classes, and by default the same input, but other layers."""
        net = copy.copy(self)
        Network.__init__(net, input_shape or self.input_shape, layers, classes=self.classes)
        return net

    def with_classes(self, classes: Classes) -> Self:
        """The same network with other labels for its outputs."""
        net = copy.copy(self)
        net.classes = _checked_classes(classes, self.outputs)
        return net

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
        sparsify(w, kept, rng)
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

    def with_classes(self, classes: Classes) -> "TwoLayerNet":
        """The same network with other labels for its output."""
        return replace(self, classes=classes)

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


def sparsify(w: NDArray[np.float32], kept: int, rng: np.random.Generator) -> None:
    """In place, leave each row of `w` (m, d) at most `kept` weights, times √(d / kept)."""
    if kept < (dim := w.shape[1]):
        gains = np.where(np.arange(dim) < kept, math.sqrt(dim / kept), 0).astype(np.float32)
        for neuron in w:
            neuron *= rng.permutation(gains)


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
    blank = copy.deepcopy(net.graph.with_arrays(trained, [()] * len(net.parameters)))

    def rebuilt(parameters: Arrays, statistics: Arrays) -> Network:
        graph = blank.with_arrays(trained, parameters).with_arrays(tracked, statistics)
        return Network(graph.input_shape, [graph], classes=classes)

    return rebuilt
