"""The second half of a float32 step as one Triton kernel, which reads and writes each weight once.

The gates are 0 or 1, and a float32 is exactly the sum of three bfloat16s. So three products on the
tensor cores make every term exactly, which TF32 does not. Their accumulator truncates, however, and
that error would grow with the batch. So they sum one block of examples at a time, smallest pieces
first, and the blocks are added in ordinary float32.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# With 128 neurons, a block's sums would spill from the registers.
LAUNCH = {"feature_block": 64, "neuron_block": 64, "example_block": 64, "num_warps": 4}


def descend(
    w: Tensor, a: Tensor, gates: Tensor, weighted: Tensor, shrink: Tensor | None, proximal: bool
) -> None:
    """Update `w` (d, t) in place, as `TileKernels.move` does, for t neurons and n examples.

    The drift is b = a ∘ (weightedᵀ gates) and μ = shrinkᵀ gates. `a` is (t,), `gates` (n, t),
    `weighted` (n, d) and `shrink` (n,) or None. All must be contiguous.
    """
    dim, width = w.shape
    blocks = triton.cdiv(width, LAUNCH["neuron_block"]) * triton.cdiv(dim, LAUNCH["feature_block"])
    arrays = w, a, gates.view(torch.uint8), weighted, shrink
    kernel: Any = _descend
    kernel[(blocks,)](*arrays, len(gates), dim, width, proximal, **LAUNCH)


@triton.jit  # type: ignore[untyped-decorator]
def _descend(
    w_ptr: tl.tensor,
    a_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    weighted_ptr: tl.tensor,
    shrink_ptr: tl.tensor,
    count: tl.tensor,
    dim: tl.tensor,
    width: tl.tensor,
    proximal: tl.constexpr,
    feature_block: tl.constexpr,
    neuron_block: tl.constexpr,
    example_block: tl.constexpr,
) -> None:
    feature_blocks = tl.cdiv(dim, feature_block)
    features = tl.program_id(0) % feature_blocks * feature_block + tl.arange(0, feature_block)
    neurons = tl.program_id(0) // feature_blocks * neuron_block + tl.arange(0, neuron_block)
    is_feature, is_neuron = features[:, None] < dim, neurons[None, :] < width
    features = features.to(tl.int64)  # offsets into an array can pass 2³¹

    b = tl.zeros((feature_block, neuron_block), tl.float32)
    mu = tl.zeros((neuron_block,), tl.float32)
    for start in range(0, count, example_block):
        rows = start + tl.arange(0, example_block).to(tl.int64)
        gates_at = gates_ptr + rows[:, None] * width + neurons[None, :]
        gates = tl.load(gates_at, (rows[:, None] < count) & is_neuron, 0).to(tl.float32)
        weighted_at = weighted_ptr + rows[None, :] * dim + features[:, None]
        weighted = tl.load(weighted_at, (rows[None, :] < count) & is_feature, 0.0)
        high = weighted.to(tl.bfloat16)
        rest = weighted - high.to(tl.float32)
        middle = rest.to(tl.bfloat16)
        low = (rest - middle.to(tl.float32)).to(tl.bfloat16)
        ones = gates.to(tl.bfloat16)
        # Nested, because the compiler would make `b` the accumulator of a product that has none.
        b += tl.dot(high, ones, tl.dot(middle, ones, tl.dot(low, ones)))
        if shrink_ptr is not None:
            mu += tl.sum(tl.load(shrink_ptr + rows, rows < count, 0.0)[:, None] * gates, axis=0)

    w_at = w_ptr + features[:, None] * width + neurons[None, :]
    w = tl.load(w_at, is_feature & is_neuron)
    moved = w + b * tl.load(a_ptr + neurons[None, :], is_neuron)
    if proximal:
        moved -= tl.minimum(tl.maximum(moved, -mu[None, :]), mu[None, :])
    elif shrink_ptr is not None:
        moved -= tl.where(w > 0, mu[None, :], tl.where(w < 0, -mu[None, :], 0.0))
    tl.store(w_at, moved, is_feature & is_neuron)
