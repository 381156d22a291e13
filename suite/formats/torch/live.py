"""Bounds of a live torch module, and trained weights written back into one."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ibpbench.backends.bounds.propagation import Bound
from ibpbench.backends.layered.differentiable import Differentiable
from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.layers import BatchNorm
from ibpbench.backends.network.networks import Network
from ibpbench.backends.registry import get_backend
from ibpbench.suite.evaluation import without_final_sigmoid
from ibpbench.suite.formats.readings import DROPPED_SOFTMAX, sample_batches
from ibpbench.suite.formats.torch.reader import checked_reading, read_module
from ibpbench.suite.formats.torch.ties import RELEASED
from ibpbench.suite.formats.weights import Place, Source, Tensors, find_sources, written_back

_STATISTICS = ("running_mean", "running_var")


class Bounded:
    """Bounds on `module` as it is at each call, whose gradients reach its own parameters.

    Boxes, labels and `bound` are as in `Differentiable`. A batch norm in eval mode has its stored
    statistics. One in training mode has those of the examples `x`, by default the boxes' centres.
    Only the module's own forward pass stores statistics.
    """

    def __init__(self, module: nn.Module, input_shape: Any) -> None:
        self.module, self._input_shape = module, input_shape
        self._reading = _Following(module, input_shape)

    def bounds(
        self, lower: Tensor, upper: Tensor, *, bound: Bound = "ibp", x: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Lower and upper bounds on the outputs, each (n, outputs)."""
        training = True if x is None else x
        return self._current().bounds((), lower, upper, bound=bound, training=training)

    def margins(
        self,
        lower: Tensor,
        upper: Tensor,
        y: Tensor,
        *,
        bound: Bound = "ibp",
        x: Tensor | None = None,
    ) -> Tensor:
        """(n, rivals): lower bounds on the margin against each other class."""
        training = True if x is None else x
        return self._current().margins((), lower, upper, y, bound=bound, training=training)

    def _current(self) -> Differentiable:
        if self._reading.is_stale():
            self._reading = _Following(self.module, self._input_shape)
        return self._reading


class _Following(Differentiable):
    """One reading of `module`. It takes its arrays from the module, and not from `params`."""

    def __init__(self, module: nn.Module, input_shape: Any) -> None:
        net, _, differences = checked_reading(module, input_shape)
        notices = [line for line in differences if line.startswith(RELEASED)]
        for notice in [DROPPED_SOFTMAX, *notices] if net.squashing else notices:
            warnings.warn(notice, stacklevel=4)
        first = next(module.parameters(), torch.empty(0))
        backend = get_backend("torch", str(first.device), str(first.dtype).removeprefix("torch."))
        super().__init__(net, backend.loader.differentiable(net, "bounds"))
        self._module, self._layout = module, _layout(module)
        self._constants = [tensor.detach().clone() for tensor in _constants(module)]
        sources = _sources(module, net).items()
        with backend.runtime.scope():  # which leaves inference mode
            self._sources = {place: self._on_device(source) for place, source in sources}

    def is_stale(self) -> bool:
        """Whether the module has changed in more than the tensors that are followed."""
        return _layout(self._module) != self._layout or not all(
            map(torch.equal, _constants(self._module), self._constants)
        )

    def filled(self, params: object) -> Graph:
        graph, tensors = self._model.graph, _followed(self._module)
        changes: dict[int, dict[str, Any]] = {
            node.index: {"frozen": True} for node in graph.of_kind(BatchNorm)
        }
        for (index, name), (key, positions, signs) in self._sources.items():
            change, layer = changes.setdefault(index, {}), graph.node(index).layer
            array = (
                tensors[key] if positions is None else Source(key, positions, signs).picked(tensors)
            )
            change[name] = array.reshape(getattr(layer, name).shape)
            if key.endswith(_STATISTICS) and isinstance(layer, BatchNorm):
                change["frozen"] = not self._module.get_submodule(key.rpartition(".")[0]).training
        return graph.with_layers({i: replace(graph.node(i).layer, **c) for i, c in changes.items()})

    def _on_device(self, source: Source) -> Source:
        """`source` as tensors, or as None where the array is the whole tensor, as most are."""
        whole = np.arange(_followed(self._module)[source.name].numel())
        if np.array_equal(source.positions.ravel(), whole) and (source.signs == 1).all():
            return Source(source.name, None, None)
        return Source(source.name, *self._model.to_device([source.positions, source.signs]))


def write_into(module: nn.Module, net: Network) -> None:
    """Give `module` the weights and statistics of `net`, or refuse and leave it as it is."""
    own = without_final_sigmoid(checked_reading(module, net.input_shape).net).as_network()
    new, tensors = without_final_sigmoid(net).as_network(), _followed(module)
    values = written_back(new.graph, own.graph, _sources(module, own), _on_host(tensors))
    with torch.no_grad():
        for name, value in values.items():
            tensors[name].copy_(torch.from_numpy(value))


def _sources(module: nn.Module, net: Network) -> dict[Place, Source]:
    batches = sample_batches(net.input_shape)[:1]

    def read(tensors: Tensors) -> Graph:
        marked = read_module(module, batches, tensors).net
        return (without_final_sigmoid(marked) if net.squashing else marked).as_network().graph

    tensors = _on_host(_followed(module))
    variances = [name for name in tensors if name.endswith("running_var")]
    return find_sources(read, net.graph, tensors, variances)


def _followed(module: nn.Module) -> dict[str, Tensor]:
    """The tensors that training changes, by their names."""
    parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
    return parameters | {
        name: b for name, b in module.named_buffers() if name.endswith(_STATISTICS)
    }


def _constants(module: nn.Module) -> list[Tensor]:
    counted = (*_STATISTICS, "num_batches_tracked")
    buffers = [buffer for name, buffer in module.named_buffers() if not name.endswith(counted)]
    return buffers + [p for p in module.parameters() if not p.requires_grad]


def _layout(module: nn.Module) -> list[object]:
    tensors = (*module.named_parameters(), *module.named_buffers())
    described = ((name, t.shape, t.dtype, t.device, t.requires_grad) for name, t in tensors)
    return [*module.modules(), *described]


def _on_host(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: tensor.detach().cpu().double().numpy() for name, tensor in tensors.items()}
