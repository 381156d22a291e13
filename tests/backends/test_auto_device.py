"""The device "auto" uses the CPU where a GPU cannot be used, and says why."""

import os
import subprocess
import sys

import pytest
import torch

import ibpbench as ib
from ibpbench.backends.jax import runtime as jax_runtime
from ibpbench.backends.machine import cards

CAUSE = "the driver is too old"
PLUGINS = {
    "does not load": f"def initialize(): raise RuntimeError({CAUSE!r})",
    "does not start": f"""
from jax.extend.backend import register_backend_factory
def start(): raise RuntimeError({CAUSE!r})
def initialize(): register_backend_factory("card", start, priority=500, fail_quietly=False)
""",
}


def assert_falls_back(name, cause):
    with pytest.warns(RuntimeWarning, match=cause):
        assert ib.get_backend(name, "auto").device == "cpu"
    with pytest.raises(ib.InputError, match=cause):
        ib.get_backend(name, "cuda")


def test_a_card_that_torch_counts_but_cannot_start(monkeypatch):
    def init():
        raise RuntimeError(CAUSE)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert_falls_back("torch", CAUSE)


@pytest.mark.skipif(cards.count() > 0, reason="needs a machine without a GPU")
@pytest.mark.parametrize(("name", "cause"), [("torch", "CUDA"), ("jax", r"jax\[cuda")])
def test_a_card_that_the_framework_does_not_see(name, cause, monkeypatch, recwarn):
    monkeypatch.setattr(jax_runtime, "_start", lambda: None)  # no plugin is installed
    assert ib.get_backend(name, "auto").device == "cpu"
    assert not recwarn
    monkeypatch.setattr(cards, "count", lambda: 1)
    assert_falls_back(name, cause)


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_of_jaxs_that_fails(plugin, tmp_path):
    """JAX starts once, and so this takes a process of its own. It hides any real plugin."""
    (plugins := tmp_path / "jax_plugins").mkdir()
    (plugins / "__init__.py").touch()
    (plugins / "card.py").write_text(PLUGINS[plugin])
    program = f"""
import sys, ibpbench as ib
sys.path.insert(0, {str(tmp_path)!r})
print(*(ib.get_backend("jax", device).device for device in ("cpu", "auto")))
"""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["cpu", "cpu"]
    assert CAUSE in result.stderr
    assert "Traceback" not in result.stderr
