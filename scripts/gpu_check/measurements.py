"""The jobs that measure a GPU: the long runs, and the time of a step under several settings."""

import itertools
import os
import shutil
import subprocess
import sys
import time
from unittest.mock import patch

import numpy as np

import ibpbench as ib
from ibpbench.suite.models.architectures import Architecture
from ibpbench.suite.speed.timing import interleaved, median_and_spread
from ibpbench.suite.speed.workload import Contender, deep_workload, our_steps, two_layer_workload
from scripts.gpu_check.correctness import swept
from scripts.gpu_check.jobs import ROOT, Setup

# Changes to the launch of torch's fused kernel.
KERNEL_VARIANTS = [
    {"neuron_block": 128, "num_warps": 8},
    {"feature_block": 128, "num_warps": 8},
    {"example_block": 32},
    {"num_stages": 1},  # no pipelining, which is the first thing to try if a long step mismatches
]


def paper(setup: Setup, backend: str) -> None:
    """Several runs share the card, so their errors count and their times do not."""
    size = setup.size("--width 80000 --seeds 3", tiny="--width 8 --seeds 1 --limit 16 --epochs 1")
    flags = f"sweep paper --eps 0 0.001 0.01 0.04 --eval-every 10 {size} --backend {backend}"
    workers = min(4, setup.share_of_cores())
    swept(setup.scratch / backend, f"{flags} --device {setup.device} --workers {workers}")


def cnn7(setup: Setup, products: str) -> None:
    """The run outlives its stage, so that one which is stopped goes on from its checkpoint."""
    folder = setup.size(ROOT / "runs", tiny=setup.scratch) / f"cnn7-{products}"
    tiny = "--data mnist-2v5 --limit 16 --width 4 --epochs 3 --ramp 1 --milestones 2"
    flags = f"sweep cnn7-mnist --only objective=ibp eps=0.3 {setup.size('', tiny=tiny)}"
    flags += f" --backend {setup.backends[0]} --device {setup.device} --checkpoint-seconds 20"
    (run,) = swept(folder, flags + " --bf16" * (products == "bf16")).itertuples()
    print(f"Certified test error {run.test_certified_error:.2%}, where Shi et al. have 6.90%.")
    print(f"{run.seconds / 60:.1f} minutes of training, where CTRAIN reports 9 on its card.")
    for path in folder.glob("*.run.json"):
        shutil.copy(path, setup.scratch)


def asv(setup: Setup) -> None:
    """Each case starts a process, so only the cases on the device are named."""
    place = f"({'|'.join(setup.backends)}):{setup.device}"
    radius = setup.size("", tiny=r".*, 0\.0\)")
    environment = os.environ | {
        "IBPBENCH_ASV_DEVICES": setup.device,
        "IBPBENCH_ASV_WIDTHS": setup.size("512 8192 80000", tiny="8"),
        "ASV_PYTHONPATH": os.pathsep.join(sys.path),  # asv clears PYTHONPATH
        "HOME": str(setup.scratch),  # where asv describes the machine
    }
    command = [sys.executable, "-m", "asv", "run", "--python=same", "--show-stderr"]
    for name in r"convergence\.Convergence\.", r"\.TwoLayer\.time_8_steps":
        command += ["--bench", f"{name}.*{place}{radius}"]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)


def widest(setup: Setup, name: str) -> None:
    """Two IBP steps at each width, until memory is refused."""
    backend, data = ib.get_backend(name, setup.device), ib.load_dataset("mnist-2v5", limit=256)
    widths = (1_280_000 * 2**doublings for doublings in itertools.count())
    for width in setup.size(widths, tiny=(width for width in (8, 10**12))):
        start = time.perf_counter()
        try:
            net = ib.build_network("two-layer", data, width=width)
            run = ib.train(net, data, ib.Recipe(eps=0.01, epochs=1), backend=backend)
        except ib.InputError as error:
            print(f"Width {width:,} is refused: {error}")
            return
        if run.fallback or run.status == "diverged":
            raise SystemExit(f"width {width:,} failed: {run.fallback or run.status}")
        peak = (backend.runtime.peak_bytes() or np.nan) / 1e9
        print(f"Width {width:,} trains: {time.perf_counter() - start:.0f} s, {peak:.1f} GB")
        del net, run


def profile(setup: Setup, backend: str) -> None:
    """The steps' times, and their kernels. torch's profiler sees JAX's kernels too."""
    from torch.profiler import profile

    for contender in step_times(setup, backend):
        with profile() as recorded:
            contender.run()
        column = setup.size("self_device_time_total", tiny="self_cpu_time_total")
        events = sorted(recorded.key_averages(), key=lambda event: -getattr(event, column))
        print(f"Where {_steps(setup)} steps of the {contender.name} spend their time:")
        for event in events[:12]:
            print(f"{getattr(event, column) / 1e3:9.2f} ms {event.count:6} × {event.key[:90]}")


def kernel_variants(setup: Setup) -> None:
    """A graph keeps the kernel that it was captured with, so the variants can take turns."""
    contenders = []
    for changes in {}, *KERNEL_VARIANTS:
        launch = setup.size("ibpbench.backends.torch.fused.LAUNCH", tiny={})  # Triton is optional
        with patch.dict(launch, changes):
            contenders.append(_two_layer(setup, "torch", f"two-layer network with {changes}"))
            contenders[-1].run()
    _print_times(setup, contenders)


def nondeterministic_jax(setup: Setup) -> None:
    """What it costs that a resumed run is the same run."""
    with patch.dict("ibpbench.backends.jax.loops.COMPILER_OPTIONS", clear=True):
        step_times(setup, "jax")


def step_times(setup: Setup, backend: str) -> list[Contender]:
    """Print the time of a step of the two-layer network and of the CNN, and return the two."""
    cnn = deep_workload(Architecture("cnn", setup.size(256, tiny=16)), _steps(setup))
    contenders = [
        _two_layer(setup, backend, "two-layer network"),
        our_steps(cnn, ib.get_backend(backend, setup.device), "CNN"),
    ]
    _print_times(setup, contenders)
    return contenders


def _two_layer(setup: Setup, backend: str, name: str) -> Contender:
    work = two_layer_workload(setup.size(80_000, tiny=8), _steps(setup))
    return our_steps(work, ib.get_backend(backend, setup.device), name)


def _steps(setup: Setup) -> int:
    return setup.size(64, tiny=1)


def _print_times(setup: Setup, contenders: list[Contender]) -> None:
    for name, seconds in interleaved(contenders, 9, "timing", pause=False).items():
        print(f"{median_and_spread(seconds / _steps(setup) * 1e3)} ms for a step of the {name}")
