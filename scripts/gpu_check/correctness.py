"""The jobs that ask whether a GPU's results are right."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import ibpbench as ib
from scripts.gpu_check.jobs import ROOT, Setup, ibpbench

_CNN = "--model cnn --batch-norm --optimizer adam --lr 0.001 --eps 0.1 --clip 0 1 --ramp 1"
RESUMED_MODELS = {"two-layer": "--eps 0.01 --lr 40", "cnn": _CNN}

_FIGURES = ["train_certified_error", "test_certified_error", "test_clean_error"]
_LEAST_SPREAD = 0.002  # four test examples, since three seeds may agree by chance


def gpu_tests(setup: Setup) -> None:
    """Without a card the tests would take the emulated one, so first one is asked for."""
    ib.get_backend("torch", setup.device)
    chosen = setup.size(["-n", "4"], tiny=["-k", "auto_picks"])
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "tests/backends/test_gpu.py"]
    subprocess.run([*command, *chosen], cwd=ROOT, check=True)


def default_sweep(setup: Setup, backend: str) -> None:
    """Each error lies within the range of the CPU's over three seeds, widened by that range."""
    size = setup.size("", tiny="--limit 16 --width 8 --epochs 1")
    flags = f"sweep default --backend {backend} --no-keep-weights {size}"
    found = swept(setup.scratch / backend, f"{flags} --device {setup.device}")
    workers = setup.share_of_cores()
    expected = swept(setup.scratch / f"{backend}-cpu", f"{flags} --seeds 3 --workers {workers}")
    setting = ["width", "eps", "ramp"]
    seeds, errors = expected.groupby(setting)[_FIGURES], found.groupby(setting)[_FIGURES].first()
    excess = np.maximum(seeds.min() - errors, errors - seeds.max()).clip(lower=0)
    shares = excess / (seeds.max() - seeds.min()).clip(lower=_LEAST_SPREAD)
    print(f"How far each error is outside the CPU's range, over that range:\n{shares.to_string()}")
    if not (shares <= 1).all(axis=None):
        raise SystemExit("the errors are not the CPU's")


def certified_cnn(setup: Setup, backend: str) -> None:
    """`certify` takes the weights that a sweep has saved."""
    folder, place = setup.scratch / f"{backend}-cnn", f"--backend {backend} --device {setup.device}"
    size = setup.size("--epochs 3", tiny="--epochs 1 --limit 16 --width 16")
    swept(folder, f"sweep {_CNN} {size} {place}")
    limit = setup.size(100, tiny=2)
    flags = f"certify --data mnist-2v5 --limit {limit} --eps 0.1 --clip 0 1 --bound crown {place}"
    ibpbench(flags, _final_weights(folder))


def resumed_run(setup: Setup, backend: str, model: str) -> None:
    """Three processes: an unbroken run, one that is killed after a checkpoint, and the rest."""
    size = setup.size("--epochs 40", tiny="--epochs 200 --limit 16 --width 16")
    flags = f"sweep {RESUMED_MODELS[model]} {size} --backend {backend} --device {setup.device}"
    unbroken, broken = (setup.scratch / f"{backend}-{model}-{n}" for n in ("unbroken", "killed"))
    swept(unbroken, flags)
    command = [sys.executable, "-m", "ibpbench", *flags.split(), "--out", str(broken)]
    with subprocess.Popen([*command, "--checkpoint-seconds", "0"]) as process:
        while process.poll() is None and not any(broken.rglob("checkpoint.safetensors")):
            time.sleep(0.002)
        process.kill()
    if not any(broken.rglob("checkpoint.safetensors")) or any(broken.glob("*.run.json")):
        raise SystemExit("the run was not caught half way")
    subprocess.run(command, check=True)
    _trained_runs(broken)
    found, expected = (ib.load_model(_final_weights(f)).parameters for f in (broken, unbroken))
    gap = max(float(abs(ours - theirs).max()) for ours, theirs in zip(found, expected, strict=True))
    print(f"The largest difference between the weights is {gap:g}.")
    if gap != 0:
        raise SystemExit("the resumed run is another run")


def swept(folder: Path, flags: str) -> Any:
    """The runs of a sweep, as `load_runs` gives them. None may fall back to the plain path."""
    ibpbench(flags, "--out", folder)
    return _trained_runs(folder)


def _trained_runs(folder: Path) -> Any:
    runs = ib.load_runs(folder)
    if reasons := set(runs["fallback"].dropna()):
        raise SystemExit(f"the fast path failed: {'; '.join(reasons)}")
    return runs


def _final_weights(folder: Path) -> Path:
    (path,) = folder.rglob("final.safetensors")
    return path
