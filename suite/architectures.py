"""Networks by name or by a list of layers, with their initial weights."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ibpbench.backends import layers as kinds
from ibpbench.backends.layers import Layer, Shape
from ibpbench.backends.memory import require_memory
from ibpbench.backends.networks import Net, Network, TwoLayerNet
from ibpbench.backends.windows import per_axis
from ibpbench.checks import require_type, whole_number
from ibpbench.datasets.dataset import Dataset
from ibpbench.errors import InputError, require_known

FAMILIES = ("two-layer", "mlp", "cnn")
INITS = ("ibp", "he")

# For each type in a list of layers: the keys that it must have, and those that it may.
_KEYS = {
    "dense": ((), ("units", "bias", "frozen")),
    "conv": (("channels", "kernel"), ("stride", "padding", "bias", "frozen")),
    "relu": ((), ()),
    "avgpool": (("kernel",), ("stride",)),
    "maxpool": (("kernel",), ("stride",)),
    "flatten": ((), ()),
    "normalize": (("mean", "std"), ()),
}
_UNTRAINED: dict[str, Any] = {
    "relu": kinds.ReLU,
    "avgpool": kinds.AvgPool,
    "maxpool": kinds.MaxPool,
    "flatten": kinds.Flatten,
    "normalize": kinds.Normalize,
}


@dataclass(frozen=True)
class Architecture:
    """A network without weights. What its `model` does not use is set to None.

    - "two-layer": the paper's network, with `width` neurons.
    - "mlp": `depth` hidden layers (2 by default) of `width` units.
    - "cnn": 4×4 convolutions of stride 2 to width/32 and width/16 channels, then `width` units.
    - A list such as [{"type": "flatten"}, {"type": "dense"}]. A dense layer without "units" has
      one for each class.

    `init` is "ibp" (Shi et al., 2021), the default, or "he". The two-layer network has the paper's.
    """

    model: str | Sequence[Mapping[str, Any]] = "two-layer"
    width: int | None = None
    depth: int | None = None
    init: str | None = None

    def __post_init__(self) -> None:
        named = isinstance(self.model, str)
        if named:
            require_known("model", self.model, FAMILIES)
        init = "ibp" if self.init is None else self.init
        require_known("init", init, INITS)
        depth = whole_number("depth", 2 if self.depth is None else self.depth)
        values = {
            "model": self.model if named else _checked_layer_list(self.model),
            "width": whole_number("width", self.width) if named else None,
            "depth": depth if self.model == "mlp" else None,
            "init": None if self.model == "two-layer" else init,
        }
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def __hash__(self) -> int:
        return hash(json.dumps([self.model, self.width, self.depth, self.init], sort_keys=True))

    def build(self, input_shape: Shape, classes: int, seed: int) -> Net:
        """A network for examples of `input_shape`, with float32 weights drawn from `seed`."""
        if self.model == "two-layer":
            self._require_two(classes)
            return TwoLayerNet.random(self.width or 0, math.prod(input_shape), seed)
        needed = 4 * self.parameter_count(input_shape, classes)
        require_memory(needed, "this network", "choose a smaller one")
        layers = self._blank_layers(input_shape, classes)
        affine = [layer for layer in layers if isinstance(layer, kinds.Dense | kinds.Conv)]
        rng = np.random.default_rng(whole_number("seed", seed, minimum=0))
        for layer in affine:
            fan_in = layer.weight[0].size
            # This makes a row's expected |w|₁ 2, which a ReLU halves: intervals keep their width.
            for_ibp = self.init == "ibp" and layer is not affine[-1]
            deviation = math.sqrt(2 * math.pi) / fan_in if for_ibp else math.sqrt(2 / fan_in)
            rng.standard_normal(dtype=np.float32, out=layer.weight)
            np.multiply(layer.weight, np.float32(deviation), out=layer.weight)
        return Network(input_shape, layers)

    def parameter_count(self, input_shape: Shape, classes: int) -> int:
        """How many numbers are trained. Layers that do not fit the data are refused here too."""
        if self.model == "two-layer":
            self._require_two(classes)
            return (self.width or 0) * math.prod(input_shape)
        net = Network(input_shape, self._blank_layers(input_shape, classes))
        return sum(array.size for array in net.parameters)

    def _require_two(self, classes: int) -> None:
        if classes != 2:
            raise InputError(
                f"the two-layer network tells two classes apart, but the data has {classes}: "
                "choose two with --classes A B, or another --model"
            )

    def _layer_list(self) -> Sequence[Mapping[str, Any]]:
        if not isinstance(self.model, str):
            return self.model
        relu, width = {"type": "relu"}, self.width or 0
        dense: Mapping[str, Any] = {"type": "dense", "units": width}
        hidden = [dense, relu] * (self.depth or 1)
        stem: list[Mapping[str, Any]] = []
        for divisor in (32, 16) if self.model == "cnn" else ():
            channels = max(1, width // divisor)
            conv = {"type": "conv", "channels": channels, "kernel": 4, "stride": 2, "padding": 1}
            stem += [conv, relu]
        return [*stem, {"type": "flatten"}, *hidden, {"type": "dense"}]

    def _blank_layers(self, shape: Shape, classes: int) -> list[Layer]:
        """Layers of zeros, which take no memory until they are written."""
        layers = []
        for index, entry in enumerate(self._layer_list()):
            try:
                layer, shape = _blank_layer(entry, shape, classes).fitted(shape)
            except InputError as error:
                raise InputError(f"layer {index} ({entry['type']}): {error}") from None
            layers.append(layer)
        return layers


def build_network(
    model: str | Sequence[Mapping[str, Any]],
    data: Dataset,
    *,
    width: int | None = None,
    depth: int | None = None,
    init: str | None = None,
    seed: int = 0,
) -> Net:
    """The untrained network for `data` that a sweep with these settings starts from.

    `model` is "two-layer", "mlp", "cnn" or a list of layers, as in an experiment file.
    """
    require_type("data", data, Dataset, "a Dataset")
    return Architecture(model, width, depth, init).build(data.shape, len(data.classes), seed)


def _blank_layer(entry: Mapping[str, Any], shape: Shape, classes: int) -> Layer:
    options = dict(entry)
    kind = options.pop("type")
    if kind in _UNTRAINED:
        return _UNTRAINED[kind](**options)
    if kind == "dense":
        size: Shape = (whole_number("units", options.pop("units", classes)), shape[0])
    else:
        channels = whole_number("channels", options.pop("channels"))
        size = (channels, shape[0], *per_axis("kernel", options.pop("kernel"), 2))
    require_memory(4 * math.prod(size), "it", "choose a smaller one")
    bias = np.zeros(size[0], np.float32) if options.pop("bias", True) else None
    return (kinds.Dense if kind == "dense" else kinds.Conv)(
        np.zeros(size, np.float32), bias, **options
    )


def _checked_layer_list(model: object) -> tuple[dict[str, Any], ...]:
    if not isinstance(model, Sequence) or not all(isinstance(entry, Mapping) for entry in model):
        raise InputError(f"model must be one of {', '.join(FAMILIES)} or a list of layers")
    for index, entry in enumerate(model):
        require_known(f"type of layer {index}", entry.get("type"), _KEYS)
        required, optional = _KEYS[entry["type"]]
        for key in entry:
            require_known(f"key in layer {index}", key, ("type", *required, *optional))
        if missing := [key for key in required if key not in entry]:
            raise InputError(f"layer {index} ({entry['type']}) needs {' and '.join(missing)}")
        if not all(isinstance(entry.get(key, True), bool) for key in ("bias", "frozen")):
            raise InputError(f"layer {index} ({entry['type']}): bias and frozen are true or false")
    return tuple(dict(entry) for entry in model)
