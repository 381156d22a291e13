"""Branch and bound, depth first and on a batch of subproblems at a time.

This search only proposes splits and multipliers. `Cover` keeps the proof, so a fault here cannot
make a verdict wrong.

If few inputs can vary, it halves the input box and recomputes every intermediate bound. Otherwise
it splits an activation's interval, a ReLU's at 0, and enforces each half's constraint by a
multiplier β, as in β-CROWN. Once no unstable activation is left, it halves inputs there too.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.bounds.crown import Splits
from ibpbench.backends.layered.linear_bounder import Ascent, Proposal, kinks_of
from ibpbench.suite.certification.prover.cover import Cover, Cut, Proof, Subproblems
from ibpbench.suite.certification.prover.region import Region
from ibpbench.suite.certification.prover.rounding import Floats
from ibpbench.suite.certification.search.cutting import (
    cut_at,
    input_losses,
    narrow_and_attribute,
    unit_losses,
)
from ibpbench.suite.certification.search.relaxation import Relaxation, require_time
from ibpbench.suite.certification.search.unstable import UnstableNeurons

FEW_INPUTS = 10
MOST_BYTES = 2**30  # the search gives up when its open subproblems take more memory than this

_PATIENCE = 6  # further splits of a subproblem that lacks only the allowance for a run's rounding
_RATES = np.geomspace(0.25, 0.05, 10).tolist()
_INPUT_RATES = np.geomspace(0.3, 0.1, 4).tolist()
_ALPHA, _BETA, _SPLIT_SCALE = range(3)

# points (n, d) → one that is proved to be a counterexample, if any is
ConfirmAny: TypeAlias = Callable[[Floats], Floats | None]


class _WarmStart(NamedTuple):
    """An open subproblem, with its parent's optimised α, β and mix as the start for its own."""

    subproblem: int
    table: NDArray[np.float32]  # (3, unstable neurons): α, β, and the `Splits.scale` of each
    mix: NDArray[Any]
    splits_for_rounding: int = 0


class Branching:
    """The search for the rest of a `proof`, or for a counterexample."""

    def __init__(self, relaxation: Relaxation, proof: Proof) -> None:
        nonlinear, root = relaxation.linear.nonlinear, proof.root
        self._relaxation, self._unstable = relaxation, UnstableNeurons(nonlinear, root)
        columns = self._unstable.by_value
        self.cover = Cover(proof, columns)
        self._inputs = columns[0]
        self._by_input = len(self._inputs) <= FEW_INPUTS
        self._most_subproblems = MOST_BYTES // (28 * sum(map(len, columns.values())) + 1000)
        passes = {node.index: np.add(*root.box(*node.sources))[None] > 0 for node in nonlinear}
        table = np.pad(self._unstable.gathered(passes, 1), [(0, 2), (0, 0)])
        mix = np.ones((1, proof.claim.width))
        self._stack = [_WarmStart(n, table, mix) for n in range(len(proof.clauses))]

    def search(self, confirm: ConfirmAny, deadline: float) -> Floats | None:
        """Return a confirmed counterexample (d,), or None.

        None means that all subproblems are proved, one cannot be split, or too many are open.
        Past the `deadline` it raises `OutOfTimeError`. What was proved is kept either way.
        """
        try:
            return self._search(confirm, deadline)
        finally:
            self.cover.proof.accept(self.cover)

    def _search(self, confirm: ConfirmAny, deadline: float) -> Floats | None:
        relaxation, size = self._relaxation, self._relaxation.linear.boxes_at_a_time
        while 0 < len(self._stack) <= self._most_subproblems:
            require_time(deadline)
            self._stack, starts = self._stack[:-size], self._stack[-size:]
            subproblems, tables, mixes, spent = zip(*starts, strict=True)
            if max(spent) > _PATIENCE:
                self.cover.concede()
            batch, table, shares = self.cover.batch(subproblems), np.stack(tables, axis=1), {}
            if self._by_input:
                shares = narrow_and_attribute(relaxation, batch.region, self._inputs, deadline)
            ascent = self._ascent(batch.region, table, np.stack(mixes))
            proved, proposal = relaxation.close(self.cover, batch, ascent)
            if proved.all():
                continue
            candidate = relaxation.candidate(batch, proposal)
            if candidate is not None and (point := confirm(candidate)) is not None:
                return point
            # The worst goes on top, since a counterexample is likeliest there.
            rows = [row for row in np.argsort(-proposal.bounds[:, 0]).tolist() if not proved[row]]
            cuts, columns = self._cuts(batch.region, proposal, rows, shares)
            stuck = set(rows) - {cut.row for cut in cuts}
            if not all(self.cover.holds_over_reals(subproblems[row]) for row in stuck):
                break
            self._push_halves(batch, proposal, table, cuts, columns, spent)
            self._stack += [
                starts[row]._replace(splits_for_rounding=_PATIENCE + 1) for row in stuck
            ]
        return None

    def _ascent(self, region: Region, table: NDArray[np.float32], mix: NDArray[Any]) -> Ascent:
        alphas = self._unstable.scattered(table[_ALPHA])
        if self._by_input:
            return Ascent(_INPUT_RATES, alphas, mix=mix)
        splits = {}
        for index, scales in self._unstable.scattered(table[_SPLIT_SCALE]).items():
            box = region.box(*self._relaxation.steps.graph.node(index).sources)
            splits[index] = Splits(scales[:, 0], np.where(scales[:, 0] > 0, *box))
        return Ascent(_RATES, alphas, self._unstable.scattered(table[_BETA]), mix, splits)

    def _cuts(
        self, region: Region, proposal: Proposal, rows: list[int], shares: Mapping[int, Floats]
    ) -> tuple[list[Cut], dict[int, int]]:
        """Choose where to split the subproblems in `rows`. One that cannot be split is left out.

        For each split of an activation, the dictionary maps the row to the unit's column in
        `UnstableNeurons`.
        """
        graph, neurons, cuts, columns = self._relaxation.steps.graph, self._unstable, [], {}
        by_input = input_losses(region, self._inputs, proposal, shares)
        by_unit = neurons.gathered({} if self._by_input else unit_losses(proposal), len(by_input))
        for row in rows:
            cut = None
            if (by_unit[row] > 0).any():
                column = int(np.nanargmax(by_unit[row]))
                node, unit = graph.node(neurons.nodes[column]), neurons.units[column]
                if cut := cut_at(region, row, node.sources[0], unit, kinks_of(node)):
                    columns[row] = column
            if not cut and self._inputs.size:
                cut = cut_at(region, row, 0, self._inputs[by_input[row].argmax()])
            cuts += [cut] if cut else []
        return cuts, columns

    def _push_halves(
        self,
        batch: Subproblems,
        proposal: Proposal,
        table: NDArray[np.float32],
        cuts: list[Cut],
        columns: Mapping[int, int],
        spent: Sequence[int],
    ) -> None:
        count = len(batch.numbers)
        table[_ALPHA] = self._unstable.gathered(proposal.alphas, count)
        table[_BETA] = self._unstable.gathered(proposal.betas, count)
        # β is scaled by its unit's coefficient |μ|, so that one learning rate suits every split.
        units_of_beta = np.abs(self._unstable.gathered(proposal.coefficients, count))
        for (row, *_), halves in zip(cuts, self.cover.split(batch, cuts), strict=True):
            splits = spent[row] + self.cover.holds_over_reals(halves[0])
            for subproblem, side in zip(halves, (-1, 1), strict=True):
                start = _WarmStart(
                    subproblem, table[:, row].copy(), proposal.mix[row].copy(), splits
                )
                if (column := columns.get(row)) is not None:
                    start.table[_BETA, column] = 0
                    start.table[_SPLIT_SCALE, column] = side * units_of_beta[row, column]
                self._stack.append(start)
