"""What is shipped, and which parts may import which."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import ibpbench as ib

ROOT = Path(__file__).parents[1]
FOLDERS = "backends", "datasets", "suite"


def files_in(folder):
    return [p for p in (ROOT / folder).rglob("*") if p.is_file() and "__pycache__" not in p.parts]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def importers_of(package):
    sources = [path for folder in FOLDERS for path in files_in(folder) if path.suffix == ".py"]
    return {
        path.parent.relative_to(ROOT).as_posix()
        for path in sources
        if any(f"{name}.".startswith(f"{package}.") for name in imports_of(path))
    }


def test_the_wheel_holds_every_file(tmp_path):
    for folder in *FOLDERS, "ibpbench":
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    expected = {f"ibpbench/{p.relative_to(ROOT).as_posix()}" for f in FOLDERS for p in files_in(f)}
    expected |= {f"ibpbench/{p.name}" for p in (ROOT / "ibpbench").iterdir() if p.is_file()}
    assert shipped == expected


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_framework_is_imported_by_its_backend_and_the_baselines_alone(framework):
    assert importers_of(framework) == {f"backends/{framework}", "suite/speed"}


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_point_one_way(folder):
    users = {path.split("/")[0] for path in importers_of(f"ibpbench.{folder}")}
    assert users == {folder, "suite"}


def test_help_imports_no_library():
    code = "import sys, ibpbench.suite.cli.main; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_is_there_and_no_other():
    assert all(getattr(ib, name).__doc__ for name in ib.__all__)
    with pytest.raises(AttributeError):
        _ = ib.Trainer
