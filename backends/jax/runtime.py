"""JAX on one device."""

import functools
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.execution.interface import (
    CPU_WORKSPACE,
    Examples,
    Loop,
    Step,
    Tiling,
    device_dtype,
    gpu_tiling,
)
from ibpbench.backends.execution.loops import PythonLoop
from ibpbench.backends.jax.loops import ScanLoop, take
from ibpbench.backends.machine import cards
from ibpbench.backends.machine.hardware import (
    allowed_cores,
    describe_processor,
    processor_has_bfloat16,
    threads_asked,
    usable_cores,
)
from ibpbench.backends.machine.memory import free_host_bytes
from ibpbench.errors import UnavailableError, error_line
from ibpbench.extras import install_command

NO_GPU_REMEDY = f"use the device cpu, or on a machine with a GPU run {install_command('cuda')}"

# XLA multiplies large tiles faster, but malloc returns much larger ones to the system at each call.
_CPU_TILE_BYTES = 2048 * 784 * 4
_THREAD_VARIABLES = "PJRT_NPROC", "NPROC"  # XLA takes no notice of OMP_NUM_THREADS
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_PLUGIN_LOG = logging.getLogger("jax._src.xla_bridge")
_START_ERRORS = RuntimeError, AssertionError  # the second if JAX_PLATFORMS leaves it no platform


def gpu_count() -> int:
    """The number of CUDA devices, of which JAX may have opened only some.

    If JAX cannot use them, an `UnavailableError` says why.
    """
    try:
        _devices("cuda")
    except UnavailableError as error:
        if _start():
            raise
        if cards.count():
            remedy = f"unset JAX_PLATFORMS, or run {install_command('cuda')}"
            raise UnavailableError(f"{error}: {remedy}") from error
        return 0
    return cards.count()


def _card(gpu: int) -> Any:
    """JAX's device for the card that the driver, and so torch, numbers `gpu`."""
    for device in _devices("cuda"):
        if device.local_hardware_id == gpu:
            return device
    raise UnavailableError(f"JAX has been told not to open cuda:{gpu}: choose another device")


def _devices(platform: str) -> Sequence[Any]:
    failure = _start()
    try:
        return jax.devices(platform)
    except _START_ERRORS as error:
        cause = failure or error_line(error)
        raise UnavailableError(f"JAX cannot start its {platform} platform ({cause})") from error


@functools.cache
def _start() -> str | None:
    """Start JAX, told not to take most of each card at once. Return what failed, if anything.

    JAX tells of a plugin's failure only now, by raising or logging it. Later it just lacks the
    platform.
    """
    failures: list[BaseException] = []

    def passes(record: logging.LogRecord) -> bool:
        if error := record.exc_info and record.exc_info[1]:
            failures.append(error)
        return not error

    if visible := os.environ.get("JAX_CUDA_VISIBLE_DEVICES"):  # JAX has it only as a flag
        jax.config.update("jax_cuda_visible_devices", visible)
    if usable_cores() < len(allowed_cores()):  # XLA knows of no cgroup's quota
        os.environ.setdefault(_THREAD_VARIABLES[0], os.environ.get("NPROC", str(usable_cores())))
    with ExitStack() as stack:
        if _PREALLOCATE not in os.environ:
            os.environ[_PREALLOCATE] = "false"
            stack.callback(os.environ.pop, _PREALLOCATE)
        _PLUGIN_LOG.addFilter(passes)
        stack.callback(_PLUGIN_LOG.removeFilter, passes)
        try:
            jax.devices()
        except _START_ERRORS as error:
            failures.append(error)
    return error_line(failures[0]) if failures else None


class Runtime:
    """See `interface.Runtime`."""

    def __init__(self, gpu: int | None, dtype: np.dtype[Any]) -> None:
        self.device, self.dtype = "cpu" if gpu is None else f"cuda:{gpu}", dtype
        self._on_cpu = gpu is None
        self._device = _devices("cpu")[0] if gpu is None else _card(gpu)

    @contextmanager
    def scope(self, *, tf32: bool = False) -> Iterator[None]:
        with (
            jax.enable_x64(self.dtype == np.float64),
            # A GPU's default is TF32. XLA's own kernels take "tensorfloat32" to forbid it.
            jax.default_matmul_precision("default" if tf32 else "highest"),
            jax.default_device(self._device),
        ):
            yield

    def put(self, array: NDArray[Any]) -> jax.Array:
        copy = np.array(array, device_dtype(array, self.dtype, np.int32), order="C")
        return jax.device_put(copy, self._device, may_alias=False)

    def refill(self, array: jax.Array, values: NDArray[Any]) -> jax.Array:
        array.delete()  # so that the device never holds both
        return self.put(values)

    def get(self, array: jax.Array) -> NDArray[Any]:
        # JAX caches the host's copy on the array, which for the weights would double their memory.
        return np.asarray(array if self._on_cpu else array.copy())

    def wait(self, arrays: Sequence[jax.Array]) -> None:
        jax.block_until_ready(arrays)

    def loop(self, step: Step, fixed: Any, examples: Examples, *, plain: bool) -> Loop:
        return PythonLoop(step, fixed, examples, take) if plain else ScanLoop(step, fixed, examples)

    def tiling(self, dim: int) -> Tiling:
        if not self._on_cpu:
            return gpu_tiling(dim, self._memory()[1])
        neurons = max(1, _CPU_TILE_BYTES // (max(dim, 784) * self.dtype.itemsize))
        return Tiling(
            CPU_WORKSPACE,
            examples=512,
            linear_examples=32,
            neurons=neurons,
            gram_examples=512,
            shares=4,
        )

    def hardware(self) -> str:
        if self._on_cpu:
            return describe_processor(threads_asked(_THREAD_VARIABLES))
        return self._device.device_kind

    def has_bfloat16(self) -> bool:
        if self._on_cpu:
            return processor_has_bfloat16()
        return float(self._device.compute_capability) >= 8

    def free_bytes(self) -> int:
        return free_host_bytes() if self._on_cpu else self._memory()[0]

    def release_memory(self) -> None:
        """JAX has no way to shrink its pool."""

    def peak_bytes(self) -> int | None:
        return (self._device.memory_stats() or {}).get("peak_bytes_in_use")

    def _memory(self) -> tuple[int, int]:
        """The bytes that JAX can still allocate on the GPU, and its limit on all allocations."""
        free, total = cards.memory(self._device.local_hardware_id)
        stats = self._device.memory_stats() or {}  # not every allocator keeps them
        limit, used = stats.get("bytes_limit", total), stats.get("bytes_in_use", 0)
        return min(limit, free + stats.get("pool_bytes", used)) - used, limit
