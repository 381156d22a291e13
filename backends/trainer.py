"""A network, its data and its optimiser, kept on a device while they are trained."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ibpbench.backends.backend import Backend, check_backend
from ibpbench.backends.compute.optimizers import Optimizer, State, map_arrays
from ibpbench.backends.execution.footprint import (
    StepShape,
    TrainingSize,
    require_room,
    training_footprint,
)
from ibpbench.backends.execution.guard import FallbackWarning, Trial, copy_to_host
from ibpbench.backends.execution.interface import Examples, Loop, Settings, StepKind
from ibpbench.backends.execution.steps import Group, Steps
from ibpbench.backends.layered.model import LayeredModel
from ibpbench.backends.layered.population import population_statistics
from ibpbench.backends.layered.step import is_worth_fusing
from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.inputs import Inputs, check_examples_and_labels
from ibpbench.backends.network.layers import Conv, Dense
from ibpbench.backends.network.networks import Net, TwoLayerNet, rebuilder
from ibpbench.backends.network.perturbation import UNCLIPPED, Perturbation
from ibpbench.backends.objectives.batch import boxes_used_by
from ibpbench.backends.objectives.loss import PLAIN_IBP, Loss
from ibpbench.backends.objectives.methods import Method
from ibpbench.errors import InputError

# The multiply-adds of the forward passes in one part of an epoch. That is about ten seconds of IBP
# on one core, and still so long on a GPU that waiting for it at the end costs little.
_WORK_IN_A_PART = 10**11


class _LoopKey(NamedTuple):
    kind: StepKind
    batch_size: int | None  # None for all the examples
    steps: int


class Trainer:
    """Takes many training steps in each call, on its own copy of the network's weights.

    On a GPU it uses the fast path, of CUDA graphs or XLA loops and custom kernels, unless `plain`
    is set. It first checks that path against the plain one (see `guard`). If the check fails, it
    warns, keeps the reason in `fallback`, and uses the plain path from then on.

    If the optimiser keeps an average, that is the network which is measured and returned.
    """

    def __init__(
        self,
        backend: Backend,
        net: Net,
        x: ArrayLike | Inputs,
        y: ArrayLike,
        optimizer: Optimizer,
        *,
        loss: Loss = PLAIN_IBP,
        perturbation: Perturbation = UNCLIPPED,
        tf32: bool = False,
        plain: bool = False,
        step: StepShape | None = None,
        evaluated: NDArray[np.int64] | None = None,
    ) -> None:
        """Load `net` and the data, unless steps of the shape `step` would not fit in memory.

        By default, `step` is a step on all the examples. Each step has its own radius, so only the
        kind of the `perturbation` counts. Margins are of the examples `evaluated`, or else of all.
        """
        check_backend(backend)
        x, labels = check_examples_and_labels(net, x, y, perturbation)
        boxes = perturbation.at(0.0)
        if tf32 and (backend.device == "cpu" or backend.dtype != "float32"):
            raise InputError("tf32 needs float32 on a GPU: turn it off, or change device or dtype")
        if tf32 and loss.bf16:
            raise InputError("bf16 leaves tf32 no products to act on: turn one of them off")
        if loss.bf16:
            backend.loader.require_bfloat16()
        if optimizer.name == "proximal" and (
            boxes != UNCLIPPED or not isinstance(net, TwoLayerNet)
        ):
            raise InputError("the proximal step is defined for an unclipped TwoLayerNet only")
        step = step or StepShape(len(labels))
        _require_room(backend, net, x, boxes, optimizer, loss, step)
        self._batch_size = step.batch_size
        self._runtime, self._optimizer, self._loss = backend.runtime, optimizer, loss
        self._plain, self._tf32 = plain or backend.device == "cpu", tf32
        self._fused = not plain and is_worth_fusing(net, loss, step.batch_size)
        self._rebuild = rebuilder(net)
        self._part_size = math.ceil(_WORK_IN_A_PART / (step.batch_size * _multiply_adds(net)))
        self.fallback: str | None = None
        self._loops: dict[_LoopKey, Loop] = {}
        with self._runtime.scope():
            self._model = backend.loader.for_gradients(net, boxes, x, plain_ibp=loss == PLAIN_IBP)
            self._examples = self._model.examples(x, labels)
            self._evaluated = self._examples if evaluated is None else self._some(evaluated)
            if frozen := loss.frozen_graph(net):
                on_device = frozen.map_arrays(self._runtime.put)
                self._model.fixed = self._model.fixed._replace(frozen=on_device)
            if isinstance(loss.objective, Method) and loss.objective.ranges:
                objective, values = loss.objective.without_tuned()
                self._loss = replace(loss, objective=objective)
                tuned = tuple(self._runtime.put(np.array(value)) for value in values)
                self._model.fixed = self._model.fixed._replace(tuned=tuned)
            params, statistics = self._model.params, self._model.statistics
            moments = optimizer.initial_moments(params, statistics)
            steps_taken = self._runtime.put(np.zeros(()))
            self._state = State(params, moments, steps_taken, statistics, [])

    def compile(self, steps: Steps, start: int = 0) -> None:
        """Do any compilation that `steps` need from `start` on, so that they can be timed alone."""
        needed = {key: group for _, key, group in self._groups(steps, start)}
        # A graph holds on to a step's memory, and a run never goes back to an earlier kind of step.
        self._loops = {key: loop for key, loop in self._loops.items() if key in needed}
        while missing := [key for key in needed if key not in self._loops]:
            key, prepare = missing[0], self._plain_loop if self._plain else self._fast_loop
            with self._runtime.scope(tf32=self._tf32):
                if loop := self._loop_of_any_length(key) or prepare(key.kind, *needed[key]):
                    self._loops[key] = loop
                self._runtime.wait(self._state.params)

    def advance(self, steps: Steps) -> None:
        """Take all of `steps`."""
        for _ in self.in_parts(steps):
            pass

    def in_parts(self, steps: Steps, start: int = 0) -> Iterator[int]:
        """Take `steps` from `start` on. After each part, wait, and yield how many are done.

        Parts follow from the sizes of the network and the batch, and never from the clock.
        """
        self.compile(steps, start)
        for done, key, group in self._groups(steps, start):
            with self._runtime.scope(tf32=self._tf32):
                self._adopt(self._loops[key](self._state, *group))
            if done % self._part_size == 0 or done == len(steps.eps):
                self._runtime.wait(self._state.params)
                yield done

    def use_population_statistics(self, batches: Sequence[NDArray[np.int64]]) -> None:
        """Until the next step, measure and return the network with the statistics of `batches`."""
        assert isinstance(self._model, LayeredModel), "only such a network has batch norms"
        with self._runtime.scope():
            self._model.statistics = population_statistics(
                self._model, self._examples, batches, self._loss.augmentation
            )

    def margins(self, radii: Sequence[float]) -> NDArray[Any]:
        """(radii, n, rivals): the training examples' margins, always at full precision."""
        with self._runtime.scope():
            return self._model.margins(self._evaluated, radii)

    def own_margins(self, eps: float) -> NDArray[Any]:
        """(n, rivals): the training examples' margins by the `criterion` of the loss."""
        with self._runtime.scope():
            if not isinstance(self._model, LayeredModel):
                return self._model.margins(self._evaluated, [eps])[0]
            if self._loss.is_users_own and not self._model.perturbation.is_ball:
                return self._attacked_in_own_boxes(self._model, eps)
            return self._model.margins_by(self._loss.criterion, self._evaluated, eps)

    def batch_margins(self, rows: NDArray[np.int64], eps: float) -> NDArray[Any]:
        """(k, rivals): the margins of k examples by the `criterion`, at their own statistics."""
        assert isinstance(self._model, LayeredModel), "only such a network has batch norms"
        with self._runtime.scope():
            model = copy.copy(self._model)
            model.statistics = population_statistics(model, self._examples, [rows], None)
            return model.margins_by(self._loss.criterion, self._some(rows), eps)

    def gram(self, rows: NDArray[np.int64], eps: float) -> NDArray[Any]:
        """(k, k): the Gram matrix of the k training examples with the indices `rows`."""
        with self._runtime.scope():
            return self._model.gram(self._some(rows), eps)

    def leave_fast_path(self) -> None:
        """Use the plain path for all later steps."""
        self._plain, self._loops = True, {}

    def network(self, *, to_resume: bool = False) -> Net | None:
        """A copy of the network as it stands, or None if a weight is no longer finite.

        `to_resume` gives the last step's own weights and running statistics.
        """
        source = self._state if to_resume else self._model
        with self._runtime.scope():
            parameters = self._model.to_host(source.params)
            statistics = [np.array(self._runtime.get(array)) for array in source.statistics]
        try:
            return self._rebuild(parameters, statistics)
        except InputError:
            return None

    def optimizer_state(self) -> dict[str, NDArray[Any]]:
        """Copies of the optimiser's arrays, laid out alike on every backend."""
        with self._runtime.scope():
            state = {"steps_taken": np.array(self._runtime.get(self._state.steps_taken))}
            for order, moment in enumerate(self._state.moments):
                for index, array in enumerate(self._model.to_host(moment)):
                    state[f"moment{order}.{index}"] = array
        return state

    def restore_optimizer(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Go back to what `optimizer_state` returned."""
        with self._runtime.scope():
            moments = []
            for order in range(self._optimizer.moment_count):
                count = sum(name.startswith(f"moment{order}.") for name in state)
                arrays = [state[f"moment{order}.{index}"] for index in range(count)]
                moments.append(self._model.to_device(arrays))
            steps_taken = self._runtime.put(state["steps_taken"])
        self._adopt(self._state._replace(moments=moments, steps_taken=steps_taken))

    def _some(self, rows: NDArray[np.int64]) -> Examples:
        (x, y), index = self._examples, self._runtime.put(rows)
        return Examples(x[index], y[index])

    def _attacked_in_own_boxes(self, model: LayeredModel, eps: float) -> NDArray[Any]:
        """(n, rivals): the least margins that an attack finds in the objective's own boxes."""
        ops, graph, radius = model.kernels.ops, model.graph, self._runtime.put(np.array(eps))
        boxes_of, parts = ops.compile(boxes_used_by, 3, False), []
        for rows in blocks(len(self._evaluated.y), self._batch_size):
            stored, y = self._evaluated.block(rows)
            x = model.fixed.floats(ops, stored)
            arrays = graph, x, y, radius, model.fixed.frozen
            boxes = boxes_of(self._loss.objective, ops, model.perturbation, *arrays)
            found = [model.kernels.attacked_margins(graph, low, high, y) for low, high in boxes]
            parts.append(np.min(model.to_host(found), axis=0))
        return np.concatenate(parts)

    def _adopt(self, state: State) -> None:
        self._state, count = state, len(state.params)
        arrays = state.moments[-1] if self._optimizer.average else state.params + state.statistics
        self._model.params, self._model.statistics = arrays[:count], arrays[count:]

    def _loop_of_any_length(self, key: _LoopKey) -> Loop | None:
        """A loop in use that can take these steps too. XLA's are compiled for one length."""
        alike = (loop for k, loop in self._loops.items() if k._replace(steps=key.steps) == key)
        return next((loop for loop in alike if loop.warm_up_steps is not None), None)

    def _plain_loop(
        self, kind: StepKind, rows: NDArray[np.int64] | None, settings: NDArray[np.float64]
    ) -> Loop:
        """The plain loop, compiled by real steps at learning rate 0.

        Those leave the weights as they are, so only the rest of the state is saved and restored.
        """
        loop = self._new_loop(kind, plain=True)
        first = slice(loop.warm_up_steps)
        idle = settings[first] * [name != "lr" for name in Settings._fields]
        saved = copy_to_host(self._runtime, self._state._replace(params=[]))
        after = loop(self._state, None if rows is None else rows[first], idle)
        restored = map_arrays(self._runtime.refill, after._replace(params=[]), saved)
        self._adopt(restored._replace(params=after.params))
        return loop

    def _fast_loop(
        self, kind: StepKind, rows: NDArray[np.int64] | None, settings: NDArray[np.float64]
    ) -> Loop | None:
        """The GPU's fast loop, compiled and checked. If the check fails, warn and return None."""
        fast, plain = self._new_loop(kind, plain=False), self._new_loop(kind, plain=True)
        rounded = self._tf32 or self._loss.bf16
        trial = Trial(self._runtime, self._state, self._optimizer, rows, settings, rounded=rounded)
        self.fallback = trial.fault(fast, plain)
        self._adopt(trial.restored())
        if self.fallback is None:
            return fast
        self.leave_fast_path()
        message = f"training goes on without the GPU's fast path, because {self.fallback}"
        warnings.warn(message, FallbackWarning, stacklevel=1)
        return None

    def _new_loop(self, kind: StepKind, *, plain: bool) -> Loop:
        fused = kind.fused and (self._runtime.device == "cpu" or not plain)
        step = self._model.step(replace(kind, plain=plain, fused=fused))
        return self._runtime.loop(step, self._model.fixed, self._examples, plain=plain)

    def _groups(self, steps: Steps, start: int) -> Iterator[tuple[int, _LoopKey, Group]]:
        """The calls that take `steps` from `start` on, each with how many are done after it."""
        robust, first = bool(steps.eps.any()), 0
        mixed = robust and bool(steps.kappa.any())
        for ramping, (rows, settings) in steps.groups(split_ramp=self._loss.follows_the_ramp):
            size, stop = None if rows is None else rows.shape[1], first + len(settings)
            fused = self._fused and size in (None, self._batch_size)  # not for one short batch
            kind = StepKind(self._optimizer, robust, mixed, self._loss, ramping, fused=fused)
            while start < stop:
                done = min(stop, (start // self._part_size + 1) * self._part_size)
                span = slice(start - first, done - first)
                group = None if rows is None else rows[span], settings[span]
                yield done, _LoopKey(kind, size, done - start), group
                start = done
            first = stop


def _multiply_adds(net: Net) -> int:
    """Those of the products in one example's forward pass, and at least 1."""
    if isinstance(net, TwoLayerNet):
        return net.w.size
    products = ((n.layer, n.shape) for n in net.graph.nodes)
    return 1 + sum(
        layer.weight.size * math.prod(shape[1:])
        for layer, shape in products
        if isinstance(layer, Dense | Conv)
    )


def _require_room(
    backend: Backend,
    net: Net,
    x: Inputs,
    boxes: Perturbation,
    optimizer: Optimizer,
    loss: Loss,
    step: StepShape,
) -> None:
    """Refuse to train `net` unless the whole run fits beside it, since the caller may keep it."""
    closed = loss == PLAIN_IBP and backend.loader.has_closed_forms(net, boxes)
    parameters = sum(array.size for array in net.parameters)
    size = TrainingSize(parameters, None if closed else net.as_network(), x, optimizer, loss, step)
    footprint = training_footprint(size, backend.dtype, gpu=backend.device != "cpu")
    require_room(backend.runtime, footprint, "training this network")
