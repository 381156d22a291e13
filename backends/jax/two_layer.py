"""The closed forms of the two-layer network in JAX. See `backends.two_layer` for the symbols.

A tile is two arrays with a neuron in each row: the weights of the features that some example uses,
and those of the features that are zero throughout. The second kind takes no part in any product.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from ibpbench.backends.execution.interface import Examples, Runtime
from ibpbench.backends.jax.products import gated_sums_on_tensor_cores, product
from ibpbench.backends.network.networks import TwoLayerNet
from ibpbench.backends.network.perturbation import Clip
from ibpbench.backends.two_layer.gram import Neurons
from ibpbench.backends.two_layer.model import Drift, Tile, TileWithGates, TwoLayerModel, tile_size
from ibpbench.backends.two_layer.moved import Moved, by_tile

_FEATURE_MULTIPLE = 16  # whole vector registers, and fewer shapes to compile for

_GROUP = 64  # moved neurons are taken so many at a time, so that one compilation serves any number

_kernel = partial(jax.jit, static_argnames="self")
_in_place = partial(jax.jit, static_argnames=("self", "proximal"), donate_argnames="tile")


def load(
    runtime: Runtime, net: TwoLayerNet, clip: Clip, x: NDArray[Any] | None, neurons: int
) -> TwoLayerModel:
    """The `Model` of `net`, in tiles of about `neurons`, fitted to the device and to `x`."""
    dim = net.w.shape[1]
    size = tile_size(net.width, neurons)
    is_used = np.ones(dim, bool) if x is None else x.any(axis=0)
    count = _FEATURE_MULTIPLE * max(1, -(-int(is_used.sum()) // _FEATURE_MULTIPLE))
    used, idle = np.split(np.argsort(~is_used, kind="stable"), [count])
    on_tensor_cores = runtime.device != "cpu" and runtime.dtype == np.float32
    custom = Kernels(used, idle, on_tensor_cores)
    return TwoLayerModel(Kernels(used, idle), runtime, net, size, used, custom)


class Pull(NamedTuple):
    """The weighted examples that give the drift (b, μ) when multiplied by the gates A."""

    weighted: Array  # (n, d): b = a ∘ (A weighted)
    shrink: Array | None  # (n,): μ = A shrink


@dataclass(frozen=True)
class Kernels:
    """See `two_layer.TileKernels`. `used` and `idle` are the indices of each array's features.

    Only `pack` and `unpack` read those indices. They are left out of comparisons, so that different
    data sets share the compiled kernels.
    """

    used: NDArray[np.int64] = field(compare=False)
    idle: NDArray[np.int64] = field(compare=False)
    tensor_cores: bool = False
    arrays_per_tile = 2
    compiles_on_first_use = True

    def pack(self, w: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        return w.take(self.used, axis=1), w.take(self.idle, axis=1)

    def unpack(self, tile: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.hstack(tile).take(np.argsort(np.concatenate([self.used, self.idle])), axis=1)

    @_kernel
    def batch(self, examples: Examples) -> Examples:
        return Examples(examples.x.T, examples.y)

    @_kernel
    def margin_sums(
        self, tile: Tile, a: Array, batch: Examples, radii: Sequence[float], sums: Array | None
    ) -> Array:
        products, shifts = tile[0] @ batch.x, jnp.outer(a * _norms(tile), batch.y)
        total = jnp.stack([_column_sums(products - eps * shifts, a) for eps in radii])
        return total if sums is None else sums + total

    @_kernel
    def norms(self, tile: Tile) -> Array:
        return _norms(tile)

    @_kernel
    def forward(
        self,
        tile: Tile,
        a: Array,
        batch: Examples,
        eps: Any,
        sums: Array | None,
        norms: Array | None = None,
    ) -> tuple[Array, Array]:
        z = tile[0] @ batch.x
        if eps is not None:
            z -= jnp.outer(eps * a * (_norms(tile) if norms is None else norms), batch.y)
        total = _column_sums(z, a)
        return total if sums is None else sums + total, z > 0

    @_kernel
    def loss(self, batch: Examples, sums: Array, scale: float) -> Array:
        return -jax.nn.log_sigmoid(scale * batch.y * sums).sum()

    @_kernel
    def pull(self, batch: Examples, sums: Array, scale: float, eps: Any, rate: Any) -> Pull:
        weights = scale * rate * jax.nn.sigmoid(-scale * batch.y * sums)
        weighted = batch.x.T * (weights * batch.y)[:, None]
        return Pull(weighted, None if eps is None else weights * eps)

    @_kernel
    def drift(self, a: Array, gates: Array, pull: Pull) -> Drift:
        ones = gates.astype(a.dtype)
        if self.tensor_cores:
            b = a[:, None] * gated_sums_on_tensor_cores(gates, pull.weighted)
        else:
            b = a[:, None] * (ones @ pull.weighted)
        return (b,) if pull.shrink is None else (b, (ones @ pull.shrink)[:, None])

    @_kernel
    def gradient(self, tile: Tile, drift: Drift) -> Tile:
        (w, idle), (b, *mu) = tile, drift
        if not mu:
            return -b, jnp.zeros_like(idle)
        return mu[0] * jnp.sign(w) - b, mu[0] * jnp.sign(idle)

    @_in_place
    def move(self, tile: Tile, drift: Drift, proximal: bool) -> Tile:
        (w, idle), (b, *mu) = tile, drift
        if not mu:
            return w + b, idle
        if proximal:
            return tuple(part - part.clip(-mu[0], mu[0]) for part in (w + b, idle))
        return w + b - mu[0] * jnp.sign(w), idle - mu[0] * jnp.sign(idle)

    @_in_place
    def descend(self, tile: Tile, a: Array, gates: Array, pull: Pull, proximal: bool) -> Tile:
        return self.move(tile, self.drift(a, gates, pull), proximal)

    def descend_moved(
        self, gated: Sequence[TileWithGates], moved: Moved, pull: Pull, proximal: bool
    ) -> list[tuple[Tile, Array]]:
        done, size = [], len(gated[0].a)
        for (tile, a, norms, gates), span in zip(
            gated, by_tile(moved, len(gated), size), strict=True
        ):
            count = span.stop - span.start
            rows = np.full((size // _GROUP + 1, _GROUP), size, np.int32)  # past the end: dropped
            rows.flat[:count] = moved[span] % size
            groups = -(-count // _GROUP)
            done.append(self._descend_rows(tile, norms, a, gates, pull, rows, groups, proximal))
        return done

    @partial(_in_place, donate_argnames=("tile", "norms"))
    def _descend_rows(
        self,
        tile: Tile,
        norms: Array,
        a: Array,
        gates: Array,
        pull: Pull,
        rows: Array,
        groups: int,
        proximal: bool,
    ) -> tuple[Tile, Array]:
        """`descend` for the neurons in the first `groups` rows of `rows`, with their norms."""

        def descend_group(index: Array, old: tuple[Tile, Array]) -> tuple[Tile, Array]:
            taken = jax.tree.map(lambda v: v.take(rows[index], 0, mode="clip"), (old[0], a, gates))
            new = self.descend(*taken, pull, proximal)
            return jax.tree.map(
                lambda v, part: v.at[rows[index]].set(part, mode="drop"), old, (new, _norms(new))
            )

        return lax.fori_loop(0, groups, descend_group, (tile, norms))

    @_kernel
    def bound_sums(self, tile: Tile, a: Array, centre: Array, radius: Array) -> Array:
        w = tile[0]
        middle, spread = w @ centre.T, a[:, None] * (jnp.abs(w) @ radius.T)
        return jnp.stack([_column_sums(middle - spread, a), _column_sums(middle + spread, a)])

    @_kernel
    def gram_factors(self, neurons: Neurons, examples: Examples, eps: Any) -> tuple[Array, ...]:
        tile, a = jax.tree.map(lambda *parts: jnp.concatenate(parts), *neurons)
        x, y = examples
        z = product(x, tile[0])
        if eps is None:
            return ((z > 0).astype(z.dtype),)
        gates = (z - jnp.outer(y, eps * a * _norms(tile)) > 0).astype(z.dtype)
        signs = tuple(map(jnp.sign, tile))
        q = jnp.outer(y, a) * product(x, signs[0]) - eps / 2 * _norms(signs)[None]
        return gates, q * gates

    def product(self, left: Array, right: Array) -> Array:
        return product(left, right)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)


def _norms(tile: Tile) -> Array:
    """(neurons,): |w_r|₁."""
    return jnp.abs(tile[0]).sum(1) + jnp.abs(tile[1]).sum(1)


def _column_sums(z: Array, a: Array) -> Array:
    """(n,): Σ_r a_r relu(z_ri)."""
    return a @ jnp.maximum(z, 0)
