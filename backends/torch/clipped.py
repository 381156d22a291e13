"""The two-layer network's closed forms for boxes that are cut to a range, on the CPU.

A clipped box has a centre C_i and a radius R_i for each feature, so each pass takes two products:

    z   = C Wᵀ - s ∘ (R |W|ᵀ)
    b_r = m^-1/2 Σ_i p_i A_ir s_ir C_i
    μ_r = m^-1/2 Σ_i p_i A_ir R_i        now one for each weight

The other symbols are those of `backends.two_layer`. Every zero in the data has the same interval,
so C and R are each a constant plus a matrix that is as sparse as the data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from numpy.typing import NDArray
from torch import Tensor

from ibpbench.backends.execution.interface import Runtime
from ibpbench.backends.network.networks import TwoLayerNet
from ibpbench.backends.network.perturbation import Clip
from ibpbench.backends.torch import two_layer
from ibpbench.backends.torch.products import ShiftedMatrix
from ibpbench.backends.torch.two_layer import Kernels, PreparedBatch, Pull
from ibpbench.backends.two_layer.model import Tile, TwoLayerModel


def load(
    runtime: Runtime, net: TwoLayerNet, clip: Clip, x: NDArray[Any] | None, neurons: int
) -> TwoLayerModel:
    """`two_layer.load`, with these kernels if there is a `clip`."""
    kernels = Kernels if clip is None else partial(ClippedKernels, clip=clip)
    return two_layer.load(runtime, net, clip, x, neurons, kernels)


@dataclass(frozen=True)
class ClippedKernels(Kernels):
    """See `two_layer.TileKernels`. They give no Gram matrix."""

    clip: tuple[float, float] = field(kw_only=True)

    def margin_sums(
        self,
        tile: Tile,
        a: Tensor,
        batch: PreparedBatch,
        radii: Sequence[float],
        sums: Tensor | None,
    ) -> Tensor:
        total = torch.stack([self.forward(tile, a, batch, eps or None, None)[0] for eps in radii])
        return total if sums is None else sums.add_(total)

    def pull(self, batch: PreparedBatch, sums: Tensor, scale: float, eps: Any, rate: Any) -> Pull:
        if eps is None:
            return super().pull(batch, sums, scale, eps, rate)
        weights = self._example_weights(batch, sums, scale, rate)
        pairs = zip(self._boxes(batch.x, eps), (weights * batch.y, weights), strict=True)
        centres, radii = (
            ShiftedMatrix(self._matrix((rest * factors[:, None]).T), shared * factors)
            for (rest, shared), factors in pairs
        )
        return Pull(centres, radii)

    def gram_factors(self, *_: Any) -> NoReturn:
        raise NotImplementedError("the Gram matrix of clipped boxes has no closed form")

    def _pre_activations(
        self, w: Tensor, a: Tensor, batch: PreparedBatch, eps: Any, norms: Tensor | None = None
    ) -> Tensor:
        if eps is None:
            return batch.matrix.times(w)
        if eps not in batch.boxes:
            batch.boxes[eps] = [
                ShiftedMatrix(self._matrix(rest), shared.repeat(rest.shape[1]))
                for rest, shared in self._boxes(batch.x, eps)
            ]
        centres, radii = batch.boxes[eps]
        spreads = radii.times(w.abs()).mul_(a)
        return centres.times(w).addcmul_(batch.y[:, None], spreads, value=-1)

    def _boxes(self, x: Tensor, eps: float) -> list[tuple[Tensor, Tensor]]:
        """For the centres and then the radii: a matrix (n, d), and the constant to add to it."""
        low, high = self.clip

        def box(x: Tensor) -> tuple[Tensor, Tensor]:
            down, up = (x - low).clamp_(max=eps), (high - x).clamp_(max=eps)
            return x + (up - down) / 2, (up + down) / 2

        pairs = zip(box(x), box(x.new_zeros(()).clamp_(low, high)), strict=True)
        return [(whole - shared, shared) for whole, shared in pairs]
