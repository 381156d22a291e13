"""Asking NVIDIA's driver what JAX cannot tell: the number of GPUs, and their free memory."""

import ctypes
from contextlib import ExitStack, suppress
from ctypes import byref, c_int, c_size_t, c_void_p

from ibpbench.errors import UnavailableError


def count() -> int:
    """The number of cards, found without opening any."""
    found = c_int()
    with suppress(OSError, UnavailableError):  # there is no driver, or it has no card
        _call("cuInit", 0)
        _call("cuDeviceGetCount", byref(found))
    return found.value


def memory(gpu: int) -> tuple[int, int]:
    """The free and the total bytes of a card that JAX has opened."""
    card, context, free, total = c_int(), c_void_p(), c_size_t(), c_size_t()
    with ExitStack() as stack:
        _call("cuDeviceGet", byref(card), gpu)
        _call("cuDevicePrimaryCtxRetain", byref(context), card)  # the one that JAX works in
        stack.callback(_call, "cuDevicePrimaryCtxRelease_v2", card)
        _call("cuCtxPushCurrent_v2", context)
        stack.callback(_call, "cuCtxPopCurrent_v2", byref(context))
        _call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value, total.value


def _call(function: str, *arguments: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise UnavailableError(f"the CUDA driver answered {function} with error {status}")
