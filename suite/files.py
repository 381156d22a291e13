"""Writing files whole or not at all, and never over a file of the user's."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ibpbench.errors import InputError


def require_file(path: Path) -> None:
    """Refuse a `path` that is not a file, saying whether it is a folder or is missing."""
    if not path.is_file():
        fault = "is a folder: name a file" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {fault}")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` unless the block raises.

    So an interruption leaves the old file or the new one, and never a part. The temporary file is
    hidden in the same folder, its name ends in ".partial", and it is flushed before it is renamed.
    """
    target = Path(path)
    if not target.parent.is_dir():
        raise InputError(f"cannot write {target}: the folder {target.parent} does not exist")
    if target.is_dir():
        raise InputError(f"cannot write {target}: it is a folder, so name a file")
    temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(6)}.partial")
    try:
        temporary.touch(exist_ok=False)
        mode = temporary.stat().st_mode
        yield temporary
        temporary.chmod(mode)  # a writer may have put a private file of its own in its place
        _sync(temporary, os.O_RDWR)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # the new name is stored in the folder
        _sync(target.parent, os.O_RDONLY)


@dataclass(frozen=True)
class OutputFolder:
    """The files that one `command` writes into a folder, which may hold the user's files too.

    A hidden manifest lists each file with its SHA-256. A file is ours only while it matches, so
    one that the user has edited is theirs.
    """

    path: Path
    command: str

    def require_replaceable(self, *names: str) -> None:
        """Refuse to go on if the user has a file under one of `names`. Call it before long work."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"cannot write in {self.path}: it is a file, so name a folder")
        listed = self._listed()
        for name in names:
            if os.path.lexists(self.path / name) and not self._is_ours(name, listed):
                raise InputError(
                    f"{self.path / name} is not as `ibpbench {self.command}` wrote it, so it is "
                    "left alone: move it, or choose another --out"
                )

    @contextmanager
    def replacing(self, *, keep_earlier: bool = False) -> Iterator[Path]:
        """Yield an empty folder. If the block ends well, its files become the command's output.

        The command's earlier files are then removed, unless `keep_earlier` is set. If a new file
        would replace one of the user's, nothing changes.
        """
        self.require_replaceable()
        self.path.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", suffix=".partial", dir=self.path) as temporary:
            staged = Path(temporary)
            yield staged
            files = sorted(file for file in staged.rglob("*") if file.is_file())
            new = {file.relative_to(staged).as_posix(): [file_digest(file)] for file in files}
            self.require_replaceable(*new)
            old = self._listed()
            # Until the last file is in place, either version is ours.
            self._list({name: old.get(name, []) + new.get(name, []) for name in old | new})
            for name in () if keep_earlier else old:  # first, lest old and new be mixed
                if (name not in new or len(new) > 1) and self._is_ours(name, old):
                    (self.path / name).unlink()
            for name in new:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).replace(self.path / name)
            self._list(old | new if keep_earlier else new)

    @property
    def _manifest(self) -> Path:
        return self.path / f".ibpbench-{self.command}.json"

    def _listed(self) -> dict[str, list[str]]:
        """The digests that each of our files may have. A manifest that is unreadable lists none."""
        try:
            manifest = json.loads(self._manifest.read_bytes())
            return {name: list(digests) for name, digests in manifest["files"].items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return {}

    def _list(self, files: dict[str, list[str]]) -> None:
        with replacing(self._manifest) as temporary:
            temporary.write_text(json.dumps({"version": 1, "files": files}), encoding="utf-8")

    def _is_ours(self, name: str, listed: dict[str, list[str]]) -> bool:
        file = self.path / name
        is_inside = file.resolve().is_relative_to(self.path.resolve()) and not file.is_symlink()
        return name in listed and is_inside and file.is_file() and file_digest(file) in listed[name]


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
