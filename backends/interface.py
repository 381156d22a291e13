"""The one interface to every backend: NumPy arrays in, checked, and NumPy arrays out."""

import importlib
from collections.abc import Sequence
from enum import Enum
from typing import Any

from numpy.typing import ArrayLike, NDArray

from ibpbench.backends.differentiable import Differentiable
from ibpbench.backends.footprint import Footprint, StepShape, gram_bytes, training_footprint
from ibpbench.backends.inputs import (
    Clip,
    check_box,
    check_clip,
    check_examples,
    check_labels,
    check_network,
)
from ibpbench.backends.layered import LayeredModel
from ibpbench.backends.memory import require_memory
from ibpbench.backends.networks import Net, TwoLayerNet
from ibpbench.backends.optimizers import Optimizer
from ibpbench.backends.seam import Examples, Model, Runtime
from ibpbench.checks import non_negative, require_type
from ibpbench.errors import InputError

REFERENCE = "numpy"


class Use(Enum):
    """What a network is put on a device for."""

    BOUNDS = "bounds"
    GRADIENT = "gradients and training"
    GRAM = "Gram matrices"


class Backend:
    """A framework on a device, from `get_backend`.

    Examples `x` are (n, d) or (n, *input_shape). Labels `y` are (n,): ±1 for a network with one
    output, and class indices otherwise. Each example stands for the box of radius `eps` around it,
    cut to the range `clip` if that is given. Results have the backend's dtype.

    The public members are `name`, `device`, `dtype`, `bounds`, `margins`, `loss_and_grad`, `gram`
    and `differentiable`. The others serve the rest of the package, and may change.
    """

    def __init__(self, name: str, runtime: Runtime) -> None:
        self.name, self.device, self.dtype = name, runtime.device, runtime.dtype.name
        self.runtime = runtime

    def __repr__(self) -> str:
        return f"get_backend({self.name!r}, device={self.device!r}, dtype={self.dtype!r})"

    def bounds(
        self, net: Net, lower: ArrayLike, upper: ArrayLike
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """IBP bounds on the outputs over n boxes: each (n, outputs), or (n,) for one output."""
        lower, upper = check_box(net, lower, upper)
        with self.runtime.scope():
            low, high = self.load(net, Use.BOUNDS).bounds(lower, upper)
        return (low[:, 0], high[:, 0]) if net.outputs == 1 else (low, high)

    def margins(
        self, net: Net, x: ArrayLike, y: ArrayLike, *, eps: float, clip: Clip = None
    ) -> NDArray[Any]:
        """(n,): the IBP lower bound on y f, or the least on logit[y] - logit[k] over k ≠ y."""
        return self.rival_margins(net, x, y, radii=[eps], clip=clip)[0].min(axis=1)

    def loss_and_grad(
        self, net: Net, x: ArrayLike, y: ArrayLike, *, eps: float, clip: Clip = None
    ) -> tuple[float, tuple[NDArray[Any], ...]]:
        """Σ_i log(1 + Σ_{k≠y_i} exp(-margin_ik)), and its gradient for each of `net.parameters`."""
        eps = non_negative("eps", eps)
        with self.runtime.scope():
            model, examples = self._load_with(net, x, y, clip, Use.GRADIENT)
            loss, grads = model.loss_and_grad(examples, eps)
            return float(self.runtime.get(loss)), model.to_host(grads)

    def gram(
        self, net: Net, x: ArrayLike, y: ArrayLike, *, eps: float, clip: Clip = None
    ) -> NDArray[Any]:
        """(n, n): H_ij = <∂u_i/∂θ, ∂u_j/∂θ>, for the margins u and the trained parameters θ."""
        eps = non_negative("eps", eps)
        self.require_room_for_gram(len(check_examples(net, x)))
        with self.runtime.scope():
            model, examples = self._load_with(net, x, y, clip, Use.GRAM)
            return model.gram(examples, eps)

    def differentiable(self, net: Net) -> Differentiable:
        """The network's bounds as functions of this framework's own arrays, for a custom loss."""
        self._require_autodiff("differentiable bounds")
        check_network(net)
        return Differentiable(net, self.layered(net))

    def rival_margins(
        self, net: Net, x: ArrayLike, y: ArrayLike, *, radii: Sequence[float], clip: Clip = None
    ) -> NDArray[Any]:
        """(radii, n, rivals): the margin against each other class, in the order of the classes."""
        radii = [non_negative("eps", eps) for eps in radii]
        with self.runtime.scope():
            model, examples = self._load_with(net, x, y, clip, Use.BOUNDS)
            return model.margins(examples, radii)

    def layered(self, net: Net, clip: Clip = None) -> LayeredModel:
        """Either family as a stack of layers: for bounds by layer, any box, and input gradients."""
        with self.runtime.scope():
            return self._module("layered").load(self.runtime, net.as_network(), clip)

    def load(self, net: Net, use: Use, clip: Clip = None, x: NDArray[Any] | None = None) -> Model:
        """Put `net` on the device, with the kernels that suit it and its `use`.

        Given `x`, the model will see no other examples, and may fit its layout to their zeros.
        """
        if use is not Use.BOUNDS and not net.parameters:
            raise InputError(f"every layer of the network is frozen, which rules out {use.value}")
        # The tuned closed forms hold for whole boxes only. The reference's hold for any.
        if isinstance(net, TwoLayerNet) and (clip is None or self.name == REFERENCE):
            tiling = self.runtime.tiling(net.w.shape[1])
            neurons = (
                min(tiling.neurons, tiling.gram_neurons) if use is Use.GRAM else tiling.neurons
            )
            return self._module("two_layer").load(self.runtime, net, clip, x, neurons)
        if use is not Use.BOUNDS:
            self._require_autodiff(f"{use.value} for a general network")
        return self.layered(net, clip)

    def require_room_to_train(
        self, net: Net, x: NDArray[Any], clip: Clip, optimizer: Optimizer, step: StepShape
    ) -> None:
        """Refuse to train `net`, which is already in main memory, unless the rest fits too."""
        parameters = sum(array.size for array in net.parameters)
        tuned = isinstance(net, TwoLayerNet) and clip is None
        footprint = training_footprint(
            parameters, x.size, self.dtype, optimizer, step, tuned=tuned, gpu=self.device != "cpu"
        )
        self.require_room(
            footprint, "training this network", held=sum(a.nbytes for a in net.parameters)
        )

    def require_room_for_gram(self, count: int, remedy: str = "take a subset of them") -> None:
        """Refuse the Gram matrix of `count` examples unless it fits, with as much to work in."""
        size = gram_bytes(count, self.dtype)
        self.require_room(Footprint(size, size), f"the Gram matrix of {count:,} examples", remedy)

    def require_room(
        self,
        footprint: Footprint,
        task: str,
        remedy: str = "choose a smaller network, or fewer examples",
        held: int = 0,
    ) -> None:
        """Refuse `task` unless its footprint fits, less the bytes of main memory already `held`."""
        if self.device == "cpu":
            require_memory(footprint.host + footprint.device - held, task, remedy)
        else:
            require_memory(footprint.host - held, task, remedy)
            free = self.runtime.free_bytes()
            require_memory(footprint.device, f"{task} on {self.device}", remedy, free=free)

    def _load_with(
        self, net: Net, x: ArrayLike, y: ArrayLike, clip: Clip, use: Use
    ) -> tuple[Model, Examples]:
        x = check_examples(net, x)
        labels = check_labels(net, y, len(x))
        model = self.load(net, use, check_clip(clip, x), x)
        return model, model.examples(x, labels)

    def _module(self, family: str) -> Any:
        return importlib.import_module(f"ibpbench.backends.{self.name}.{family}")

    def _require_autodiff(self, use: str) -> None:
        if self.name == REFERENCE:
            raise InputError(f"the numpy backend does not offer {use}: use torch or jax")


def check_backend(backend: object) -> None:
    """Refuse what is not a backend, such as the name of one."""
    require_type("backend", backend, Backend, "what get_backend returns")
