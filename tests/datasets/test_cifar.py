"""CIFAR-10 in miniature, from a folder and from a server on the loopback address."""

import hashlib
import io
import os
import tarfile

import numpy as np
import pytest

from ibpbench.datasets import cifar
from ibpbench.datasets.load import load_dataset, load_splits
from ibpbench.errors import InputError, UnavailableError
from tests.datasets.files import assert_miniature_loads, assert_refused_cheaply, idx_files

pytestmark = pytest.mark.usefixtures("server")

FOLDER = "cifar-10-batches-bin"
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3072), dtype=np.uint8)
LABELS = np.uint8([6, 9, 4, 1, 2, 7, 8, 3, 5, 0, 3, 8])
NAMES = [*(f"data_batch_{n}.bin" for n in "12345"), "test_batch.bin"]
FILES = dict(zip(NAMES, map(bytes, np.column_stack([LABELS, PIXELS]).reshape(6, -1)), strict=True))


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def assert_loads(source):
    train, test = load_splits(source)
    assert train.shape == test.shape == (3, 32, 32)
    assert (len(train), train._stored.dtype) == (10, np.uint8)
    np.testing.assert_array_equal(np.vstack([train.x, test.x]), PIXELS / 255)
    assert [*train.labels, *test.labels] == LABELS.tolist()
    assert [train.classes[label] for label in (0, 3, 6, 9)] == ["airplane", "cat", "frog", "truck"]


def test_the_folder_or_its_parent_loads(tmp_path):
    write(tmp_path / "cifar-10-batches-py", {"batches.meta": b"pickled"})
    assert_loads(write(tmp_path / FOLDER, FILES))
    assert_loads(tmp_path)
    pets = load_dataset(tmp_path, classes=["dog", "cat"])
    np.testing.assert_array_equal(pets.x, PIXELS[[7, 8]] / 255)
    assert pets.y.tolist() == [-1, 1]


def test_the_test_split_loads_alone(tmp_path):
    write(tmp_path, {"test_batch.bin": FILES["test_batch.bin"]})
    assert load_dataset(tmp_path, "test").classes == ("cat", "ship")


def test_idx_files_come_before_a_cifar_folder_beside_them(tmp_path):
    write(tmp_path / FOLDER, FILES)
    assert_miniature_loads(write(tmp_path, idx_files()))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "is missing"),
        (b"", "is truncated"),
        (bytes(3072), "is truncated"),
        (b"\x0a" + bytes(3072), "holds the label 10"),
    ],
    ids=["missing", "empty", "cut", "label"],
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    files = FILES | {NAMES[2]: content}
    write(tmp_path, {name: data for name, data in files.items() if data is not None})
    with pytest.raises(InputError, match=f"data_batch_3.bin {cause}"):
        load_dataset(tmp_path)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    os.truncate(write(tmp_path, FILES) / NAMES[0], 3073 * 100_000)
    assert_refused_cheaply(tmp_path, "past the limit")


def test_the_python_version_is_refused_with_a_remedy(tmp_path):
    pickles = dict.fromkeys(["batches.meta", "data_batch_1", "test_batch"], b"pickled")
    for source in write(tmp_path / "cifar-10-batches-py", pickles), tmp_path:
        with pytest.raises(InputError, match=r"pickled.*unpack cifar-10-binary\.tar\.gz"):
            load_dataset(source)


@pytest.fixture
def archive(server, monkeypatch):
    """The bytes that are served, which have the expected checksum."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, content in reversed((FILES | {"readme.html": b"<p>"}).items()):
            member = tarfile.TarInfo(f"{FOLDER}/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    server.files[cifar.ARCHIVE] = packed.getvalue()
    monkeypatch.setattr(cifar, "SHA256", hashlib.sha256(packed.getvalue()).hexdigest())
    return packed.getvalue()


def test_the_archive_is_downloaded_once_and_never_unpacked(archive, server, tmp_path):
    assert_loads("cifar10")
    assert_loads("cifar10")
    assert server.requests == ["/cifar-10-binary.tar.gz"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == [cifar.ARCHIVE, "cifar10"]


@pytest.mark.parametrize(("kept", "cause"), [(-30, "wrong checksum"), (0, "404")])
def test_a_bad_download_is_not_kept_and_a_copy_serves(archive, server, tmp_path, kept, cause):
    server.files[cifar.ARCHIVE] = archive[:kept]
    with pytest.raises(UnavailableError, match=f"{cause}.*put {cifar.ARCHIVE} in"):
        load_dataset("cifar10")
    assert not list((tmp_path / "cifar10").iterdir())
    write(tmp_path / "cifar10", {cifar.ARCHIVE: archive})
    assert_loads("cifar10")


def test_a_changed_archive_in_the_cache_is_named(archive, tmp_path):
    write(tmp_path / "cifar10", {cifar.ARCHIVE: archive + b"!"})
    with pytest.raises(InputError, match=f"wrong checksum.*delete .*{cifar.ARCHIVE}"):
        load_dataset("cifar10")
