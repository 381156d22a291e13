"""A CUDA graph on the CPU.

As on a card, a capture changes no memory and runs Python once, and a replay repeats the recorded
operations on the same addresses. A graph owns what was allocated during its capture, and nothing
else. What a card would refuse, or silently get wrong, raises `GraphError`.
"""

import weakref
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_INDEXING = aten.index.Tensor, aten.index_put.default, aten.index_put_.default

ALIVE = weakref.WeakSet()  # the graphs that would still hold memory on a card


class GraphError(RuntimeError):
    """A step does something that a graph cannot repeat."""


class Address:
    """Where a tensor's values are. It does not keep them alive."""

    def __init__(self, tensor):
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if (storage := self._storage()) is None:
            raise GraphError("the graph uses a tensor that has been freed")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self):
        self.calls = []  # (operation, arguments, options, results), with addresses for tensors
        self.pool = set()  # the storages that the capture allocated
        ALIVE.add(self)

    def replay(self):
        for operation, *recorded in self.calls:
            arguments, options, results = _mapped(Address, Address.tensor, recorded)
            fresh = _tensors(operation(*arguments, **options))
            for result, values in zip(results, fresh, strict=True):
                if result.data_ptr() != values.data_ptr():
                    result.copy_(values)


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode=None):
    """Stands in for `torch.cuda.graph`."""
    recorder = _Recorder(graph)
    try:
        # A tensor that is made without naming a device lands on "meta", which stands for the host.
        with pytest.MonkeyPatch.context() as patch, torch.device("meta"), recorder:
            for name in "numpy", "tolist", "cpu":  # these reach no operation
                patch.setattr(torch.Tensor, name, partial(_refuse, f"a read by the host ({name})"))
            for name in "tensor", "from_numpy":
                patch.setattr(torch, name, partial(_refuse, f"an upload ({name})"))
            patch.setattr(torch.cuda, "synchronize", partial(_refuse, "a wait by the host"))
            yield
    finally:
        for storage, before in recorder.overwritten.items():
            storage.copy_(before)
        recorder.overwritten.clear()


class _Recorder(TorchDispatchMode):
    """Runs each operation, for the shapes of its results, and notes what must be undone."""

    def __init__(self, graph):
        super().__init__()
        self._graph, self.overwritten = graph, {}

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        if _reads_values(operation, arguments):
            _refuse(f"a read by the host ({operation})")
        if operation is aten.lift_fresh.default:
            _refuse("an upload")
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*arguments, **options)
        for storage in _storages(_written(operation, arguments, options)) - self._graph.pool:
            if storage not in self.overwritten:
                self.overwritten[storage] = storage.clone()
        given = _mapped(torch.Tensor, Address, (arguments, options))
        results = operation(*arguments, **options)
        if any(tensor.is_meta for tensor in _tensors(results)):
            _refuse(f"an upload of what {operation} made on the host")
        self._graph.pool |= _storages(results) - _storages((arguments, options))
        self._graph.calls.append((operation, *given, list(map(Address, _tensors(results)))))
        return results


def _reads_values(operation, arguments):
    """Whether the host must see a tensor's values, to return them or to size the result."""
    if operation in _INDEXING:
        return any(index.dtype == torch.bool for index in _tensors(arguments[1]))
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags}
    )


def _written(operation, arguments, options):
    parameters = operation._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), arguments, strict=False))
    given |= options
    return [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]


def _mapped(kind, function, nest):
    """`nest` with `function` applied to each `kind` in it. torch's pytrees are far slower."""
    if isinstance(nest, (list, tuple)):
        return [_mapped(kind, function, item) for item in nest]
    if isinstance(nest, dict):
        return {name: _mapped(kind, function, item) for name, item in nest.items()}
    return function(nest) if isinstance(nest, kind) else nest


def _tensors(nest):
    found = []
    _mapped(torch.Tensor, found.append, nest)
    return found


def _storages(nest):
    return {tensor.untyped_storage() for tensor in _tensors(nest)}


def _refuse(what, *arguments, **options):
    raise GraphError(f"a graph cannot hold {what}")
