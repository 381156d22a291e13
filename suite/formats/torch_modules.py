"""Networks from and to `torch.nn.Module`s. torch is imported only when one of these is called."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ibpbench.backends.machine.memory import require_memory
from ibpbench.backends.network.layers import example_shape
from ibpbench.backends.network.networks import Arrays, Net, Network
from ibpbench.backends.numpy.rules import forward
from ibpbench.backends.registry import get_backend
from ibpbench.checks import require_type
from ibpbench.errors import InputError

TOLERANCE = 1e-9  # of the largest output, in float64


def from_torch(module: Any, input_shape: Sequence[int]) -> Network:
    """The function of `module` in eval mode, on examples of `input_shape`, with copied weights.

    Batch norm stays trainable, and a layer with a parameter that needs no gradient is frozen. The
    result is checked against the module, and what no layer computes is refused by name. A warning
    names any weights that will train otherwise than in the module.
    """
    get_backend("torch")  # which says what to do if torch is missing
    from ibpbench.suite.formats.torch.reader import read_module

    shape, rng = example_shape("input_shape", input_shape), np.random.default_rng(0)
    require_memory(5 * 8 * math.prod(shape), f"a batch of {shape}", "check input_shape")
    # The sizes differ, since a module that depends on the batch's size has no such network.
    batches = [rng.random((3, *shape)), rng.normal(scale=3, size=(2, *shape))]
    net, outputs, dropped_softmax, differences = read_module(module, batches)
    _require_same_outputs(net, batches, outputs)
    if dropped_softmax:
        warnings.warn("the final softmax is dropped: the network gives the logits", stacklevel=2)
    if differences:
        warnings.warn(
            "the network has the module's function, but will not train as the module does: "
            + "; ".join(differences),
            stacklevel=2,
        )
    return net


def to_torch(net: Net) -> Any:
    """`net` as a `torch.nn.Sequential` in eval mode on the CPU, with copied weights.

    It takes a batch of shape (n, *net.input_shape), and gives (n, net.outputs).
    """
    require_type("net", net, Net, "a TwoLayerNet or a Network")
    get_backend("torch")
    from ibpbench.suite.formats.torch.writer import write_module

    return write_module(net.as_network())


def _require_same_outputs(net: Network, batches: Arrays, outputs: Arrays) -> None:
    graph = net.graph.map_arrays(lambda array: array.astype(np.float64))
    for x, expected in zip(batches, outputs, strict=True):
        if not np.isfinite(expected).all():
            raise InputError("the module gives NaN or infinity on finite inputs")
        found = forward(graph, x)
        gap = np.abs(found - expected).max() if found.shape == expected.shape else np.inf
        if not gap <= TOLERANCE * np.abs(expected).max():
            raise InputError(
                f"the module differs by {gap:.3g} from the layers that it was seen to apply: it "
                "may be random, keep a state, or depend on the size of the batch"
            )
