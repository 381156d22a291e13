import numpy as np
import pytest

from ibpbench.datasets.load import load_dataset, load_splits
from ibpbench.errors import InputError
from tests.datasets.files import IMAGES, LABELS


@pytest.fixture
def saved(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return save


def test_the_shipped_digits_are_mnists():
    train, test = load_splits("mnist-2v5")
    assert np.bincount(train.labels).tolist() == [5958, 5421]
    assert np.bincount(test.labels).tolist() == [1032, 892]
    assert train.y[:4].tolist() == [-1, 1, -1, 1]
    assert train.digest == "19e8c87efcedf219f1a71b00de948d90636cdb81aea269edc1666edcb7b19907"
    assert test.digest == "ecb8fbc99da302a5749fc15824a19f8af3502ae5f7ee0c52b412a9998bf7250f"
    assert train.description == (
        "mnist-2v5 (train split): 11,379 examples of 1x28x28 values, divided by 255, in [0, 1]; "
        "class '2' is +1 and class '5' is -1."
    )


@pytest.mark.parametrize(
    ("values", "scale", "divisor", "words"),
    [
        (np.uint8([0, 16]), None, 255, "divided by 255"),
        (np.uint8([0, 16]), 16, 16, "divided by 16"),
        ([3, 255], None, 255, "divided by 255"),
        ([0.0, 255.0], None, 255, "divided by 255"),
        ([0, 255], 1, 1, "not scaled"),
        ([0, 1], None, 1, "not scaled"),
        ([0.25, 0.5], None, 1, "not scaled"),
        ([-2.5, 7], 1, 1, "not scaled"),
    ],
)
def test_the_scale_is_applied_and_stated(saved, values, scale, divisor, words):
    data = load_dataset(saved(x=np.reshape(values, (2, 1)), y=[0, 1]), scale=scale)
    np.testing.assert_array_equal(data.x[:, 0], np.divide(values, divisor))
    assert words in data.description


@pytest.mark.parametrize("values", [[0, 254], [0, 256], [0.5, 255], [-1, 255], [-0.5, 1], [0, 1.1]])
def test_other_values_need_a_scale(saved, values):
    with pytest.raises(InputError, match=r"outside \[0, 1\].*--scale 1"):
        load_dataset(saved(x=np.reshape(values, (2, 1)), y=[0, 1]))


def test_splits_share_classes_and_scale_whatever_is_kept(saved):
    path = saved(x_train=[[1], [0], [255]], y_train=[4, 6, 8], x_test=[[1], [0]], y_test=[8, 6])
    test = load_dataset(path, "test", limit=1)
    assert (test.classes, test.labels.tolist(), test.x.item()) == (("4", "6", "8"), [2], 1 / 255)
    assert load_dataset(path, classes=[4, 6]).x.max() == 1 / 255


@pytest.mark.parametrize("scale", [None, 255])
@pytest.mark.parametrize("other", [IMAGES / 238, np.float32(IMAGES > 99), (IMAGES - 99.0) / 70])
def test_splits_on_different_scales_are_refused(saved, other, scale):
    pixels = np.uint8(IMAGES + 17)
    for train, test in (pixels, other), (other, pixels):
        path = saved(x_train=train, y_train=LABELS, x_test=test, y_test=LABELS)
        with pytest.raises(InputError, match=r"two scales.*\[17, 255\]"):
            load_splits(path, scale=scale)


def test_an_outlier_is_no_second_scale(saved):
    train = IMAGES / 238
    train[0, 0, 0] = 1000
    path = saved(x_train=train, y_train=LABELS, x_test=IMAGES / 238, y_test=LABELS)
    assert load_dataset(path, scale=1).x.max() == 1000


def test_a_name_that_hides_a_folder_says_so(tmp_path, monkeypatch, recwarn):
    monkeypatch.chdir(tmp_path)
    load_dataset("synthetic")
    assert not recwarn
    (tmp_path / "synthetic").mkdir()
    np.save("synthetic/x.npy", IMAGES)
    np.save("synthetic/y.npy", LABELS)
    assert (len(load_dataset("synthetic")), len(load_dataset("./synthetic"))) == (256, 6)
    (warning,) = recwarn
    assert "write ./synthetic" in str(warning.message)


def test_the_limit_counts_the_chosen_classes(saved):
    path = saved(x_train=IMAGES, y_train=LABELS, x_test=IMAGES[::-1], y_test=LABELS[::-1])
    train, test = load_splits(path, classes=["7", "1"], limit=3)
    np.testing.assert_array_equal(train.x, IMAGES[[0, 3, 4]].reshape(3, -1) / 255)
    assert (train.y.tolist(), test.y.tolist()) == ([1, -1, 1], [-1, 1, -1])
    assert len(load_dataset(path, limit=99)) == 6


def test_images_keep_their_channels(saved):
    first = np.random.default_rng(0).random((6, 3, 5, 7))
    for stored in (first, first.transpose(0, 2, 3, 1)):
        data = load_dataset(saved(x=stored, y=LABELS))
        assert data.shape == (3, 5, 7)
        np.testing.assert_array_equal(data.x, first.reshape(6, -1))
        assert ("channels moved" in data.description) == (stored is not first)


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("mnist2v5", {}, "did you mean 'mnist-2v5'"),
        ("~absent.csv", {}, "not a file or folder"),
        ("", {}, "name or a path"),
        (__file__, {}, "cannot read"),
        ("synthetic", {"split": "validation"}, "unknown split"),
        ("synthetic", {"limit": 0}, "limit must be"),
        ("synthetic", {"scale": 0}, "scale must be"),
        ("synthetic", {"scale": 1e-320}, "scale.*must be finite"),
        ("synthetic", {"classes": [1, 2]}, "no example has the label '2'"),
        ("synthetic", {"label_column": "y"}, "for CSV files"),
        ("synthetic", {"header_row": 1}, "--header-row is for CSV files"),
    ],
)
def test_bad_options_are_refused(source, options, cause):
    with pytest.raises(InputError, match=cause):
        load_dataset(source, **options)


def test_a_missing_split_is_never_replaced_by_the_other(saved):
    with pytest.raises(InputError, match="no test split"):
        load_dataset(saved(x=IMAGES, y=LABELS), "test")
    with pytest.raises(InputError, match="no train split"):
        load_splits(saved(x_test=IMAGES, y_test=LABELS))
