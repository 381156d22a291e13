"""A network, its data and its optimiser, kept on a device while they are trained."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ibpbench.backends.footprint import StepShape
from ibpbench.backends.guard import FallbackWarning, Trial, copy_to_host
from ibpbench.backends.inputs import Clip, check_clip, check_examples, check_labels
from ibpbench.backends.interface import Backend, Use, check_backend
from ibpbench.backends.networks import Net, TwoLayerNet
from ibpbench.backends.optimizers import Optimizer, State, map_arrays
from ibpbench.backends.seam import Loop, Settings, StepKind
from ibpbench.errors import InputError


@dataclass(frozen=True)
class Steps:
    """Consecutive steps, each on a batch's mean loss. `eps`, `lr` and `kappa` have one entry each.

    The batches cut `order` into runs of `batch_size`, and the last may be short. Without an
    `order`, every step takes all the examples.
    """

    eps: NDArray[np.float64]
    lr: NDArray[np.float64]
    kappa: NDArray[np.float64]
    order: NDArray[np.int64] | None = None
    batch_size: int = 0

    @classmethod
    def constant(
        cls,
        count: int,
        *,
        eps: float,
        lr: float,
        kappa: float = 0.0,
        order: NDArray[np.int64] | None = None,
    ) -> "Steps":
        """`count` steps with the same settings, which share `order` equally."""
        ones, batch_size = np.ones(count), 0 if order is None else len(order) // count
        return cls(eps * ones, lr * ones, kappa * ones, order, batch_size)

    def groups(self) -> Iterator[tuple[NDArray[np.int64] | None, NDArray[np.float64]]]:
        """The rows (steps, batch) and `Settings` (steps, columns) of each run of equal batches."""
        settings = np.stack([getattr(self, name) for name in Settings._fields], axis=1)
        if self.order is None:
            yield None, settings
            return
        whole = len(self.order) // self.batch_size
        full, short = np.split(self.order, [whole * self.batch_size])
        if len(full):
            yield full.reshape(whole, self.batch_size), settings[:whole]
        if len(short):
            yield short[None], settings[whole:]


class Trainer:
    """Advances many steps a call. It keeps no reference to the weights that it was given.

    On a GPU it takes the fast path, of graphs and custom kernels, unless it is told to be `plain`.
    If that path fails its trial, it warns, says why in `fallback`, and is plain from then on.
    """

    def __init__(
        self,
        backend: Backend,
        net: Net,
        x: ArrayLike,
        y: ArrayLike,
        optimizer: Optimizer,
        *,
        clip: Clip = None,
        tf32: bool = False,
        plain: bool = False,
        step: StepShape | None = None,
    ) -> None:
        """There must be room for steps of the shape `step`: by default, on all the examples."""
        check_backend(backend)
        x = check_examples(net, x)
        labels, clip = check_labels(net, y, len(x)), check_clip(clip, x)
        if tf32 and (backend.device == "cpu" or backend.dtype != "float32"):
            raise InputError("tf32 needs float32 on a GPU: turn it off, or change device or dtype")
        if optimizer.name == "proximal" and not (isinstance(net, TwoLayerNet) and clip is None):
            raise InputError("the gradient flow is defined for an unclipped TwoLayerNet only")
        backend.require_room_to_train(net, x, clip, optimizer, step or StepShape(len(x)))
        self._runtime, self._optimizer, self._tf32 = backend.runtime, optimizer, tf32
        self._plain, self._rebuild = plain or backend.device == "cpu", _rebuilder(net)
        self.fallback: str | None = None
        self._loops: dict[tuple[StepKind, tuple[int, ...]], Loop] = {}
        with self._runtime.scope():
            self._model = backend.load(net, Use.GRADIENT, clip, x)
            self._examples = self._model.examples(x, labels)
            params = self._model.params
            moments = [[0 * array for array in params] for _ in range(optimizer.moment_count)]
            self._state = State(params, moments, self._runtime.put(np.zeros(())))

    def compile(self, steps: Steps) -> None:
        """Do any compilation that `steps` need, so that `advance` can be timed alone."""
        needed = {self._loop_key(steps, *group): group for group in steps.groups()}
        # A graph holds on to a step's memory, and a run never goes back to an earlier kind of step.
        self._loops = {key: loop for key, loop in self._loops.items() if key in needed}
        while missing := [key for key in needed if key not in self._loops]:
            key, prepare = missing[0], self._plain_loop if self._plain else self._fast_loop
            with self._runtime.scope(tf32=self._tf32):
                if loop := prepare(key[0], *needed[key]):
                    self._loops[key] = loop
                self._runtime.wait(self._state.params)

    def advance(self, steps: Steps) -> None:
        """Take `steps`, and wait for the device once, at the end."""
        self.compile(steps)
        with self._runtime.scope(tf32=self._tf32):
            for rows, settings in steps.groups():
                loop = self._loops[self._loop_key(steps, rows, settings)]
                self._adopt(loop(self._state, rows, settings))
            self._runtime.wait(self._state.params)

    def margins(self, radii: Sequence[float]) -> NDArray[Any]:
        """(radii, n, rivals): the training examples' margins, always at full precision."""
        with self._runtime.scope():
            return self._model.margins(self._examples, radii)

    def network(self) -> Net | None:
        """A copy of the network as it stands, or None if a weight is no longer finite."""
        with self._runtime.scope():
            parameters = self._model.to_host(self._model.params)
        try:
            return self._rebuild(parameters)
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

    def _adopt(self, state: State) -> None:
        self._state, self._model.params = state, state.params

    def _plain_loop(
        self, kind: StepKind, rows: NDArray[np.int64] | None, settings: NDArray[np.float64]
    ) -> Loop:
        """Real steps compile all that later ones use. At rate 0, the weights need no saving."""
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
        """The GPU's own loop, compiled and tried; or None, after falling back."""
        fast, plain = self._new_loop(kind, plain=False), self._new_loop(kind, plain=True)
        trial = Trial(self._runtime, self._state, tf32=self._tf32)
        self.fallback = trial.fault(fast, plain, rows, settings)
        self._adopt(trial.restored())
        if self.fallback is None:
            return fast
        self._plain, self._loops = True, {}
        message = f"training goes on without the GPU's fast path, because {self.fallback}"
        warnings.warn(message, FallbackWarning, stacklevel=1)
        return None

    def _new_loop(self, kind: StepKind, *, plain: bool) -> Loop:
        step = self._model.step(replace(kind, plain=plain))
        return self._runtime.loop(step, self._model.fixed, self._examples, plain=plain)

    def _loop_key(
        self, steps: Steps, rows: NDArray[np.int64] | None, settings: NDArray[Any]
    ) -> tuple[StepKind, tuple[int, ...]]:
        robust = bool(steps.eps.any())
        kind = StepKind(self._optimizer, robust, mixed=robust and bool(steps.kappa.any()))
        return kind, (len(settings),) if rows is None else rows.shape


def _rebuilder(net: Net) -> Any:
    """`net.with_parameters`, but without keeping a wide network's weights alive."""
    if isinstance(net, TwoLayerNet):
        return TwoLayerNet(net.a[:, None], net.a).with_parameters
    return net.with_parameters
