"""The estimates of memory, against the peaks that the system measures."""

import json
import platform
import sys

import pytest

import ibpbench as ib
from ibpbench.backends.execution import footprint
from ibpbench.backends.machine.memory import resident_bytes, return_freed_memory
from tests.suite.sweep.commands import PATIENCE, process


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_estimate_covers_the_peak_and_is_not_far_above_it(monkeypatch):
    """The fixed allowance would hide any error in runs this small, so it is taken off."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that freed arrays leave at once
    with process("tests.suite.sweep.peaks") as child:
        printed, said = child.communicate(timeout=PATIENCE)
    assert child.returncode == 0, said
    for name, (peak, estimate) in json.loads(printed).items():
        assert peak <= estimate - footprint._TEMPORARIES + 2 * 10**7 <= 3 * peak, name


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have no trim")
def test_memory_that_was_freed_between_live_arrays_is_returned():
    arrays = [b"x" * (60_000 + index) for index in range(1000)]
    del arrays[::2]
    before = resident_bytes()
    return_freed_memory()
    assert before - resident_bytes() > 20_000_000


def test_padding_counts_even_if_the_output_is_small():
    net = ib.Network((1, 4, 4), [ib.MaxPool(2000, padding=1000), ib.Flatten()])
    assert net.outputs == 1
    assert footprint.values_per_example(net) > 2004**2
