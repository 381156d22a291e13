"""Fusing the elementwise work of a function, by tracing it once and handing that to Inductor.

A step is already written to be traced, for JAX. So it is recorded whole, with its attack, its
gradients and its update, and Dynamo need not understand the Python that walks the graph.
"""

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from ibpbench.errors import error_line

_OPTIONS = {
    "deterministic": True,  # never choose a kernel by timing it
    "layout_optimization": False,  # images already have their channels last
    # Recomputing a float32 map from the products' bfloat16 is cheaper than storing it.
    "realize_reads_threshold": 24,
    "realize_opcount_threshold": 150,
    "realize_acc_reads_threshold": 32,
}
_REPEATS = 64  # of a value, from which it is stored rather than recomputed
_LONGEST = 200  # operations in a formula that is used more than once
_ATEN = torch.ops.aten
_ALWAYS_STORED = _ATEN.convolution.default, _ATEN.mm.default, _ATEN.sum.dim_IntList


class _Slot(NamedTuple):
    """What a compilation assumes of one tensor among its arguments."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def fuse(function: Callable[..., Any], static: int, donate: bool) -> Callable[..., Any]:
    """See `Ops.fuse`."""

    def call(*arguments: Any) -> Any:
        leaves, structure = pytree.tree_flatten(arguments)
        like = next(x for x in leaves if isinstance(x, Tensor))
        leaves = [like.new_full((), x) if isinstance(x, float) else x for x in leaves]
        slots = [_Slot(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves]
        fused = _fused(function, structure, tuple(slots), torch.get_num_threads())
        return fused(*(x.contiguous() for x in leaves if isinstance(x, Tensor)))

    return call


@lru_cache(maxsize=16)
def _fused(
    function: Callable[..., Any], structure: pytree.TreeSpec, leaves: tuple[Any, ...], threads: int
) -> Callable[..., Any]:
    """`function` of the tensors for the slots in `leaves`. Kernels are made for `threads`."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    def unfused(*tensors: Tensor) -> Any:
        given = iter(tensors)
        filled = [next(given) if isinstance(x, _Slot) else x for x in leaves]
        return function(*pytree.tree_unflatten(filled, structure))

    result: Any = None  # the structure of what it returns

    def flat(*tensors: Tensor) -> list[Tensor]:
        nonlocal result
        outputs, result = pytree.tree_flatten(unfused(*tensors))
        return outputs

    slots = [x for x in leaves if isinstance(x, _Slot)]
    examples = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in slots]
    try:
        traced = make_fx(flat, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
        _store_intermediates(traced)
        kernels = _compiled(traced, examples)
    except Exception as error:  # compilers and users' objectives have no class of error in common
        message = f"training goes on without fusion, which raised {error_line(error)}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return unfused
    return lambda *tensors: pytree.tree_unflatten(kernels(*tensors), result)


def _compiled(traced: GraphModule, examples: list[Any]) -> Callable[..., Any]:
    """Kernels that give the same bits every time, from Inductor's cache on disk if it has them."""
    from torch._inductor import standalone_compile

    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")  # or threads would add scattered values in any order
    try:
        options = {"config_patches": _OPTIONS}
        return standalone_compile(
            traced, examples, dynamic_shapes="from_example_inputs", options=options
        )
    finally:
        torch.set_deterministic_debug_mode(before)


def _store_intermediates(traced: GraphModule) -> None:
    """Make Inductor store some values, rather than write their formulas into each of their uses.

    It writes out a shared formula anew each time, so each step of an attack, or each round of the
    noise's hash, would double the time of compiling.
    """
    from torch._inductor.inductor_prims import force_stride_order

    lengths: dict[Node, int] = {}  # of the formulas, when written out
    for node in list(traced.graph.nodes):
        if node.op != "call_function" or not isinstance(value := node.meta.get("val"), Tensor):
            continue
        length = 1 + sum(lengths.get(source, 0) for source in node.all_input_nodes)
        is_long = length > _LONGEST or value.dtype == torch.int32
        if (is_long and len(node.users) > 1) or _is_slow_to_repeat(node, value):
            with traced.graph.inserting_after(node):
                stored = traced.graph.call_function(force_stride_order)
            node.replace_all_uses_with(stored)
            stored.args = node, value.stride()
        elif node.target not in _ALWAYS_STORED:
            lengths[node] = length
    traced.recompile()


def _is_slow_to_repeat(node: Node, value: Tensor) -> bool:
    if node.target is _ATEN.clone.default:
        return True  # a read through another layout, as after `Flatten`, is not vectorised
    # What is broadcast, as a batch norm's scale is, would cost a root for each element of a map.
    results = (user.meta.get("val") for user in node.users)
    return any(isinstance(x, Tensor) and x.numel() >= _REPEATS * value.numel() for x in results)
