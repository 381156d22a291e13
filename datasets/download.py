"""Published files, downloaded once and kept in a cache."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from ibpbench.errors import InputError, UnavailableError

_Contents = TypeVar("_Contents")


def cache_folder(name: str) -> Path:
    """Where the files of the data set `name` are kept."""
    return Path(os.environ.get("IBPBENCH_CACHE") or "~/.cache/ibpbench").expanduser() / name


def cached(path: Path, read: Callable[[Path], _Contents], site: str, remedy: str) -> _Contents:
    """What `read` makes of `path`, which is first downloaded from `site` if it is not there.

    `read` checks the file, and raises InputError if it is not the published one.
    """
    if not path.is_file():
        return _download(path, read, f"{site.rstrip('/')}/{path.name}", remedy)
    try:
        return read(path)
    except InputError as error:
        raise InputError(f"{error}, or delete {path} to have it downloaded") from error


def _download(path: Path, read: Callable[[Path], _Contents], url: str, remedy: str) -> _Contents:
    try:
        from pooch import HTTPDownloader

        path.parent.mkdir(parents=True, exist_ok=True)
        logging.getLogger(__name__).info("Downloading %s", url)
        # Only a whole, checked file takes its place in the cache.
        with TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch) / path.name
            HTTPDownloader(timeout=30)(url, str(partial), None)
            contents = read(partial)
            partial.replace(path)
    except (ImportError, InputError, OSError) as error:
        raise UnavailableError(f"cannot download {url} ({_reason(error)}): {remedy}") from error
    return contents


def _reason(error: BaseException) -> str:
    """A network error's first cause, which is far shorter than the errors that wrap it."""
    while not isinstance(error, InputError) and error.__context__:
        error = error.__context__
    return str(error)
