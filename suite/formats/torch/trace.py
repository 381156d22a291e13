"""Tracing a module's forward pass, to record the graph that leads from the input to each tensor.

The pass really runs, so shapes are plain numbers, and hooks and helper functions are seen like any
other code. Whatever depends on the input is computed in float64.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ibpbench.backends.network import products
from ibpbench.backends.network.composites import along, concatenated
from ibpbench.backends.network.graph import GraphBuilder
from ibpbench.backends.network.layers import Add, Layer, Pad, Shape, example_shape, held
from ibpbench.errors import InputError
from ibpbench.suite.formats.torch.calls import (
    RULES,
    Call,
    Standardize,
    negated,
    rearranged,
)

# These tell nothing of a tensor's values.
_METADATA = {"shape", "size", "dim", "ndim", "numel", "len", "dtype", "device", "requires_grad"}
_METADATA |= {"is_contiguous", "is_cuda", "is_floating_point", "is_nested"}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu"}
_VALUE_READS = {"bool", "int", "index", "item", "tolist", "numpy", "array"}
_VALUE_READS |= {"gt", "ge", "lt", "le", "eq", "ne"}
_OF_TWO_BRANCHES = {"add": products.added, "sub": products.subtracted}
_OF_TWO_BRANCHES |= {"mul": products.multiplied, "div": products.divided}
_OF_TWO_BRANCHES |= dict.fromkeys(["matmul", "bmm"], products.matrix_product)


class Origin(NamedTuple):
    """The graph's `value` that a tensor holds. After a softmax, `logits` is what went into it."""

    value: int
    logits: Tensor | None = None


class Tracer(TorchFunctionMode):
    """While this is entered, each call on a tensor that came from `x` is recorded or refused."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.refusal: str | None = None  # kept, since the module may catch the exception
        self.places: list[str] = []  # the modules that are running, outermost first
        self.builder = GraphBuilder(_example_shape(x))
        self.constants: dict[int, list[Tensor]] = {}  # those behind each node, by its index
        self.tied: dict[int, dict[str, int]] = {}  # the ids of those that are its own arrays
        self.detached: set[int] = set()  # values after a `detach`, or under `no_grad`
        self.casts: set[torch.dtype] = set()  # the types that a real run rounds its values to
        self._batch = len(x)
        self._is_log: dict[Tensor | None, bool] = {}  # of the softmax of each `Origin.logits`
        # Holding each tensor keeps its id from being used again. None marks an unknown origin.
        self._known: dict[int, tuple[Tensor, Origin | None]] = {id(x): (x, Origin(0))}

    def follows(self, value: object) -> bool:
        """Whether `value` is a tensor that came from the input."""
        return id(value) in self._known

    def origin(self, tensor: Tensor) -> Origin:
        """How a tensor that this `follows` came from the input."""
        if (origin := self._known[id(tensor)][1]) is None:
            raise InputError("its input was changed in place through a slice or a transpose")
        return origin

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        # The getter of a property, such as `shape`, has the property's name on its owner.
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        if name in _METADATA or not any(map(self.follows, _flat([*args, *kwargs.values()]))):
            return func(*args, **kwargs)
        if "input" in kwargs:
            args = kwargs.pop("input"), *args
        try:
            return self._record(name, func, args, kwargs)
        except InputError as error:
            self.refusal = self.refusal or f"cannot take {name} in {self.places[-1]}: {error}"
            raise

    def _record(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "tensors" in kwargs:
            args = kwargs.pop("tensors"), *args
        x = args[0]
        if name in _VALUE_READS or func.__name__ == "__float__":
            raise InputError("what the module does next may depend on the input's values")
        if name in _CASTS:
            cast = func(*args, **kwargs)
            if not self.follows(x):  # a constant that is made to match the input
                return cast
            if not cast.is_floating_point():
                raise InputError(f"it rounds to {cast.dtype}")
            self.casts.add(cast.dtype)
            return self._keep(x.clone(), self.origin(x)) if kwargs.get("copy") else x
        if name in ("softmax", "log_softmax"):
            dim: Any = [*args[1:], kwargs.get("dim")][0]
            is_inner = name == "softmax" and x.ndim > 2 and dim is not None
            if not is_inner and (x.ndim != 2 or x.shape[1] < 2 or dim not in (None, 1, -1)):
                raise InputError("it is not over each example's vector of two or more outputs")
            scores = func(*args, **kwargs)
            self.casts.add(scores.dtype)
            if is_inner:
                return self._keep(scores, Origin(self._softmax(self._value(x), _axis(x, dim))))
            origin = Origin(self._value(x), x.clone())
            self._is_log[origin.logits] = name == "log_softmax"
            return self._keep(scores, origin)
        if name in ("cat", "concat", "concatenate"):
            return self._joined(func, *args, **kwargs)
        if name in ("split", "split_with_sizes", "chunk"):
            return self._parted(x, func(*args, **kwargs), [*args[2:], kwargs.get("dim", 0)][0])
        if name not in RULES:
            raise InputError("no layer computes it")
        in_place = kwargs.get("inplace") or func.__name__ == f"{name}_"
        if not self.follows(x) and (in_place or name not in ("add", "sub", "mul")):
            raise InputError("its first argument must be the one that depends on the input")
        given = _example_shape(x if self.follows(x) else args[1])
        result = func(
            *map(self._in_float64, args), **{k: self._in_float64(v) for k, v in kwargs.items()}
        )
        if not isinstance(result, Tensor) or result.shape[:1] != (self._batch,):
            raise InputError("its result does not have one row for each example")
        if "dropout" in name and not in_place:  # in eval mode it gives back the very same tensor
            result = result.view_as(result)  # a later change in place must still reach both
        kwargs.pop("inplace", None)
        call = Call(given, _example_shape(result))
        value = self._value_after(name, call, args, kwargs)
        if name in ("detach", "data") or not torch.is_grad_enabled():
            self.detached.add(value)
        if in_place:
            self._update_views(result, value)
        return self._keep(result, Origin(value))

    def _joined(self, func: Any, tensors: Any, dim: int = 0, **others: Any) -> Tensor:
        dim = others.pop("axis", dim)
        if others or not all(map(self.follows, tensors)):
            raise InputError("it takes only tensors that depend on the input, and an axis")
        result = func(tensors, dim)
        axis = _axis(result, dim)
        value = concatenated(self.builder, list(map(self._value, tensors)), axis)
        return self._keep(result, Origin(value))

    def _parted(self, x: Tensor, parts: tuple[Tensor, ...], dim: int) -> tuple[Tensor, ...]:
        start, axis, value = 0, _axis(x, dim), self._value(x)
        for part in parts:
            end = start + part.shape[dim]
            crop = Pad(along(axis, x.ndim - 1, -start, end - x.shape[dim]))
            self._keep(part, Origin(self.builder.add(crop, value)))
            start = end
        return parts

    def _value_after(
        self, name: str, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> int:
        x, *rest = args
        if not self.follows(x):
            x, rest, name = rest[0], [x, *rest[1:]], "rsub" if name == "sub" else name
        rule = RULES[name]
        try:
            named = inspect.signature(rule).bind(call, *rest, **kwargs).arguments
        except TypeError as error:
            raise InputError(f"no layer computes it with these arguments ({error})") from None
        tensors = [value for value in _flat([*rest, *kwargs.values()]) if isinstance(value, Tensor)]
        others = list(filter(self.follows, tensors))
        if rule is rearranged:
            return self._added(rearranged(call), x, call)
        if not others:
            # `constants` holds these tensors, so no other takes their ids.
            own = {"weight": named.get("weight"), "bias": named.get("bias")}
            keys = {key: id(tensor) for key, tensor in own.items() if tensor is not None}
            value = self._added(made := rule(call, *rest, **kwargs), x, call, keys)
            if tensors and made:
                holder = value - next((k for k, one in enumerate(made[::-1]) if held(one)), 0)
                self.constants[holder], self.tied[holder] = tensors, keys
            return value
        if name not in _OF_TWO_BRANCHES or x.ndim != others[0].ndim:
            raise InputError("two branches can only meet in +, -, *, / or @, with as many axes")
        if name not in ("add", "sub") or x.shape != others[0].shape:
            both = (self._tensor(self._value(each)) for each in (x, others[0]))
            return _OF_TWO_BRANCHES[name](*both).held_as(*call.produced)
        second = self._added(negated(call) if name == "sub" else [], others[0], call)
        return self.builder.add(Add(), self._value(x), second)

    def _added(
        self, layers: list[Layer], x: Tensor, call: Call, keys: dict[str, int] | None = None
    ) -> int:
        """The value after `layers` on the tensor `x`, checked here so that a refusal is named."""
        value = self._value(x)
        for layer in layers:
            if isinstance(layer, Standardize):
                normed = products.standardized(self._tensor(value), layer.count, layer.epsilon)
                value = normed.held_as(*normed.shape)
            else:
                value = self.builder.add(layer, value, keys=keys)
        if (shape := self.builder.shape(value)) != call.produced:
            raise InputError(
                f"it turns {call.given} into {call.produced}, and a layer into {shape}"
            )
        return value

    def _value(self, tensor: Tensor) -> int:
        value, logits = self.origin(tensor)
        if logits is not None and self._is_log[logits]:
            raise InputError("it follows a log_softmax, which must come last")
        return value if logits is None else self._softmax(value, 0)

    def _tensor(self, value: int) -> products.Tensor:
        return products.Tensor(self.builder, value, self.builder.shape(value))

    def _softmax(self, value: int, axis: int) -> int:
        return products.softmax(self._tensor(value), axis).held_as(*self.builder.shape(value))

    def _keep(self, tensor: Tensor, origin: Origin | None) -> Tensor:
        self._known[id(tensor)] = tensor, origin
        return tensor

    def _update_views(self, changed: Tensor, value: int) -> None:
        """An in-place call also changes every tensor that shares its memory."""
        memory = changed.untyped_storage().data_ptr()
        for view, _ in list(self._known.values()):
            if view.untyped_storage().data_ptr() == memory:
                call = Call(_example_shape(changed), _example_shape(view))
                same_order = view.is_contiguous() and changed.is_contiguous()
                whole = same_order and view.numel() == changed.numel()
                layers = rearranged(call) if whole else []
                same = self.builder.add(layers[0], value) if layers else value
                self._keep(view, Origin(same) if whole else None)

    def _in_float64(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not self.follows(value) and value.is_floating_point():
            return value.detach().to("cpu", torch.float64)
        return value


def _axis(batch: Tensor, dim: int) -> int:
    if dim % batch.ndim == 0:
        raise InputError("it works along the batch axis")
    return dim % batch.ndim - 1


def _flat(values: list[Any]) -> list[Any]:
    return [item for v in values for item in (v if isinstance(v, list | tuple) else [v])]


def _example_shape(batch: Tensor) -> Shape:
    """A batch of numbers counts as one of vectors of length 1."""
    return example_shape("an example's shape", batch.shape[1:] or 1)
