"""A card for torch whose memory is the CPU's. Its graphs are those of `graphs`."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from tests.rehearsal import graphs


class Stream:
    """Work on the CPU is done at once, so there is nothing to wait for."""

    def wait_stream(self, other):
        pass


def install(patch, total_bytes):
    """Make `torch.cuda` show one card, until `patch` is undone."""
    answers = {
        "init": None,
        "device_count": 1,
        "current_device": 0,
        "graph_pool_handle": (0, 1),
        "get_device_capability": (7, 5),  # too old for Triton: see `triton_interpreted`
        "get_device_name": "rehearsed card",
        "get_device_properties": SimpleNamespace(total_memory=total_bytes),
        "mem_get_info": (total_bytes, total_bytes),
        "memory_allocated": 0,
        "memory_reserved": 0,
        "max_memory_allocated": 0,
        "empty_cache": None,
        "synchronize": None,
    }
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, lambda *device, answer=answer: answer)
    stand_ins = {
        "device": _on_the_card,
        "Stream": Stream,
        "current_stream": Stream,
        "stream": nullcontext,
        "CUDAGraph": graphs.Graph,
        "graph": graphs.capture,
    }
    for name, stand_in in stand_ins.items():
        patch.setattr(torch.cuda, name, stand_in)
    for name in "_cuda_endAllocateToPool", "_cuda_releasePool":
        patch.setattr(torch.cuda.memory, name, lambda device, pool: None)
    patch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    patch.setattr(torch.Tensor, "to", _to)


@contextmanager
def _on_the_card(index):
    """Within a GPU runtime's scope, code that asks where a tensor is takes the GPU's branch."""
    nested = "is_cpu" in vars(torch.Tensor)
    torch.Tensor.is_cpu = False
    try:
        yield
    finally:
        if not nested:
            del torch.Tensor.is_cpu


def _to(tensor, *arguments, **options):
    if arguments == ("cuda:0",):
        return tensor.clone()
    return torch._C.TensorBase.to(tensor, *arguments, **options)
