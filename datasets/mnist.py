"""MNIST: the digits 2 and 5 from the package, and all ten from a download that is made once."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ibpbench.datasets.download import cache_folder, cached
from ibpbench.datasets.idx import read_idx
from ibpbench.datasets.npz import read_npz
from ibpbench.datasets.split import Split, Splits

DEFAULT_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"

# Of the unpacked files, so that a copy is good however it was compressed.
SHA256 = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}


def read_mnist_2v5() -> Splits:
    """The digits 2 and 5. mnist-2v5.md gives their credit and licence."""
    return read_npz(Path(__file__).with_name("mnist-2v5.npz"))


def read_mnist() -> Splits:
    """All of MNIST, from the cache. Files that are not there yet are downloaded."""
    x_train, y_train, x_test, y_test = map(_read_cached, SHA256)
    return {"train": Split(x_train, y_train), "test": Split(x_test, y_test)}


def _read_cached(name: str) -> NDArray[Any]:
    folder = cache_folder("mnist")
    path = folder / (name if (folder / name).is_file() else f"{name}.gz")
    site = os.environ.get("IBPBENCH_MNIST_URL") or DEFAULT_URL
    files = ", ".join(f"{file}.gz" for file in SHA256)
    remedy = f"put {files} in {folder}, or give --data a folder that holds them"
    return cached(path, partial(read_idx, sha256=SHA256[name]), site, remedy)
