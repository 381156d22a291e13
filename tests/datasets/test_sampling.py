import numpy as np
import pytest

from ibpbench.datasets.dataset import Dataset
from ibpbench.datasets.load import load_dataset, load_splits
from ibpbench.datasets.sampling import first_part
from ibpbench.suite.sweep.spec.data import split_for_sweep

SORTED = np.repeat([2, 0, 1], [60, 30, 10])


@pytest.mark.parametrize("labels", [SORTED, np.repeat([0, 1], 4), np.repeat([0, 5], [99, 1])])
def test_every_cut_of_sorted_data_gives_each_class_its_share(labels):
    sizes = np.bincount(labels)
    for count in range(np.count_nonzero(sizes), len(labels) + 1):
        drawn = np.bincount(labels[first_part(labels, count)], minlength=len(sizes))
        assert drawn.sum() == count
        assert drawn[sizes > 0].all()
        assert np.abs(drawn - sizes * count / len(labels)).max() < 2


@pytest.mark.parametrize(
    ("labels", "count"),
    [
        (np.tile(np.repeat([0, 1, 2], 50), 2), 60),
        (np.r_[np.arange(995) % 2, [2] * 5], 900),
        (np.r_[np.arange(100) % 2, 2 + np.arange(100) % 2], 100),
    ],
    ids=["two sorted files", "a rare class last", "two shuffled halves"],
)
def test_partly_sorted_data_loses_no_class(labels, count):
    assert set(labels[first_part(labels, count)]) == set(labels)


def test_ordinary_data_is_cut_in_its_stored_order():
    rng = np.random.default_rng(0)
    shuffled = [rng.permutation(SORTED) for _ in range(10)] + [rng.integers(100, size=2000)]
    for labels in *shuffled, *(split.labels for split in load_splits("mnist-2v5")):
        for count in np.geomspace(1, len(labels), 40).astype(int):
            assert first_part(labels, count)[:count].all()
            assert first_part(labels, len(labels) - count + 1)[: len(labels) - count + 1].all()


def test_a_limit_keeps_the_first_of_each_class(tmp_path):
    np.savez(tmp_path / "sorted.npz", x=np.arange(100)[:, None], y=SORTED)
    data = load_dataset(tmp_path / "sorted.npz", limit=10, scale=1)
    assert data.x[:, 0].tolist() == [0, 1, 2, 3, 4, 5, 60, 61, 62, 90]
    assert "first of each class" in data.description


def test_a_sweep_holds_out_the_last_of_each_class_and_samples_them_fairly():
    whole = Dataset.from_labels(np.arange(100)[:, None], SORTED)
    splits = split_for_sweep(whole, None, 10).with_sample(3).splits
    train, validation, sample = (split.x[:, 0].tolist() for split in splits.values())
    assert validation == [54, 55, 56, 57, 58, 59, 87, 88, 89, 99]
    assert sorted(train + validation) == list(range(100))
    assert sample == [54, 87, 99]
