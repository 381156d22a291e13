import pytest

import ibpbench as ib
from ibpbench.suite.cli.main import main
from ibpbench.suite.sweep.spec.advice import collapse_warnings
from ibpbench.suite.sweep.spec.experiment import Experiment
from ibpbench.suite.sweep.spec.grid import expand

DIGITS = ib.load_dataset("mnist-2v5", limit=64)


def warnings_for(data=DIGITS, **settings):
    return list(collapse_warnings(expand(Experiment("test").overridden(settings)), data))


def test_each_start_is_warned_of_once_from_its_least_risky_radius():
    dense, sparse = warnings_for(eps=[0.2, 0, 0.01, 0.04], nonzeros=["none", 64], seeds=2)
    assert dense.startswith("in 4 of 16 runs, training at a fixed radius of 0.04 or more is likely")
    assert sparse.startswith(
        "in 2 of 16 runs with nonzeros = 64, training at a fixed radius of 0.2"
    )
    assert warnings_for(eps=0.04, method="flow")
    assert warnings_for(eps=0.01, train_eps=0.04)


@pytest.mark.parametrize(
    "settings",
    [{"ramp": 1}, {"warmup": 1}, {"objective": "pgd"}, {"model": "mlp"}, {"nonzeros": 16}],
    ids=str,
)
def test_other_kinds_of_training_get_no_warning(settings):
    assert not warnings_for(eps=0.04, **settings)


def test_data_that_the_network_cannot_take_is_left_to_the_checks():
    assert not warnings_for(ib.Dataset.from_labels([[1], [2], [3]], [0, 1, 2]), eps=9)
    assert not warnings_for(eps=9, nonzeros=785)


@pytest.mark.parametrize("command", ["theory", "sweep --dry-run --backend numpy"])
def test_the_commands_warn(command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for eps, warns in ("0.04", True), ("0.01", False):
        assert main([*command.split(), "--limit", "32", "--width", "4", "--eps", eps]) == 0
        assert ("likely to collapse" in capsys.readouterr().err) == warns
