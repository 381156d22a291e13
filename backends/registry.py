"""Finding a backend by name. A framework is imported only when it is asked for."""

import importlib
import re
import warnings

import numpy as np

from ibpbench.backends.backend import REFERENCE, Backend
from ibpbench.backends.loader import Framework, Loader
from ibpbench.errors import InputError, UnavailableError, require_known

# Each backend's folder, and its dtypes with the default first.
BACKENDS = {
    REFERENCE: ("float64",),
    "torch": ("float32", "float64"),
    "jax": ("float32", "float64"),
}


def get_backend(name: str = "torch", device: str = "cpu", dtype: str | None = None) -> Backend:
    """The backend `name` on `device`: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.

    `dtype` is "float32" or "float64", and defaults to float32 except on the NumPy reference.
    What is missing is an error. Only "auto" falls back to the CPU, with a warning that names the
    cause if a GPU is there but cannot be used.
    """
    require_known("backend", name, BACKENDS)
    dtype = BACKENDS[name][0] if dtype is None else dtype
    require_known(f"dtype for the {name} backend", dtype, BACKENDS[name])
    check_device_name(device)
    try:
        framework = importlib.import_module(f"ibpbench.backends.{name}.framework").FRAMEWORK
    except ImportError as error:
        raise UnavailableError(
            f"the {name} backend cannot be imported ({error}): install {name}, or choose another"
        ) from error
    runtime = framework.runtime(_gpu(name, device, framework), np.dtype(dtype))
    return Backend(Loader(name, framework, runtime))


def check_device_name(device: object) -> None:
    """Refuse what cannot name a device on any machine."""
    if not (isinstance(device, str) and re.fullmatch(r"cpu|auto|cuda(:[0-9]+)?", device)):
        raise InputError(f"unknown device {device!r}: choose from cpu, cuda, cuda:N, auto")


def _gpu(name: str, device: str, framework: Framework) -> int | None:
    """The index of the GPU that `device` means, or None for the CPU."""
    if device == "cpu":
        return None
    try:
        count = framework.gpu_count()
    except UnavailableError as error:
        if device != "auto":
            raise UnavailableError(f"device {device!r} is not available: {error}") from error
        warnings.warn(f"{name} runs on the CPU, because {error}", RuntimeWarning, stacklevel=3)
        return None
    if device == "auto":
        return 0 if count else None
    index = int(device.partition(":")[2] or 0)
    if index >= count:
        remedy = f"the last is cuda:{count - 1}" if count else framework.no_gpu_remedy
        raise UnavailableError(
            f"device {device!r} is not available: {name} sees {count} CUDA devices; {remedy}"
        )
    return index
