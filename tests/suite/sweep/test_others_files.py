"""A sweep replaces no file of a later release's, and loses none of the user's."""

import json

import pytest
from safetensors.numpy import save_file

from ibpbench.suite.formats.native import read_tensors
from tests.suite.sweep.commands import TINY, checkpoints, finals, interrupt, results, stamps, sweep


def from_a_later_release(path, key, name):
    tensors, metadata = read_tensors(path)
    save_file(tensors, path, metadata | {key: json.dumps(json.loads(metadata[key]) | {name: 99})})


def is_refused_and_unchanged(out):
    files = [path for path in out.rglob("*") if path.is_file()]
    before = stamps(files)
    status, _, said = sweep(f"{TINY} --seeds 2 --eval-eps 0.1", out)
    assert "upgrade ibpbench" in said
    return status == 2 and stamps(path for path in out.rglob("*") if path.is_file()) == before


@pytest.mark.parametrize("has_result", [True, False])
def test_a_later_releases_weights(has_result, out):
    sweep(TINY, out)
    from_a_later_release(*finals(out), "ibpbench.network", "version")
    if not has_result:
        results(out)[0].unlink()
    assert is_refused_and_unchanged(out)


@pytest.mark.parametrize(
    "part", [("ibpbench.network", "version"), ("ibpbench.checkpoint", "format")]
)
def test_a_later_releases_checkpoint(part, out, monkeypatch):
    interrupt(TINY, out, monkeypatch, after=0.5)
    from_a_later_release(*checkpoints(out), *part)
    assert is_refused_and_unchanged(out)


@pytest.mark.parametrize("flags", ["", "--no-keep-weights"])
def test_a_file_that_cannot_be_read_is_kept_under_another_name(flags, out):
    sweep(TINY, out)
    paths = *results(out), *finals(out), finals(out)[0].with_name("checkpoint.safetensors")
    for path in paths:
        path.write_text(f"my own {path.name}")
    assert sweep(f"{TINY} {flags}", out).status == 0
    kept = {path.read_text() for path in out.rglob("*.damaged")}
    assert kept == {f"my own {path.name}" for path in paths}
