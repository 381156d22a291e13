"""A report over 1,000 saved runs, as a table and as a web page with its figures."""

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
    """Save a run for each point of `grid`. Its numbers are random: only their amount matters."""
    from dataclasses import asdict
    from itertools import product

    import numpy as np

    from ibpbench.suite.models.architectures import Architecture
    from ibpbench.suite.reports.query.diagnostics import GRAM, LAYER_QUANTITIES
    from ibpbench.suite.runs.record import DataSummary, Environment, RunRecord, Score
    from ibpbench.suite.runs.store import write_record
    from ibpbench.suite.training.recipe import Recipe

    data = DataSummary("invented", "invented numbers", "0" * 64, ["a", "b"], 11_379, 1_924)
    place, radii = Environment("cpu", "no hardware", "float32", {}), grid["eps"]
    shared: dict[str, Any] = asdict(Architecture(width=1)) | asdict(Recipe(epochs=EPOCHS))
    shared["method"] = "steps"
    shared |= {"dtype": "float32", "eval_eps": radii, "attack": False, "diagnostics": True}
    names = ["loss", "certified_error", "clean_error", *GRAM]
    names += [f"layer1_{quantity}" for quantity in LAYER_QUANTITIES]
    rng, epochs = np.random.default_rng(0), np.arange(EPOCHS + 1.0)
    for index, values in enumerate(product(*grid.values())):
        settings = shared | dict(zip(grid, values, strict=True))
        trend = (1 + epochs) ** (-2 / (1 + 100 * settings["eps"]))
        history = {name: (trend * rng.uniform(0.8, 1, len(epochs))).tolist() for name in names}
        seconds = epochs * settings["width"] * rng.uniform(1e-4, 2e-4)
        history |= {"epoch": epochs.tolist(), "seconds": seconds.tolist()}
        scores = [
            Score(split, eps, *rng.uniform(0, 0.1, 3).tolist())
            for split, eps in product(("train", "test"), radii)
        ]
        record = RunRecord(str(index), settings, data, place, "unfinished", None, history, scores)
        write_record(record, folder)
