from zipfile import ZipFile

import numpy as np
import pytest
from numpy.lib import format as npy

from ibpbench.datasets.load import load_dataset, load_splits
from ibpbench.errors import InputError
from tests.datasets.files import IMAGES, LABELS, assert_miniature_loads, assert_refused_cheaply


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.npz"


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X_train y_train X_test y_test",
        "train_images train_labels test_images test_labels",
    ],
)
def test_both_splits_load(path, keys):
    arrays = [np.asfortranarray(IMAGES), LABELS[:, None], IMAGES[:2], LABELS[:2]]
    np.savez_compressed(path, **dict(zip(keys.split(), arrays, strict=True)))
    assert_miniature_loads(path)


@pytest.mark.parametrize(
    "keys", ["x y", "images labels", "data target", "features targets", "arr_0 arr_1"]
)
def test_one_pair_of_arrays_is_a_training_split(path, keys):
    np.savez(path, **dict(zip(keys.split(), [IMAGES, list("abbaba")], strict=True)))
    train, test = load_splits(path)
    assert (train.name, train.y.tolist(), test) == ("data.npz", [1, -1, -1, 1, -1, 1], None)


def test_one_hot_labels_load(path):
    hot = np.eye(8, dtype=np.float32)[LABELS]
    np.savez(path, x_train=IMAGES, y_train=hot, x_test=IMAGES[:2], y_test=hot[:2])
    assert_miniature_loads(path)


def test_a_folder_of_npy_files_is_read_like_an_archive(tmp_path):
    arrays = {"X": IMAGES, "y": LABELS, "X_test": IMAGES[:2], "y_test": LABELS[:2]}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    assert_miniature_loads(tmp_path)
    assert_refused_cheaply(tmp_path / "y.npy", "the folder that holds")
    np.save(tmp_path / "y", LABELS.astype(object))
    assert_refused_cheaply(tmp_path, "y.npy holds pickled objects")
    (tmp_path / "X.npy").write_bytes((tmp_path / "X.npy").read_bytes()[:-1])
    assert_refused_cheaply(tmp_path, "X.npy is truncated")


def test_examples_find_the_labels_of_their_own_name(tmp_path):
    np.save(tmp_path / "X_day", IMAGES)
    np.save(tmp_path / "y_day", list("abbaba"))
    assert load_dataset(tmp_path).y.tolist() == [1, -1, -1, 1, -1, 1]
    np.save(tmp_path / "x_night", IMAGES[:2])
    assert_refused_cheaply(tmp_path / "x_night.npy", "y_name.npy beside it")
    np.save(tmp_path / "Y_night", list("ba"))
    assert load_dataset(tmp_path / "x_night.npy").y.tolist() == [-1, 1]
    assert_refused_cheaply(tmp_path, "the path of one X_name.npy")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"pictures": IMAGES, "y": LABELS}, "'pictures', 'y'.*name them x and y"),
        ({"x": IMAGES, "y": LABELS, "x_test": IMAGES}, "x_test has no partner"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "y holds pickled objects"),
        ({"x": IMAGES, "y": LABELS[:5]}, "6 examples, but there are 5 labels"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "NaN"),
        ({"x": IMAGES * 1j, "y": LABELS}, "real numbers"),
        ({"x": IMAGES, "y": LABELS, "x_test": IMAGES[:, 1:], "y_test": LABELS}, "differ in shape"),
    ],
)
def test_wrong_arrays_are_refused(path, arrays, cause):
    np.savez(path, **arrays)
    with pytest.raises(InputError, match=f"data.npz: .*{cause}"):
        load_dataset(path)


@pytest.mark.parametrize(
    ("kind", "shape", "cause"),
    [
        ("<f8", (10**6, 10**6), "values, past the limit"),
        ("<U1000000", (1000,), "bytes, past the limit"),
        ("<f8", (10**4, 10**4), "truncated"),
    ],
)
def test_a_header_that_lies_is_refused_before_memory_is_spent(path, kind, shape, cause):
    np.savez(path, y=LABELS)
    with ZipFile(path, "a") as archive, archive.open("x.npy", "w") as file:
        npy.write_array_header_1_0(file, {"descr": kind, "fortran_order": False, "shape": shape})
    assert_refused_cheaply(path, cause)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_anywhere_is_refused_or_harmless(path, save):
    save(path, x=IMAGES, y=LABELS)
    good, digest = path.read_bytes(), load_dataset(path).digest
    for at in range(0, len(good), 5):
        path.write_bytes(good[:at])
        with pytest.raises(InputError, match="truncated"):
            load_dataset(path)
        path.write_bytes(good[:at] + bytes([good[at] ^ 0x55]) + good[at + 1 :])
        try:
            loaded = load_dataset(path)
        except InputError:
            continue
        assert loaded.digest == digest


def test_bytes_of_0_and_1_need_their_scale(path):
    np.savez(path, x=np.eye(2, dtype=np.uint8), y=[0, 1])
    with pytest.raises(InputError, match=r"only 0 and 1.*--scale 1"):
        load_dataset(path)
    assert load_dataset(path, scale=1).x.tolist() == [[1, 0], [0, 1]]
