"""Joining the backend's fast linear bounds to the prover, which checks them in float64.

The backend proposes Lagrange multipliers. The prover's dual bound for those multipliers then
tightens intermediate bounds, or proves subproblems of the branch-and-bound search.
"""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.backend import Backend
from ibpbench.backends.layered.linear_bounder import Ascent, Proposal
from ibpbench.backends.network.graph import Node
from ibpbench.backends.network.networks import Net
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.cover import Cover, Subproblems
from ibpbench.suite.certification.prover.disturbances import Disturbances
from ibpbench.suite.certification.prover.dual_steps import DualSteps, Multipliers
from ibpbench.suite.certification.prover.prover import Mask
from ibpbench.suite.certification.prover.region import Region
from ibpbench.suite.certification.prover.rounding import Floats


class OutOfTimeError(Exception):
    """The deadline has passed. What was proved before it stands."""


class Relaxation:
    """A network in two forms: the backend's `linear` bounder, and the prover's `steps`."""

    @np.errstate(over="ignore")  # weights past the backend's range only spoil its proposals
    def __init__(self, net: Net, backend: Backend, *, as_run: bool = False) -> None:
        self.linear = backend.loader.linear(net, "bounds past IBP")
        self._model = backend.loader.layered(net)
        network = net.as_network()
        self.steps = DualSteps(network.graph, Disturbances(network) if as_run else None)

    def narrow(
        self, region: Region, node: Node, rates: Sequence[float], deadline: float
    ) -> list[tuple[Indices, NDArray[np.floating]]]:
        """Tighten the bounds on a node's unstable inputs by CROWN, or by α-CROWN if given `rates`.

        The bounds are stored in `region`. For each block of units (n, m), it returns those units
        and the coefficients (n, 2 m, d) of their lower and upper bounds on the network's input.
        """
        found = []
        require_time(deadline)
        for units, proposal in self.linear.bound_unstable(region.box, node, rates):
            region.narrow(node.sources[0], units, _multipliers(proposal))
            found.append((units, proposal.on_input))
            require_time(deadline)
        return found

    def narrow_all(self, region: Region, rates: Sequence[float], deadline: float) -> None:
        """`narrow` each node in turn, wherever that may improve on IBP."""
        for node in self.linear.nonlinear:
            if node.index in self.linear.worth_tightening:
                self.narrow(region, node, rates, deadline)

    def close(self, cover: Cover, batch: Subproblems, ascent: Ascent) -> tuple[Mask, Proposal]:
        """Bound the clauses of the subproblems in `batch`, and remove the proved ones from `cover`.

        It returns the mask (n,) of the proved subproblems, and the backend's proposal.
        """
        rows, gaps = batch.weights[:, None], batch.gaps[:, None]
        proposal = self.linear.propose(batch.region.box, self.steps.graph.last, rows, gaps, ascent)
        return cover.close(batch, proposal.mix, _multipliers(proposal)), proposal

    def candidate(self, batch: Subproblems, proposal: Proposal) -> Floats | None:
        """A point (1, d) that the backend takes for a counterexample to its subproblem, or None.

        It tries each subproblem's centre and the corner at which its linear bound is least, and
        picks the point with the lowest margin.
        """
        lower, upper = batch.region.box(0)
        points = np.stack(
            [lower / 2 + upper / 2, np.where(proposal.on_input[:, 0] > 0, lower, upper)]
        )
        points = points.reshape(-1, lower.shape[1])
        outputs = self._model.outputs(points).reshape(2, len(lower), -1, 1)
        margins = ((batch.weights @ outputs)[..., 0] - batch.gaps).max(axis=2).ravel()
        worst = np.argsort(margins)[:1]
        return points[worst] if margins[worst] <= 0 else None


def require_time(deadline: float) -> None:
    """Raise `OutOfTimeError` once `time.monotonic()` has passed `deadline`."""
    if time.monotonic() > deadline:
        raise OutOfTimeError


def _multipliers(proposal: Proposal) -> dict[int, Multipliers]:
    by_node = proposal.multipliers.items()
    return {index: Multipliers(values, proposal.followed.get(index)) for index, values in by_node}
