"""Loss fusion (Xu et al., 2020): CROWN-IBP's bound on the loss itself, by one backward row."""

from ibpbench.backends.bounds.margins import centre_margins, difference_rows
from ibpbench.backends.network.head import split_head
from ibpbench.backends.network.layers import Array
from ibpbench.backends.objectives.batch import Batch

_NARROW = 1e-4  # below this radius, tanh(r) / r is taken as 1
_TINY = 1e-12  # the sum is positive, but for rounding


def fused_losses(batch: Batch, beta: Array) -> Array:
    """(n,): the log of an upper bound on 1 + Σ_k exp(-m_k) over the ε-boxes.

    Each exp(-m_k) is replaced by its chord over IBP's interval [l, l + 2r] for the margin m_k. The
    sum of the chords is linear in the margins, and its bound is `beta` times CROWN-IBP's plus
    1 - `beta` times IBP's.
    """
    ops, (_, head), propagation = batch.ops, split_head(batch.graph), batch.propagation
    lower = batch.margin_bounds()
    radius = centre_margins(ops, head, propagation.last, batch.y) - lower
    shift = ops.stop_gradient(ops.relu(ops.amax(-lower, 1)))  # lest exp overflow
    tops, tanh, is_wide = ops.exp(-lower - shift[:, None]), ops.tanh(radius), radius > _NARROW
    # The chord falls by exp(-l) (1 - exp(-2r)) / 2r for each unit of margin.
    slopes = tops * ops.where(is_wide, tanh / ops.where(is_wide, radius, 1), 1) / (1 + tanh)
    row = (slopes[:, :, None] * difference_rows(ops, head, batch.y)).sum(1)[:, None]
    gain = (slopes * radius).sum(1) - propagation.linear_spread(row)[:, 0]
    return shift + ops.log((ops.exp(-shift) + tops.sum(1) - beta * gain).clip(min=_TINY))
