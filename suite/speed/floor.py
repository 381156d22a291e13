"""The floor on a dense step's time: its two matrix products alone, at the best rate found."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import torch

from ibpbench.backends.backend import Backend
from ibpbench.backends.compute.optimizers import State
from ibpbench.backends.execution.interface import Examples, Settings
from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.numpy.runtime import Runtime
from ibpbench.backends.torch.products import product
from ibpbench.suite.speed.timing import seconds_of
from ibpbench.suite.speed.workload import Contender, Workload

_TILES = 1024, 4096, 8192  # neurons; the whole width is tried too
_FINALISTS = 3


def floor_contenders(work: Workload, backends: Sequence[Backend]) -> list[Contender]:
    """The quickest few of every library, layout and tile size, after a brief trial of each.

    `backends` are torch and JAX, on one device.
    """
    if backends[0].device == "cpu":
        candidates = list(_cpu_candidates(work, backends))
    else:
        candidates = [_on_a_gpu(work, b, by_row) for b in backends for by_row in (True, False)]
    trials = [min(seconds_of(candidate) for _ in range(3)) for candidate in candidates]
    return [candidates[index] for index in np.argsort(trials)[:_FINALISTS]]


def _on_a_gpu(work: Workload, backend: Backend, by_row: bool) -> Contender:
    """W ← (W Xᵀ) X, or its transpose, in the loop that training uses and on the tensor cores.

    Each step needs the one before, so no compiler can drop it. X has orthonormal rows, so W stays
    finite. TF32 is the quickest product of float32 arrays, and no exact one beats it.
    """
    (w,), (count, batch), runtime = work.net.parameters, work.batches.shape, backend.runtime
    x = np.linalg.qr(np.random.default_rng(0).standard_normal((w.shape[1], batch)))[0].T
    settings = np.zeros((count, len(Settings._fields)))
    with runtime.scope():
        state = State([runtime.put(w if by_row else w.T)], [], runtime.put(np.zeros(())), [], [])
        examples = Examples(runtime.put(x), runtime.put(np.ones(batch)))
    loop = runtime.loop(partial(_projection, by_row), (), examples, plain=False)

    def run() -> None:
        nonlocal state
        with runtime.scope(tf32=True):
            state = loop(state, None, settings)
            runtime.wait(state.params)

    return Contender(f"{backend.name} in TF32, {'m×d' if by_row else 'd×m'}", run)


def _projection(by_row: bool, state: State, fixed: Any, examples: Examples, _: Settings) -> State:
    (w,), x = state.params, examples.x
    left, right = (w @ x.T, x) if by_row else (x.T, x @ w)
    in_place = isinstance(w, torch.Tensor)  # XLA reuses the memory by itself
    return state._replace(params=[torch.mm(left, right, out=w) if in_place else left @ right])


def _cpu_candidates(work: Workload, backends: Sequence[Backend]) -> Iterator[Contender]:
    width = len(work.net.parameters[0])
    for name, runtime, multiply in _libraries(backends):
        for size in sorted({min(size, width) for size in (*_TILES, width)}):
            for by_row in True, False:
                layout = f"{size}×d" if by_row else f"d×{size}"
                yield _products(f"{name}, {layout}", work, runtime, multiply, size, by_row)


def _libraries(backends: Sequence[Backend]) -> Iterator[tuple[str, Any, Callable[..., Any]]]:
    torch_runtime, jax_runtime = (backend.runtime for backend in backends)
    yield "torch", torch_runtime, torch.mm
    yield "oneDNN", torch_runtime, lambda left, right: product(left, right.T)
    yield "jax", jax_runtime, jax.jit(jax.numpy.matmul)
    yield "numpy", Runtime(None, np.dtype(np.float32)), np.matmul


def _products(
    name: str, work: Workload, runtime: Any, multiply: Callable[..., Any], size: int, by_row: bool
) -> Contender:
    """W Xᵀ and G X for each tile of W, or their transposes. G stands for the weighted gates."""
    (w,), x = work.net.parameters, work.x[work.batches[0]]
    rng = np.random.default_rng(0)
    with runtime.scope():
        examples, transposed, pairs = runtime.put(x), runtime.put(x.T), []
        for span in blocks(len(w), size):
            tile, gates = w[span], rng.standard_normal((span.stop - span.start, len(x)))
            if by_row:
                pairs += [(runtime.put(tile), transposed), (runtime.put(gates), examples)]
            else:
                pairs += [(examples, runtime.put(tile.T)), (transposed, runtime.put(gates.T))]

    def run() -> None:
        with runtime.scope():
            for left, right in pairs * len(work.batches):
                result = multiply(left, right)
            runtime.wait([result])

    return Contender(name, run)
