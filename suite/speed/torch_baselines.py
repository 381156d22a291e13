"""The same work as a PyTorch user would write it, with autograd or with another tool."""

import math
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from ibpbench.backends.execution.interface import Runtime
from ibpbench.backends.network.layers import tracked
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.backends.objectives.methods import CrownIBP
from ibpbench.suite.formats.torch.writer import write_module
from ibpbench.suite.speed.workload import Contender, Workload, remembering

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # a batch's mean loss


def autograd_steps(work: Workload, runtime: Runtime) -> Contender:
    """The two-layer margin formula under plain autograd."""
    w, a = _two_layer_arrays(work, runtime)
    w.requires_grad_()

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return functional.softplus(-_margins(w, a, x, y, work.eps)).mean()

    return _steps("torch autograd", work, runtime, [w], loss)


def auto_lirpa_steps(work: Workload, runtime: Runtime) -> Contender:
    """As in auto_LiRPA's training example, with a clean pass only where batch norm needs one."""
    with warnings.catch_warnings(action="ignore"):
        from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm

        shape, device = work.net.input_shape, runtime.device
        example = torch.zeros(work.batches.shape[1], *shape, device=device)
        module, trained = _module(work, runtime)
        model = BoundedModule(module, example, device=device)
    model.train()
    identity = torch.eye(work.net.outputs, device=device)
    rivals = [[k for k in range(len(identity)) if k != label] for label in range(len(identity))]
    differences = torch.stack(
        [row - identity[ks] for row, ks in zip(identity, rivals, strict=True)]
    )
    has_batch_norm = bool(work.net.as_network().graph.arrays(tracked))

    def loss(x: Tensor, y: Tensor) -> Tensor:
        x = x.view(-1, *shape)
        if has_batch_norm:
            model(x)
        lower, upper = Perturbation(work.eps, work.clip).box(x)
        box = BoundedTensor(
            x, PerturbationLpNorm(norm=math.inf, eps=work.eps, x_L=lower, x_U=upper)
        )
        spec = y[:, None, None] if work.net.outputs == 1 else differences[y]
        margins, _ = model.compute_bounds(x=(box,), IBP=True, C=spec, method=None)
        if isinstance(work.objective, CrownIBP):
            linear, _ = model.compute_bounds(C=spec, method="backward", bound_upper=False)
            margins = (1 - work.progress) * linear + work.progress * margins
        first = torch.zeros(len(x), dtype=torch.long, device=device)
        return functional.cross_entropy(-functional.pad(margins, (1, 0)), first)

    params = list(model.parameters())
    for copy, original in zip(params, module.parameters(), strict=True):
        copy.requires_grad_(original.requires_grad)
    return _steps("auto_LiRPA", work, runtime, params[: len(trained)], loss)


def bound_propagation_steps(work: Workload, runtime: Runtime) -> Contender:
    """As in bound_propagation's README, for a network with one output."""
    with warnings.catch_warnings(action="ignore"):
        from bound_propagation import BoundModelFactory, HyperRectangle

    module, trained = _module(work, runtime)
    model = BoundModelFactory().build(module)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        bounds = model.ibp(HyperRectangle.from_eps(x, work.eps))
        margins = torch.where(y > 0, bounds.lower[:, 0], -bounds.upper[:, 0])
        return functional.softplus(-margins).mean()

    return _steps("bound_propagation", work, runtime, trained, loss)


def per_example_gram(work: Workload, runtime: Runtime, *, resident: bool) -> Contender:
    """As `our_gram` for the two-layer network, from `torch.func`'s per-example gradients."""
    examples, labels = work.x[work.batches[0]], work.y[work.batches[0]]

    def upload() -> tuple[Tensor, ...]:
        return *_two_layer_arrays(work, runtime), runtime.put(examples), runtime.put(labels)

    def margin(w: Tensor, a: Tensor, example: Tensor, label: Tensor) -> Tensor:
        return _margins(w, a, example[None], label[None], work.eps)[0]

    def gram() -> Any:
        with runtime.scope():
            gradients = torch.func.vmap(torch.func.grad(margin), (None, None, 0, 0))
            jacobian = gradients(*(kept or upload())).flatten(1)
            return runtime.get(jacobian @ jacobian.T)

    kept = upload() if resident else None
    return remembering("torch.func", gram)


def _two_layer_arrays(work: Workload, runtime: Runtime) -> tuple[Tensor, Tensor]:
    net: Any = work.net
    return runtime.put(net.w), runtime.put(net.a)


def _margins(w: Tensor, a: Tensor, x: Tensor, y: Tensor, eps: float) -> Tensor:
    s = torch.outer(y, a)
    return (s * torch.relu(x @ w.T - s * eps * w.abs().sum(1))).sum(1) / math.sqrt(len(a))


def _module(work: Workload, runtime: Runtime) -> tuple[nn.Sequential, list[Tensor]]:
    """The network as `torch.nn` layers, and its trained parameters."""
    module = write_module(work.net.as_network()).to(runtime.device, torch.float32)
    trained: list[Tensor] = [array for array in module.parameters() if array.requires_grad]
    for layer, following in pairwise(module):
        if isinstance(following, nn.BatchNorm1d | nn.BatchNorm2d):
            # Batch norm cancels this bias, so Adam would move it by rounding noise alone.
            layer.get_parameter("bias").requires_grad_(False)
    return module, trained


def _steps(name: str, work: Workload, runtime: Runtime, params: list[Any], loss: Loss) -> Contender:
    rule = torch.optim.Adam if work.optimizer.name == "adam" else torch.optim.SGD
    optimizer = rule(params, lr=work.lr)
    batches = [(runtime.put(work.x[rows]), runtime.put(work.y[rows])) for rows in work.batches]

    def run() -> None:
        with runtime.scope():
            for x, y in batches:
                optimizer.zero_grad()
                loss(x, y).backward()
                optimizer.step()
            runtime.wait(params)

    return Contender(name, run, lambda: [runtime.get(param) for param in params])
