"""The same work as a JAX user would write it."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ibpbench.backends.execution.interface import Runtime
from ibpbench.suite.speed.workload import Contender, Workload


def grad_steps(work: Workload, runtime: Runtime) -> Contender:
    """The two-layer margin formula under `jax.grad`, compiled, with the weights donated."""
    net: Any = work.net
    with runtime.scope():
        w, a = runtime.put(net.w), runtime.put(net.a)
        batches = [(runtime.put(work.x[rows]), runtime.put(work.y[rows])) for rows in work.batches]

    def loss(w: Array, a: Array, x: Array, y: Array) -> Array:
        s = jnp.outer(y, a)
        z = x @ w.T - s * work.eps * jnp.abs(w).sum(1)[None]
        return jax.nn.softplus(-(s * jax.nn.relu(z)).sum(1) / math.sqrt(len(a))).mean()

    @partial(jax.jit, donate_argnums=0)
    def step(w: Array, *rest: Array) -> Array:
        return w - work.lr * jax.grad(loss)(w, *rest)

    def run() -> None:
        nonlocal w
        with runtime.scope():
            for x, y in batches:
                w = step(w, a, x, y)
            runtime.wait([w])

    return Contender("jax.grad", run, lambda: [runtime.get(w).copy()])
