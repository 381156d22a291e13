"""TAPS's margins: PGD inside the box that IBP gives for a hidden layer."""

from collections.abc import Sequence

from ibpbench.backends.bounds.margins import differences
from ibpbench.backends.compute.forward import forward
from ibpbench.backends.compute.ops import Box, Ops
from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.layers import Array, Dense
from ibpbench.backends.objectives.attack import worst_point
from ibpbench.backends.objectives.batch import Batch
from ibpbench.backends.objectives.layer_names import layer_index
from ibpbench.errors import InputError


def classifier_start(graph: Graph, dense_layers: int) -> int:
    """The index of the first of the last `dense_layers` dense layers on the trunk."""
    starts = [node.index for node in graph.trunk() if isinstance(node.layer, Dense)]
    if dense_layers > len(starts):
        raise InputError(
            f"taps has dense_layers={dense_layers}, but the network has only {len(starts)} "
            "outside residual blocks: give at most that"
        )
    return starts[-dense_layers]


def classifier_after(graph: Graph, layer: str) -> int:
    """The index of the node after the one called `layer`, which must lie on the trunk."""
    index = layer_index(graph, layer)
    if index not in [node.index for node in graph.trunk()[:-1]]:
        raise InputError(f"taps cannot split at {layer}, the last layer or one in a residual block")
    return index + 1


def latent_margins(
    batch: Batch, split: int, hidden: Box, connector: float, restarts: int, sizes: Sequence[float]
) -> Array:
    """(n, rivals): each margin at the point of a `hidden` box where PGD finds it lowest.

    That box bounds the input of the node with the index `split`. There is one attack for each
    example and rival, which runs `restarts` times with these step `sizes`.
    """
    ops, classifier = batch.ops, batch.graph.onwards(split)
    lower, upper = hidden
    count, rivals = len(lower), classifier.outputs - 1
    searches = ops.arange(count * rivals, lower)  # one for each example and rival
    owner, aim = searches // rivals, searches % rivals
    box, labels = (lower[owner], upper[owner]), batch.y[owner]
    is_aim = ops.arange(rivals, lower)[None] == aim[:, None]

    def aimed_margin(graph: Graph, z: Array) -> Array:
        return ops.where(is_aim, differences(ops, forward(ops, graph, z), labels), 0).sum(1)

    constant = classifier.map_arrays(ops.stop_gradient)
    starts = (batch.noise(box[0].shape) for _ in range(restarts))
    z = worst_point(ops, lambda z: -aimed_margin(constant, z), box, starts, sizes)
    return aimed_margin(classifier, _connected(ops, z, box, connector)).reshape(count, rivals)


def _connected(ops: Ops, z: Array, box: Box, connector: float) -> Array:
    """TAPS's gradient connector: return `z`, with derivatives by the ends l and u of `box`.

    With c = `connector`, ∂z/∂u = max(0, 1 - (u - z) / (c (u - l))), and ∂z/∂l has z - l in place of
    u - z. Where l = u, both are 1/2.
    """
    lower, upper = map(ops.stop_gradient, box)
    is_wide = upper > lower
    reach = connector * ops.where(is_wide, upper - lower, 1)
    for face, constant, distance in (box[0], lower, z - lower), (box[1], upper, upper - z):
        z = z + ops.where(is_wide, ops.relu(1 - distance / reach), 0.5) * (face - constant)
    return z
