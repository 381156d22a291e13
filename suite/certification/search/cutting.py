"""The branching heuristic: split a subproblem where its linear bound loses most.

A poor choice costs time, but cannot make a verdict wrong.
"""

from collections.abc import Mapping

import numpy as np

from ibpbench.backends.layered.linear_bounder import Proposal
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.cover import Cut
from ibpbench.suite.certification.prover.region import Region
from ibpbench.suite.certification.prover.rounding import Floats
from ibpbench.suite.certification.search.relaxation import Relaxation

_LOWER_LINE_WEIGHT = 0.1  # a lower line loses less than an upper one, since α is already optimised


def unit_losses(proposal: Proposal) -> dict[int, Floats]:
    """By node, (n, 1, units): an estimate of what each unit's relaxation costs the bound."""
    return {
        index: np.maximum(-rows, _LOWER_LINE_WEIGHT * rows) * proposal.gaps[index][:, None]
        for index, rows in proposal.coefficients.items()
    }


def narrow_and_attribute(
    relaxation: Relaxation, region: Region, inputs: Indices, deadline: float
) -> dict[int, Floats]:
    """Tighten the bounds in `region` by CROWN, and attribute their widths to `inputs`.

    The result holds an array (n, units, inputs) for each node: the fraction of each unstable unit's
    width that is due to each input.
    """
    widths, shares = np.subtract(*region.box(0)[::-1])[:, None, inputs], {}
    members = np.arange(len(widths))[:, None]
    for node in relaxation.linear.nonlinear:
        spread = np.zeros((len(widths), relaxation.steps.sizes[node.sources[0]], len(inputs)))
        for units, rows in relaxation.narrow(region, node, (), deadline):
            below, above = np.split(np.abs(rows[:, :, inputs]), 2, axis=1)
            spread[members, units] = (below + above) * widths
        shares[node.index] = np.nan_to_num(spread / spread.sum(axis=2, keepdims=True))
    return shares


def input_losses(
    region: Region, inputs: Indices, proposal: Proposal, shares: Mapping[int, Floats]
) -> Floats:
    """(n, inputs): an estimate of what the width of each of `inputs` costs the bound.

    It adds the input's direct term to its `shares` of the `unit_losses`. After an overflow, the
    estimate is the width itself.
    """
    widths = np.subtract(*region.box(0)[::-1])[:, inputs]
    total = (np.abs(proposal.on_input[:, 0, inputs]) + 1e-9) * widths / 2
    for index, losses in unit_losses(proposal).items():
        if index in shares and losses.shape[2] == shares[index].shape[1]:
            total += (losses @ shares[index])[:, 0]
        elif index in shares:  # a max pool, whose losses go by window
            total += losses.sum(axis=2) * shares[index].mean(axis=1)
    return np.where(np.isfinite(total).all(axis=1, keepdims=True), total, widths)


def cut_at(
    region: Region, row: int, value: int, unit: int, kinks: tuple[float, ...] = ()
) -> Cut | None:
    """Split one unit's interval at a kink inside it, or else in the middle; None if too narrow."""
    lower, upper = (float(ends[row, unit]) for ends in region.box(value))
    points = (point for point in (*kinks, lower / 2 + upper / 2) if lower < point < upper)
    return next((Cut(row, value, unit, point) for point in points), None)
