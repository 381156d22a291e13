"""Repeating a step on a GPU as a CUDA graph: one launch a step, and no waiting for the device."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ibpbench.backends.compute.optimizers import State, arrays_in, map_arrays
from ibpbench.backends.execution.interface import Examples, Settings, Step


def take(examples: Examples, rows: Tensor | NDArray[np.int64]) -> Examples:
    """The batch of `examples` with these indices."""
    index = torch.as_tensor(rows, device=examples.x.device)
    return Examples(examples.x.index_select(0, index), examples.y.index_select(0, index))


class GraphLoop:
    """See `interface.Loop`. A graph works on fixed addresses, so inputs are copied to its own."""

    warm_up_steps: int | None = 2

    def __init__(self, step: Step, fixed: Any, examples: Examples) -> None:
        self._step, self._fixed, self._examples = step, fixed, examples
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(
        self, state: State, rows: NDArray[np.int64] | None, settings: NDArray[np.float64]
    ) -> State:
        inputs = [self._uploaded(settings).to(state.params[0].dtype)]  # examples may be bytes
        if rows is not None:
            inputs.append(self._uploaded(rows))
        first = 0
        if self._graph is None:
            # Private lists keep the tensors that the graph writes to alive for as long as it is.
            self._state = _relisted(state)
            self._inputs = [per_step[0].clone() for per_step in inputs]
            self._graph, first = self._step_and_capture(), 1
        _overwrite(self._state, state)
        for index in range(first, len(settings)):
            for slot, per_step in zip(self._inputs, inputs, strict=True):
                slot.copy_(per_step[index])
            self._graph.replay()
        return _relisted(self._state)

    def _uploaded(self, array: NDArray[Any]) -> Tensor:
        pinned = torch.from_numpy(array).pin_memory()
        return pinned.to(self._examples.x.device, non_blocking=True)

    def _step_and_capture(self) -> torch.cuda.CUDAGraph:
        """Take one real step, so that libraries set themselves up, and then record one."""
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):  # restores the stream even if the capture fails
                self._step_in_place()
                # JAX's threads may use the card meanwhile, and do not concern the capture.
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    self._step_in_place()
        except Exception:
            _leave_capture_mode(pool)
            raise
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        return graph

    def _step_in_place(self) -> None:
        scalars, *rows = self._inputs
        batch = take(self._examples, rows[0]) if rows else self._examples
        _overwrite(self._state, self._step(self._state, self._fixed, batch, Settings(*scalars)))


def _leave_capture_mode(pool: Any) -> None:
    """After a failed capture, torch 2.11 leaves its allocator recording, unable to free memory.

    See pytorch#180395. No public function ends the recording.
    """
    memory: Any = torch.cuda.memory
    device = torch.cuda.current_device()
    with suppress(RuntimeError):  # it had already ended, or never began
        memory._cuda_endAllocateToPool(device, pool)
        memory._cuda_releasePool(device, pool)


def _overwrite(target: State, source: State) -> None:
    for old, new in zip(arrays_in(target), arrays_in(source), strict=True):
        if new is not old:
            old.copy_(new)


def _relisted(state: State) -> State:
    return map_arrays(lambda tensor: tensor, state)
