"""The closed forms of the two-layer network in PyTorch. See `backends.two_layer` for the symbols.

A tile is one tensor (panels, d, columns), with a neuron in each column. Sparse products divide its
neurons into several panels, so that threads can work on their own. Dense products use one.
"""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ibpbench.backends.execution.interface import Examples, Runtime
from ibpbench.backends.network.networks import TwoLayerNet
from ibpbench.backends.network.perturbation import Clip
from ibpbench.backends.torch.columns import Columns
from ibpbench.backends.torch.products import DenseMatrix, Matrix, SparseMatrix, product
from ibpbench.backends.two_layer.gram import Neurons
from ibpbench.backends.two_layer.model import (
    TILE_MULTIPLE,
    Drift,
    Tile,
    TileWithGates,
    TwoLayerModel,
    tile_size,
)
from ibpbench.backends.two_layer.moved import Moved

# Sparse products are faster for data with less than this fraction of nonzero values, if the network
# is wide enough to make up for the time that finding those values takes.
SPARSE_DENSITY = 0.4
SPARSE_WIDTH = 256


def load(
    runtime: Runtime,
    net: TwoLayerNet,
    clip: Clip,
    x: NDArray[Any] | None,
    neurons: int,
    kind: Callable[..., "Kernels"] | None = None,
) -> TwoLayerModel:
    """The `Model` of `net`, in tiles of about `neurons`, fitted to the device and to `x`."""
    size = tile_size(net.width, neurons)
    kind = kind or Kernels
    kernels, custom = kind(), None
    if x is not None and runtime.dtype == np.float32:
        if runtime.device != "cpu":
            custom = kind(fused=_has_triton(runtime.device))
        elif net.width >= SPARSE_WIDTH and np.count_nonzero(x) < SPARSE_DENSITY * x.size:
            kernels = kind(sparse_panels=max(1, size // TILE_MULTIPLE))
    return TwoLayerModel(kernels, runtime, net, size, custom=custom)


def _has_triton(device: str) -> bool:
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    return has_bfloat16 and importlib.util.find_spec("triton") is not None


class PreparedBatch(NamedTuple):
    """Examples (n, d) with labels ±1 (n,), and `x` again as the `matrix` that multiplies tiles."""

    x: Tensor
    y: Tensor
    matrix: DenseMatrix | SparseMatrix
    boxes: dict[float, list[Matrix]]  # a cache of the clipped boxes' centres and radii, by ε


class Pull(NamedTuple):
    """The weighted examples that give the drift (b, μ) when multiplied by the gates A."""

    matrix: Matrix  # (d, n): b = a ∘ (matrix A)
    shrink: Tensor | Matrix | None  # (n,), or (d, n) for clipped boxes: μ = shrink A

    def for_one_panel(self) -> "Pull":
        shrink = self.shrink.for_one_panel if isinstance(self.shrink, Matrix) else self.shrink
        return Pull(self.matrix.for_one_panel, shrink)


@dataclass(frozen=True)
class Kernels:
    """See `two_layer.TileKernels`."""

    sparse_panels: int = 0  # 0 for dense products
    fused: bool = False  # whether `descend` is one Triton kernel
    arrays_per_tile = 1
    compiles_on_first_use = False

    def pack(self, w: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        return (w.reshape(self.sparse_panels or 1, -1, w.shape[1]).transpose(0, 2, 1),)

    def unpack(self, tile: Sequence[NDArray[Any]]) -> NDArray[Any]:
        (w,) = tile
        return w.transpose(0, 2, 1).reshape(-1, w.shape[1])

    def batch(self, examples: Examples) -> PreparedBatch:
        return PreparedBatch(examples.x, examples.y, self._matrix(examples.x), {})

    def margin_sums(
        self,
        tile: Tile,
        a: Tensor,
        batch: PreparedBatch,
        radii: Sequence[float],
        sums: Tensor | None,
    ) -> Tensor:
        (w,), a = tile, _by_panel(a, tile[0])
        products, signed_norms = batch.matrix.times(w), a * _norms(w) if any(radii) else a
        if sums is None:
            sums = products.new_zeros(len(radii), len(batch.y))
        for eps, total in zip(radii, sums, strict=True):
            z = torch.addcmul(products, batch.y[:, None], signed_norms, value=-eps)
            total += _row_sums(z.relu_(), a)
        return sums

    def norms(self, tile: Tile) -> Tensor:
        return _norms(*tile)

    def forward(
        self,
        tile: Tile,
        a: Tensor,
        batch: PreparedBatch,
        eps: Any,
        sums: Tensor | None,
        norms: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        (w,), a = tile, _by_panel(a, tile[0])
        z = self._pre_activations(w, a, batch, eps, norms)
        gates = z.relu_().bool()
        total = _row_sums(z, a)
        return total if sums is None else sums.add_(total), gates

    def loss(self, batch: PreparedBatch, sums: Tensor, scale: float) -> Tensor:
        return -functional.logsigmoid(scale * batch.y * sums).sum()

    def pull(self, batch: PreparedBatch, sums: Tensor, scale: float, eps: Any, rate: Any) -> Pull:
        weights = self._example_weights(batch, sums, scale, rate)
        weighted = batch.x * (weights * batch.y)[:, None]
        return Pull(self._matrix(weighted.T), None if eps is None else weights * eps)

    def drift(self, a: Tensor, gates: Tensor, pull: Pull) -> Drift:
        b, *mu = _unsigned_drift(gates, pull, a.dtype)
        return b.mul_(_by_panel(a, b)), *mu

    def gradient(self, tile: Tile, drift: Drift) -> Tile:
        (w,), (b, *mu) = tile, drift
        return (w.sign() * mu[0] - b if mu else -b,)

    def move(self, tile: Tile, drift: Drift, proximal: bool) -> Tile:
        (w,), (b, *mu) = tile, drift
        if mu and not proximal:
            w.addcmul_(w.sign(), mu[0], value=-1)
        w.add_(b)
        if mu and proximal:
            w.sub_(w.clamp(-mu[0], mu[0]))
        return tile

    def descend(self, tile: Tile, a: Tensor, gates: Tensor, pull: Pull, proximal: bool) -> Tile:
        (w,) = tile
        if (
            self.fused
            and isinstance(pull.matrix, DenseMatrix)
            and not isinstance(pull.shrink, Matrix)
        ):
            from ibpbench.backends.torch.fused import descend  # imports Triton

            descend(w[0], a, gates[0], pull.matrix.matrix.T, pull.shrink, proximal)
        elif proximal:
            self.move(tile, self.drift(a, gates, pull), proximal)
        else:  # one pass over the tile fewer than `drift` and `move` take
            b, *mu = _unsigned_drift(gates, pull, w.dtype)
            if mu:
                w.addcmul_(w.sign(), mu[0], value=-1)
            w.addcmul_(b, _by_panel(a, w))
        return tile

    def descend_moved(
        self, gated: Sequence[TileWithGates], moved: Moved, pull: Pull, proximal: bool
    ) -> list[tuple[Tile, Tensor]]:
        tiles, signs, norms, gates = zip(*gated, strict=True)
        if len(moved):
            columns, neurons = Columns([w for (w,) in tiles], moved), torch.from_numpy(moved)
            w, pull = columns.weights(), pull.for_one_panel()
            self.descend((w,), torch.cat(signs).take(neurons), columns.of(gates), pull, proximal)
            columns.write(w)
            norms = torch.stack(norms).put_(neurons, _norms(w)).unbind()
        return list(zip(tiles, norms, strict=True))

    def bound_sums(self, tile: Tile, a: Tensor, centre: Tensor, radius: Tensor) -> Tensor:
        w = tile[0][0]
        middle, spread = centre @ w, (radius @ w.abs()).mul_(a)
        return torch.stack([(middle - spread).relu_() @ a, (middle + spread).relu_() @ a])

    def gram_factors(self, neurons: Neurons, examples: Examples, eps: Any) -> tuple[Tensor, ...]:
        batch, (panels, _, columns) = self.batch(examples), neurons[0][0][0].shape
        shape = (1 if eps is None else 2, len(batch.y), len(neurons), panels, columns)
        factors = batch.x.new_empty(shape)
        for ((w,), a), slots in zip(neurons, factors.permute(2, 0, 3, 1, 4), strict=True):
            gates = self._pre_activations(w, _by_panel(a, w), batch, eps).gt_(0)
            slots[0] = gates
            if eps is not None:
                signs = w.sign()
                q = batch.matrix.times(signs).mul_(batch.y[:, None]).mul_(_by_panel(a, w))
                q.sub_(signs.abs_().sum(1, keepdim=True), alpha=eps / 2)
                torch.mul(q, gates, out=slots[1])
        return tuple(factors.flatten(2))

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return product(left, right)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def _pre_activations(
        self, w: Tensor, a: Tensor, batch: PreparedBatch, eps: Any, norms: Tensor | None = None
    ) -> Tensor:
        """The worst-case pre-activations z (panels, n, columns), or X Wᵀ if `eps` is None.

        The norms are computed first, because that pass brings `w` into the cache for the product.
        """
        if eps is None:
            return batch.matrix.times(w)
        shifts = ((_norms(w) if norms is None else norms) * a).mul_(eps)
        return batch.matrix.times(w).addcmul_(batch.y[:, None], shifts, value=-1)

    def _example_weights(
        self, batch: PreparedBatch, sums: Tensor, scale: float, rate: Any
    ) -> Tensor:
        """Each example's weight (n,) in the drift: rate m^-1/2 p, where p = sigmoid(-u)."""
        weights = (batch.y * sums).mul_(-scale).sigmoid_().mul_(scale * rate)
        # Arithmetic on subnormal numbers is slow, and these are far too small to move a weight.
        if weights.is_cpu:
            weights.masked_fill_(weights < torch.finfo(weights.dtype).tiny ** 0.75, 0)
        return weights

    def _matrix(self, matrix: Tensor) -> DenseMatrix | SparseMatrix:
        if self.sparse_panels:
            return SparseMatrix.of(matrix.contiguous(), self.sparse_panels)
        return DenseMatrix(matrix)


def _by_panel(a: Tensor, panels: Tensor) -> Tensor:
    return a.view(len(panels), 1, -1)


def _norms(w: Tensor) -> Tensor:
    """(panels, 1, columns): |w_r|₁. The one-pass form is not vectorised on the CPU."""
    if w.is_cpu:
        return w.abs().sum(1, keepdim=True)
    return torch.linalg.vector_norm(w, 1, dim=1, keepdim=True)


def _row_sums(activations: Tensor, a: Tensor) -> Tensor:
    """(n,): Σ_r a_r activations_ir, which may overwrite `activations`."""
    if len(a) == 1:
        return activations[0] @ a[0, 0]
    return activations.mul_(a).sum((0, 2))


def _unsigned_drift(gates: Tensor, pull: Pull, dtype: torch.dtype) -> Drift:
    """The drift before b is multiplied by the output signs: (a ∘ b, μ), or (a ∘ b,) at ε = 0."""
    ones = gates.view(torch.uint8).to(dtype)  # converting from bool is not vectorised
    b = pull.matrix.times(ones)
    if pull.shrink is None:
        return (b,)
    if isinstance(pull.shrink, Matrix):
        return b, pull.shrink.times(ones)
    return b, ones.mul_(pull.shrink[:, None]).sum(1, keepdim=True)
