"""IBP in float64 that rounds outwards, so that its intervals hold the real-valued network."""

import math

import numpy as np

from ibpbench.backends.machine.memory import blocks, require_memory
from ibpbench.backends.network.graph import Node
from ibpbench.backends.network.head import split_head
from ibpbench.backends.network.layers import Dense, held
from ibpbench.backends.network.networks import Network
from ibpbench.suite.certification.prover.claims import Claim, Indices
from ibpbench.suite.certification.prover.outward import (
    MOST_HELD,
    Rule,
    bias_of,
    comparisons_rule,
    is_finite,
    rule_of,
    unbounded_unless,
)
from ibpbench.suite.certification.prover.places import largest_array
from ibpbench.suite.certification.prover.rounding import Box, Floats, require_ieee_arithmetic


class Enclosure:
    """Intervals that provably contain weighted sums of the outputs of `net` over boxes."""

    def __init__(self, net: Network) -> None:
        require_ieee_arithmetic()
        counts = [array.size for array in net.graph.arrays(held)]
        weights = sum(min(count, MOST_HELD) for count in counts)
        sizes = [largest_array(node) for node in net.graph.nodes]
        widest = max([math.prod(net.input_shape), *sizes])
        # A block stays in the cache, unless reading the weights again for each would cost more.
        self._block_size = max(1, min(max(2**19, sum(counts) // 8), 2**25) // widest)
        identity = 0 if isinstance(net.graph.nodes[-1].layer, Dense) else net.outputs**2
        # A weight is held with its magnitude, each layer holds places or values for its units,
        # and a rule works in up to ten arrays.
        needed = 17 * weights + 40 * identity + 32 * sum(sizes) + 80 * self._block_size * widest
        require_memory(needed, "certifying this network", "choose a smaller one")
        self._body, head = split_head(net.graph)
        self._rules = {node.index: rule_of(node) for node in self._body.nodes}
        self._head = head.weight.astype(np.float64), bias_of(head)

    def differences(self, lower: Floats, upper: Floats, claim: Claim, cases: Indices) -> Box:
        """Lower and upper bounds (n, comparisons) on each w · y of `claim`, over boxes (n, d).

        `cases` (n,) gives each box's case. Each comparison is folded into the last layer. After an
        overflow the bounds are (-∞, ∞).
        """
        require_ieee_arithmetic()
        comparisons = np.arange(len(claim.gap_above))
        needed = 48 * len(comparisons) * self._head[0].shape[1]
        require_memory(needed, f"folding {len(comparisons):,} comparisons", "make fewer at once")
        least, most = (np.empty((len(cases), len(comparisons))) for _ in range(2))
        with np.errstate(all="ignore"):
            for case in np.unique(cases):
                sums = claim.weights(np.full_like(comparisons, case), comparisons)
                head = comparisons_rule(sums, claim.is_difference, *self._head)
                members = np.flatnonzero(cases == case)
                for block in blocks(len(members), self._block_size):
                    rows = members[block]
                    least[rows], most[rows] = self._propagate((lower[rows], upper[rows]), head)
        return least, most

    def _propagate(self, box: Box, head: Rule) -> Box:
        finite = np.ones((len(box[0]), 1), bool)

        def checked(node: Node, *boxes: Box) -> Box:
            box = self._rules[node.index](*boxes)
            finite[:] &= is_finite(box)
            return box

        box = head(self._body.output(checked, box))
        return unbounded_unless(finite & is_finite(box), box)
