"""The Triton kernel compiles for real cards. This needs Triton, so only `.ci/run` names it."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from ibpbench.backends.torch import fused
from scripts.gpu_check.measurements import KERNEL_VARIANTS

# Triton specialises on sizes that are 1 or a multiple of 16: (examples, features, neurons).
CASES = {
    "IBP": ((128, 784, 2048), True, False),
    "standard": ((115, 130, 63), False, False),
    "flow": ((1, 1, 1), True, True),
}
SHARED_BYTES = 99 * 1024  # what a block may have on the smallest cards that take the kernel


def compiled(patch, capability, sizes, shrinks, proximal):
    """What a call of `fused.descend` would launch on such a card."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps each device's kernels apart
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    run, kernels = fused._descend.run, []

    def only_compile(*arguments, **options):
        kernels.append(run(*arguments, **options | {"warmup": True}))

    patch.setattr(triton.runtime.driver, "_active", driver)
    patch.setattr(fused._descend, "run", only_compile)
    count, dim, width = sizes
    w, a, gates = torch.ones(dim, width), torch.ones(width), torch.ones(count, width).bool()
    shrink = torch.ones(count) if shrinks else None
    fused.descend(w, a, gates, torch.ones(count, dim), shrink, proximal)
    return kernels[0]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("capability", "product"), [(80, "mma.sync"), (90, "wgmma.mma_async")])
def test_the_kernel_compiles(capability, product, case, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = compiled(monkeypatch, capability, *CASES[case])
    assert kernel.asm["cubin"]
    assert product in kernel.asm["ptx"]
    assert kernel.metadata.shared <= SHARED_BYTES

    # The tensor cores start each block from zero, and never hold the running sum.
    program = kernel.asm["ttgir"]
    accumulators = re.findall(r"(?:tt\.dot|warp_group_dot) \S+, \S+, (%[\w#]+)", program)
    assert len(accumulators) == 3
    assert re.search(rf"{accumulators[0]} = arith.constant dense<0\.0", program)

    # An index is multiplied by a row's length in 64 bits.
    assert not re.search(r"arith\.muli .* : tensor<\S*xi32>", kernel.asm["ttir"])


def stack_bytes(kernel, folder):
    """A thread's local memory, which holds the values that spill from its registers."""
    (cubin := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


@pytest.mark.parametrize("shrinks", [True, False])
@pytest.mark.parametrize("capability", [80, 90])
def test_a_wide_step_spills_no_register(capability, shrinks, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = compiled(monkeypatch, capability, (128, 784, 2048), shrinks, proximal=False)
    assert stack_bytes(kernel, tmp_path) == 0


@pytest.mark.parametrize("changes", KERNEL_VARIANTS, ids=str)
def test_each_variant_that_a_card_tries_compiles(changes, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fused, "LAUNCH", fused.LAUNCH | changes)
    assert stack_bytes(compiled(monkeypatch, 90, *CASES["IBP"]), tmp_path) == 0
