"""What the readers of torch modules and of JAX functions share: the check, and the precision."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.machine.memory import require_memory
from ibpbench.backends.network.layers import example_shape
from ibpbench.backends.network.networks import Arrays, Network
from ibpbench.backends.numpy.rules import forward
from ibpbench.errors import InputError

TOLERANCE = 1e-9  # of the largest output, in float64
DROPPED_SOFTMAX = "the final softmax is dropped: the network gives the logits"


def sample_batches(input_shape: Any) -> list[NDArray[np.float64]]:
    """Two batches, of different sizes, since a model that depends on the size has no network."""
    shape, rng = example_shape("input_shape", input_shape), np.random.default_rng(0)
    require_memory(5 * 8 * math.prod(shape), f"a batch of {shape}", "check input_shape")
    return [rng.random((3, *shape)), rng.normal(scale=3, size=(2, *shape))]


def require_same_outputs(net: Network, batches: Arrays, outputs: Arrays, model: str) -> None:
    """Refuse `net` unless it gives the `outputs` that the user's `model` gave on `batches`."""
    graph = net.graph.map_arrays(lambda array: array.astype(np.float64))
    for x, expected in zip(batches, outputs, strict=True):
        if not np.isfinite(expected).all():
            raise InputError(f"the {model} gives NaN or infinity on finite inputs")
        found = forward(graph, x)
        gap = np.abs(found - expected).max() if found.shape == expected.shape else np.inf
        if not gap <= TOLERANCE * np.abs(expected).max():
            raise InputError(
                f"the {model} differs by {gap:.3g} from the layers that it was seen to apply: it "
                "may be random, keep a state, or depend on the size of the batch"
            )


def narrowest(widths: Mapping[str, int], model: str) -> str:
    """The precision of a `model` that rounds to some types, given with their `widths` in bytes."""
    narrow = sorted(name for name, width in widths.items() if width < 4)
    if narrow not in ([], ["float16"], ["bfloat16"]):  # no one bound covers these
        names = " and ".join(narrow)
        raise InputError(f"the {model} rounds to {names}: keep to float16, or to bfloat16")
    return min(widths, key=widths.__getitem__)
