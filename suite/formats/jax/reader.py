"""A JAX function as a checked network, and a network's weights as a tree for that function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.networks import Network
from ibpbench.errors import InputError
from ibpbench.suite.formats.jax.primitives import network
from ibpbench.suite.formats.jax.program import Step, constants, in_float64, traced
from ibpbench.suite.formats.logits import Logits
from ibpbench.suite.formats.readings import narrowest, require_same_outputs, sample_batches
from ibpbench.suite.formats.weights import Tensors, find_sources, written_back

_SQUASHINGS = ("softmax", "log_softmax", "logistic")
_WITH_WEIGHTS = ("dot_general", "conv_general_dilated", "add", "sub")


def read_function(function: Callable[[Any], Any], input_shape: Any) -> Network:
    """The network of a `function` of a batch.

    It is checked closely against JAX's own result for the jaxpr in float64, and that against the
    function itself, as far as its precision allows.
    """

    def trace(shape: Sequence[int]) -> list[Step]:
        return traced(lambda _, x: function(x), [], tuple(shape))

    batches = sample_batches(input_shape)
    net = network(steps := trace((1, *batches[0].shape[1:])))
    net.stated_precision = _precision(steps)
    outputs = [_outputs(trace(x.shape), x, net) for x in batches]
    require_same_outputs(net, batches, outputs, "function")
    with jax.default_matmul_precision("highest"):
        own = np.asarray(jax.jit(lambda x: function(x))(batches[0]), np.float64)
    ours = np.array([*map(net.squashed, outputs[0])]) if isinstance(net, Logits) else outputs[0]
    allowed = float(jnp.finfo(net.precision).eps) ** (1 / 3) * np.abs(ours).max()
    if not (gap := np.abs(own.reshape(ours.shape) - ours).max()) <= allowed:
        raise InputError(f"the function differs by {gap:.3g} from its own steps in float64")
    return net


def written_tree(net: Network, apply: Callable[[Any, Any], Any], tree: Any) -> Any:
    """`tree`, with the weights that make `apply(tree, x)` the function of `net`."""
    leaves, structure = jax.tree.flatten(tree)
    places = [index for index, leaf in enumerate(leaves) if _is_weight(leaf)]
    weights = [jnp.asarray(leaves[index]) for index in places]

    def with_weights(arrays: Sequence[Any]) -> Any:
        given = dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(structure, [given.get(*each) for each in enumerate(leaves)])

    def trace(arrays: Sequence[Any]) -> list[Step]:
        return traced(lambda given, x: apply(with_weights(given), x), arrays, (1, *net.input_shape))

    def read(tensors: Tensors) -> Graph:
        wide = (array.astype(jnp.promote_types(array.dtype, np.float32)) for array in weights)
        return network(trace(_replaced(list(wide), tensors))).graph

    graph = read_function(lambda x: apply(tree, x), net.input_shape).graph
    weighted = constants([step for step in trace(weights) if step.name in _WITH_WEIGHTS])
    tensors = {
        str(c.leaf): np.asarray(weights[c.leaf], float) for c in weighted if c.leaf is not None
    }
    values = written_back(net.graph, graph, find_sources(read, graph, tensors), tensors)
    return with_weights(_replaced(weights, values))


def _is_weight(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _replaced(arrays: Sequence[Any], tensors: Tensors) -> list[Any]:
    """`arrays` in their own types, with `tensors` at the positions that are their names."""
    return [jnp.asarray(tensors.get(str(k), array), array.dtype) for k, array in enumerate(arrays)]


def _precision(steps: Sequence[Step]) -> str:
    types = {step.dtype for step in steps} | {c.value.dtype for c in constants(steps)}
    floats = (np.dtype(each) for each in types if jnp.issubdtype(each, jnp.floating))
    return narrowest({dtype.name: dtype.itemsize for dtype in floats}, "function")


def _outputs(steps: Sequence[Step], x: NDArray[Any], net: Network) -> NDArray[Any]:
    """(n, outputs): the result of `steps`, without the squashing that `net` leaves out."""
    if steps[-1].shape[:1] != (len(x),):
        raise InputError("the function's result does not have one row for each example")
    squashings = (step for step in reversed(steps) if step.name in _SQUASHINGS)
    return in_float64(steps, x, next(squashings, None) if net.squashing else None).reshape(
        len(x), -1
    )
