import signal

import pytest

from ibpbench.suite.reports.charts import figures


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _with_ctrl_c():
    """Tests that were started in the background would ignore it, and so would their children."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture(autouse=True)
def no_figure(monkeypatch):
    """Drawing takes longer than these sweeps do. A test that wants it calls what this returns."""
    real = figures.write_overview
    monkeypatch.setattr(figures, "write_overview", lambda records, folder: folder)
    return lambda: monkeypatch.setattr(figures, "write_overview", real)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
