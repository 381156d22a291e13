"""A report over 1,000 saved runs, as a table and as a web page with its figures."""

import json
import zlib
from itertools import product
from pathlib import Path
from typing import Any

from .common import Once

GRID: dict[str, list[Any]] = {
    "backend": ["jax", "torch"],
    "width": [128, 256, 512, 1024, 2048],
    "eps": [0.0, 0.001, 0.01, 0.02, 0.04],
    "lr": [1.0, 10.0, 40.0, 100.0],
    "seed": [0, 1, 2, 3, 4],
}
EPOCHS = 70


class Report(Once):
    """`ibpbench report` in a new process, so that imports and reading the files are counted."""

    version = "2"
    params = (["table", "json", "html"],)
    param_names = ("format",)

    def setup_cache(self) -> str:
        folder = Path("runs").resolve()  # asv runs this in a folder that it later removes
        write_invented_runs(folder, GRID)
        return str(folder)

    def time_report(self, folder: str, form: str) -> None:
        import subprocess
        import sys

        command = [sys.executable, "-m", "ibpbench", "report", folder, "--format", form]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def write_invented_runs(folder: Path, grid: dict[str, list[Any]]) -> None:
    """Save a copy of one tiny run for each point of `grid`, in the manual's format.

    Its numbers are random: only their amount matters.
    """
    import numpy as np

    import ibpbench as ib

    tiny: dict[str, Any] = {"backend": "numpy", "width": 1, "eps": 0.0, "limit": 16, "epochs": 1}
    ib.sweep(out=folder, **tiny, eval_eps=grid["eps"], diagnostics=True)
    (path,) = folder.glob("*.run.json")
    saved = json.loads(path.read_bytes())
    path.unlink()
    run, rng, epochs = saved["run"], np.random.default_rng(0), np.arange(EPOCHS + 1.0)
    run |= {"status": "unfinished", "lost_classes": []}
    run["environment"]["contended"] = False  # or else a busy machine would shorten the report
    varied = [name for name in run["history"] if name != "diagnostic_examples"]
    for index, values in enumerate(product(*grid.values())):
        run["key"] = str(index)
        run["settings"] |= dict(zip(grid, values, strict=True), epochs=EPOCHS)
        trend = (1 + epochs) ** (-2 / (1 + 100 * run["settings"]["eps"]))
        seconds = epochs * run["settings"]["width"] * rng.uniform(1e-4, 2e-4)
        run["history"] = {
            name: (trend * rng.uniform(0.8, 1, len(epochs))).tolist() for name in varied
        }
        run["history"] |= {"epoch": epochs.tolist(), "seconds": seconds.tolist()}
        for score in run["scores"]:
            score["clean_error"], score["certified_error"] = sorted(rng.uniform(0, 0.1, 2))
        saved["crc32"] = zlib.crc32(json.dumps(run, sort_keys=True, separators=(",", ":")).encode())
        (folder / f"{index}.run.json").write_text(json.dumps(saved), encoding="utf-8")
