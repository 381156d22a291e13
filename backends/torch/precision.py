"""Fixing how torch computes products, and leaving no trace of that afterwards."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_TURN = threading.RLock()  # the settings belong to the whole process


@contextmanager
def products_in(precision: str, *, on_cpu: bool) -> Iterator[None]:
    """A context in which float32 products have the `precision` "ieee" or "tf32".

    On a GPU, cuDNN also keeps to algorithms that give the same bits every time, so that a resumed
    run is the same run. Another thread that enters meanwhile waits.

    torch's precision settings form a tree, in which one that is unset reads as its parent, and
    writing that value back on exit would leave it set. So parents are changed first, and a child
    only if it then still differs, which shows that it is set.
    """
    backends: Any = torch.backends
    if on_cpu:
        switches = [backends, backends.mkldnn.matmul, backends.mkldnn.conv]
    else:
        switches = [backends, backends.cudnn, backends.cuda.matmul, backends.cudnn.conv]
    wanted: list[tuple[Any, str, object]] = [(s, "fp32_precision", precision) for s in switches]
    if not on_cpu:
        wanted += [(backends.cudnn, "deterministic", True), (backends.cudnn, "benchmark", False)]
    with _TURN, ExitStack() as stack:
        for switch, name, value in wanted:
            if getattr(switch, name) != value:
                stack.callback(setattr, switch, name, getattr(switch, name))
                setattr(switch, name, value)
        yield
