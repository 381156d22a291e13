"""Population statistics: what batch norms store after one pass with the weights held fixed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.compute.batch_norm import clean_pass
from ibpbench.backends.compute.forward import channels_last
from ibpbench.backends.compute.ops import Ops
from ibpbench.backends.execution.interface import Examples
from ibpbench.backends.layered.model import LayeredModel
from ibpbench.backends.network.graph import Graph
from ibpbench.backends.network.layers import Array, BatchNorm
from ibpbench.backends.objectives.augmentation import Augmentation


def population_statistics(
    model: LayeredModel,
    examples: Examples,
    batches: Sequence[NDArray[np.int64]],
    augmentation: Augmentation | None,
) -> list[Array]:
    """The mean over `batches` of each one's means and unbiased variances, in training mode.

    A batch counts by its size. It is augmented as in training, since the weights were fitted to the
    statistics of such batches.
    """
    ops, graph, put = model.kernels.ops, model.graph, model.runtime.put
    statistics_of, count = ops.compile(_of_one_batch, 2, False), sum(map(len, batches))
    totals = [0] * len(model.statistics)
    for key, rows in enumerate(batches):
        x = model.fixed.floats(ops, examples.x[put(rows)])
        found = statistics_of(ops, augmentation, graph, x, put(np.array(float(key))))
        totals = [total + len(rows) / count * new for total, new in zip(totals, found, strict=True)]
    return totals


def _of_one_batch(
    ops: Ops, augmentation: Augmentation | None, graph: Graph, x: Array, key: Array
) -> list[Array]:
    x = augmentation(ops, x, key) if augmentation else x
    norms = {node.index: node.layer for node in graph.nodes if isinstance(node.layer, BatchNorm)}
    forgetful = {
        index: replace(norm, momentum=1.0, mean=0 * norm.mean, variance=0 * norm.variance)
        for index, norm in norms.items()
        if not norm.frozen
    }
    return clean_pass(ops, graph.with_layers(forgetful), channels_last(ops, x)).statistics
