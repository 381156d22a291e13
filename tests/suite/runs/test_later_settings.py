"""A setting is added, or its default changed, by editing one declaration in a copy of the code."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import ibpbench as ib
from ibpbench.suite.cli.main import main

SWEEP = "sweep --data synthetic --limit 16 --backend numpy --width 4 --epochs 1 --out runs"
NOISE = """    noise: float = setting(
        0.0, "a later setting", RADIUS, needs=[_A_RAMP], heading="σ"
    )
"""
COMMANDS = f"""
import contextlib
from ibpbench.suite.cli.main import main
from ibpbench.suite.reports.charts import figures

figures.write_overview = lambda records, folder: folder
for flags in "--lr 10", "", "--eps 0.01 --ramp 1 --noise 0 2/255", "--noise 1", "--noise -1":
    print("status", main(f"{SWEEP} {{flags}}".split()))
main("report runs --show train.clean --rows noise --where ramp=1".split())
with contextlib.suppress(SystemExit):
    main(["sweep", "--help"])
"""


def test_all_follows_from_the_declaration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(SWEEP.split()) == 0
    later = tmp_path / "later"
    for name in "ibpbench", "backends", "datasets", "suite":
        shutil.copytree(Path(ib.__file__).parents[1] / name, later / name, symlinks=True)
    recipe = later / "suite/training/recipe.py"
    text = recipe.read_text("utf-8").replace("    plain: bool", f"{NOISE}    plain: bool")
    text = text.replace("setting(10.0,", "setting(5.0,").replace(
        'loss", POSITIVE', 'loss", POSITIVE, was=10'
    )
    recipe.write_text(text, "utf-8")

    environment = os.environ | {"PYTHONPATH": str(later), "PYTHONUTF8": "1"}
    done = subprocess.run(
        [sys.executable, "-c", COMMANDS], env=environment, capture_output=True, encoding="utf-8"
    )
    statuses = [line[-1] for line in done.stdout.splitlines() if line.startswith("status")]
    assert statuses == ["0", "0", "0", "2", "2"], done.stderr
    # The stored run is found by its old rate, and is not taken for one at the new default.
    assert done.stderr.index("1 already finished") < done.stderr.index("0 already finished")
    assert sorted(ib.load_runs("runs").lr) == [5, 5, 5, 10]
    for words in "noise needs a ramp", "noise must be":
        assert words in done.stderr
    for words in "2/255", "--noise EPS...", "a later setting":
        assert words in done.stdout
