"""The neurons that branch and bound may split, gathered so that a subproblem stores no others."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.layered.linear_bounder import unstable
from ibpbench.backends.network.activations import Activation
from ibpbench.backends.network.graph import Node
from ibpbench.backends.network.layers import Product
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.region import Region


class UnstableNeurons:
    """The inputs of activations and products that are `unstable` on `root`, one to a column.

    Attributes:
        nodes, units: (columns,), the index of each column's node, and its unit in that node.
        by_value: the unstable units of each value of the graph, which also covers the network's
            input and the inputs of max pools.
    """

    def __init__(self, nonlinear: Sequence[Node], root: Region) -> None:
        self.by_value = {0: np.flatnonzero(np.less(*root.box(0)))}
        self._by_node: dict[int, Indices] = {}
        self._sizes: dict[int, int] = {}
        for node in nonlinear:
            (value,) = node.sources
            units = np.flatnonzero(mask := unstable(node, root.box(value)))
            self.by_value[value] = np.union1d(self.by_value.get(value, units), units)
            if isinstance(node.layer, Activation | Product):
                self._by_node[node.index], self._sizes[node.index] = units, mask.size
        self.nodes = np.array([index for index, units in self._by_node.items() for _ in units], int)
        self.units = np.array([unit for units in self._by_node.values() for unit in units], int)

    def gathered(self, by_node: Mapping[int, NDArray[Any]], count: int) -> NDArray[np.float32]:
        """The table (count, columns), from an array (count, 1, units) by node.

        A node that is missing from `by_node` gets zeros.
        """
        table = np.zeros((count, len(self.units)), np.float32)
        for index in self._by_node.keys() & by_node.keys():
            table[:, self.nodes == index] = by_node[index][:, 0, self._by_node[index]]
        return table

    def scattered(self, table: NDArray[np.float32]) -> dict[int, NDArray[np.float32]]:
        """The inverse of `gathered`, with zeros for the stable neurons."""
        by_node = {}
        for index, units in self._by_node.items():
            by_node[index] = np.zeros((len(table), 1, self._sizes[index]), np.float32)
            by_node[index][:, 0, units] = table[:, self.nodes == index]
        return by_node
