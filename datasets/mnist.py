"""MNIST: the digits 2 and 5 from the package, and all ten from a download that is made once."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from numpy.typing import NDArray

from ibpbench.datasets.idx import read_idx
from ibpbench.datasets.npz import read_npz
from ibpbench.datasets.split import Split, Splits
from ibpbench.errors import InputError, UnavailableError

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
    cache = os.environ.get("IBPBENCH_CACHE") or "~/.cache/ibpbench"
    folder = Path(cache).expanduser() / "mnist"
    x_train, y_train, x_test, y_test = (_cached(folder, name) for name in SHA256)
    return {"train": Split(x_train, y_train), "test": Split(x_test, y_test)}


def _cached(folder: Path, name: str) -> NDArray[Any]:
    packed = folder / f"{name}.gz"
    for path in (folder / name, packed):
        if path.is_file():
            try:
                return read_idx(path, SHA256[name])
            except InputError as error:
                raise InputError(f"{error}, or delete {path} to have it downloaded") from error
    return _download(packed, SHA256[name])


def _download(path: Path, sha256: str) -> NDArray[Any]:
    site = (os.environ.get("IBPBENCH_MNIST_URL") or DEFAULT_URL).rstrip("/")
    url = f"{site}/{path.name}"
    try:
        from pooch import HTTPDownloader

        path.parent.mkdir(parents=True, exist_ok=True)
        print(f"Downloading {url}", file=sys.stderr)
        # Only a whole, checked file takes its place in the cache.
        with TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch) / path.name
            HTTPDownloader(timeout=30)(url, str(partial), None)
            array = read_idx(partial, sha256)
            partial.replace(path)
    except (ImportError, InputError, OSError) as error:
        raise UnavailableError(
            f"cannot download {url} ({_reason(error)}): "
            f"put {', '.join(f'{name}.gz' for name in SHA256)} in {path.parent}, "
            "or give --data a folder that holds them"
        ) from error
    return array


def _reason(error: BaseException) -> str:
    """A network error's first cause, which is far shorter than the errors that wrap it."""
    while not isinstance(error, InputError) and error.__context__:
        error = error.__context__
    return str(error)
