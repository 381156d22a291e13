"""The settings `nonzeros` and `lr_per_width`."""

import math

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.suite.sweep.spec.experiment import Experiment, load_experiment
from ibpbench.suite.sweep.spec.grid import expand


def runs(**settings):
    return expand(Experiment("test").overridden(settings))


def test_a_sparse_start_keeps_some_of_the_papers_weights_and_their_norm():
    dense, sparse = (ib.TwoLayerNet.random(2000, 784, seed=3, nonzeros=k) for k in (None, 16))
    kept = sparse.w != 0
    assert (kept.sum(axis=1) == 16).all()
    assert kept.any(axis=0).all()
    np.testing.assert_array_equal(sparse.w[kept], 7 * dense.w[kept])
    np.testing.assert_array_equal(sparse.a, dense.a)
    assert sparse.w.dtype == np.float32
    assert np.square(sparse.w).sum(axis=1).mean() == pytest.approx(784, rel=0.03)
    assert np.abs(sparse.w).sum() / np.abs(dense.w).sum() == pytest.approx(1 / 7, rel=0.02)


def test_keeping_every_weight_is_the_papers_start():
    np.testing.assert_array_equal(*(ib.TwoLayerNet.random(5, 9, nonzeros=k).w for k in (9, None)))


@pytest.mark.parametrize("nonzeros", [0, -1, 2.5, 10, "few", math.nan])
def test_an_impossible_count_is_refused(nonzeros):
    with pytest.raises(ib.InputError, match="nonzeros"):
        ib.TwoLayerNet.random(5, 9, nonzeros=nonzeros)


def test_a_sweep_starts_from_the_sparse_network():
    data = ib.load_dataset("synthetic", limit=8)
    sparse, dense = runs(width=6, nonzeros=[3, "none"], seed=2)
    expected = ib.TwoLayerNet.random(6, 16, seed=2, nonzeros=3).w
    np.testing.assert_array_equal(sparse.initial_network(data).w, expected)
    built = ib.build_network("two-layer", data, width=6, nonzeros=3, seed=2)
    np.testing.assert_array_equal(built.w, expected)
    assert sparse.key("data") != dense.key("data") == runs(width=6, seed=2)[0].key("data")


def test_too_many_nonzeros_stop_a_sweep_before_it_trains(tmp_path):
    with pytest.raises(ib.InputError, match="only 16 weights"):
        ib.sweep(data="synthetic", width=4, nonzeros=[4, 17], backend="numpy", out=tmp_path)
    assert not list(tmp_path.glob("*.run.json"))


def test_a_rate_tied_to_the_width_gives_the_runs_of_the_rates_written_out():
    written = [*runs(width=3, lr=0.3), *runs(width=500, lr=50)]
    assert runs(width=[3, 500], lr_per_width="1/10") == written


def test_a_flag_for_either_kind_of_rate_replaces_the_other_in_the_file(tmp_path):
    for line, flags, rate in (
        ("lr = 3", {"lr_per_width": 2}, 20),
        ("lr_per_width = 2", {"lr": 3}, 3),
    ):
        (tmp_path / "study.toml").write_text(f"width = 10\n{line}")
        (run,) = expand(load_experiment(str(tmp_path / "study.toml")).overridden(flags))
        assert run.recipe.lr == rate


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": 1, "lr_per_width": 1}, "not both"),
        ({"lr_per_width": 0}, "lr_per_width must"),
        ({"lr_per_width": 1, "model": [{"type": "dense"}]}, "needs a named model"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(settings, message):
    with pytest.raises(ib.InputError, match=message):
        runs(**settings)
