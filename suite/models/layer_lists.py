"""Lists of layers without weights, such as [{"type": "flatten"}, {"type": "dense"}].

An entry's "type" is a name in `stacks.KINDS`, and its other keys are the fields of that class.
The exceptions are the layers whose weights are drawn, which give sizes in place of a `weight`,
and `transformer.PARTS`, whose keys are the arguments of those functions.
"""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, TypeAlias

import numpy as np

from ibpbench.backends.machine.memory import require_memory
from ibpbench.backends.network.layers import Layer, Shape
from ibpbench.backends.network.networks import Network
from ibpbench.backends.network.stacks import KINDS, Residual, require_shallow
from ibpbench.backends.network.windows import per_axis, spatial_sides
from ibpbench.checks import require_flat, switch, whole_number
from ibpbench.errors import InputError, require_known
from ibpbench.suite.formats.limits import fitted_within_limits
from ibpbench.suite.models.transformer import PARTS, blank_part

Entry: TypeAlias = Mapping[str, Any]

# The keys that stand for the `weight` of a layer that is drawn, and whether each must be given.
_SIZES = {"dense": {"units": False}, "conv": {"channels": True, "kernel": True}}
_BRANCHES = "body", "shortcut"


def is_layer_list(value: object) -> bool:
    """Whether `value` is a list of tables, whatever they hold."""
    return isinstance(value, Sequence) and all(isinstance(entry, Mapping) for entry in value)


def checked_list(
    entries: Sequence[Entry], noun: str = "layer", nesting: int = 0
) -> tuple[Entry, ...]:
    """A copy of `entries`, whose types and keys are known. `blank_network` checks the values."""
    require_shallow(nesting)
    return tuple(
        _checked_entry(dict(entry), f"{noun} {index}", nesting)
        for index, entry in enumerate(entries)
    )


def blank_network(entries: Sequence[Entry], input_shape: Shape, classes: int) -> Network:
    """The network that `entries` describe, for examples of `input_shape`.

    The weights that are to be drawn are read-only zeros that take no memory. A network whose
    arrays would not fit in memory is refused at the first layer that is too much.
    """
    return Network(input_shape, _Builder(classes).layers(entries, input_shape, "layer")[0])


@dataclass
class _Builder:
    classes: int
    total_bytes: int = 0  # of the arrays of the layers so far

    def layers(self, entries: Sequence[Entry], shape: Shape, noun: str) -> tuple[list[Any], Shape]:
        layers: list[Any] = []
        for index, entry in enumerate(entries):
            try:
                if entry["type"] == "residual":
                    shortcut, _ = self.layers(entry.get("shortcut", ()), shape, "shortcut layer")
                    body, shape = self.layers(entry["body"], shape, "body layer")
                    layers.append(Residual(body, shortcut))
                elif entry["type"] in PARTS:
                    options = {key: value for key, value in entry.items() if key != "type"}
                    layers.append(part := blank_part(entry["type"], shape, **options))
                    shape = part.shapes[-1]
                else:
                    layer, shape = fitted_within_limits(self._layer(entry, shape), shape)
                    layers.append(layer)
            except InputError as error:
                raise InputError(f"{noun} {index} ({entry['type']}): {error}") from None
        return layers, shape

    def _layer(self, entry: Entry, shape: Shape) -> Layer:
        options = dict(entry)
        kind = options.pop("type")
        if kind in _SIZES:
            size = _weight_shape(kind, options, shape, self.classes)
            self._reserve(4 * math.prod(size))
            has_bias = switch("bias", options.get("bias", True))
            options = {key: value for key, value in options.items() if key not in _SIZES[kind]}
            options["weight"] = np.broadcast_to(np.float32(0), size)
            options["bias"] = np.zeros(size[0], np.float32) if has_bias else None
        elif arrays := len(KINDS[kind].array_names):
            self._reserve(8 * arrays * shape[0])  # a float64 for each channel
        for key, neutral in ("weight", 1), ("bias", 0):
            if isinstance(options.get(key), bool):  # TOML has no None with which to leave one out
                options[key] = neutral if options[key] else None
        return KINDS[kind](**options)

    def _reserve(self, count: int) -> None:
        self.total_bytes += count
        require_memory(self.total_bytes, "the network up to here", "choose a smaller one")


def _keys(kind: str) -> dict[str, bool]:
    """The keys that an entry of this type takes, and whether each must be given."""
    if kind in PARTS:
        _, *arguments = inspect.signature(PARTS[kind]).parameters.values()
        return {"type": True, **{each.name: each.default is each.empty for each in arguments}}
    keys = {field.name: field.default is MISSING for field in fields(KINDS[kind])}
    if kind in _SIZES:
        del keys["weight"]
    return {"type": True, **_SIZES.get(kind, {}), **keys}


def _checked_entry(entry: dict[str, Any], name: str, nesting: int) -> Entry:
    require_known(f"type of {name}", entry.get("type"), KINDS | PARTS)
    keys, title = _keys(entry["type"]), f"{name} ({entry['type']})"
    for key, value in entry.items():
        require_known(f"key in {name}", key, keys)
        if key not in _BRANCHES:
            require_flat(f"{key} in {name}", value, levels=3)
    if missing := [key for key, required in keys.items() if required and key not in entry]:
        raise InputError(f"{title} needs {' and '.join(missing)}")
    for branch in (key for key in _BRANCHES if key in entry):
        if not is_layer_list(entry[branch]):
            raise InputError(f"{title}: its {branch} must be a list of layers")
        entry[branch] = checked_list(entry[branch], f"{name}'s {branch} layer", nesting + 1)
    return entry


def _weight_shape(kind: str, options: Entry, shape: Shape, classes: int) -> Shape:
    if kind == "dense":
        return whole_number("units", options.get("units", classes)), shape[0]
    kernel = per_axis("kernel", options["kernel"], len(spatial_sides(shape)))
    groups = whole_number("groups", options.get("groups", 1))
    if shape[0] % groups:
        raise InputError(f"its {shape[0]} input channels do not divide into {groups} groups")
    return whole_number("channels", options["channels"]), shape[0] // groups, *kernel
