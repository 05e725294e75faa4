"""Files in a folder, on a file system or behind an fsspec URL."""

import hashlib
import os
import posixpath
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from samestep.errors import CheckpointError
from samestep.files import replacing, sync
from samestep.text import printable
from samestep.urls import scrubbed, shown

_BLOCK = 16 * 2**20
# Stores that show a file while it is being written, and whose rename replaces. Object stores do neither.
_WRITTEN_IN_PLACE = {"sftp", "ftp", "memory"}


class Storage:
    """Names are relative to the folder, with `/` between their parts."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        if "://" in self.location:
            try:
                self._files, self._root = fsspec.url_to_fs(self.location)
            except (ImportError, ValueError) as error:  # No such protocol, or its package is absent.
                raise CheckpointError(f"Cannot use {self}: {scrubbed(str(error), self.location)}") from None
        else:
            self._files, self._root = LocalFileSystem(), os.path.abspath(os.path.expanduser(self.location))
        self.local = Path(self._root) if isinstance(self._files, LocalFileSystem) else None

    @property
    def key(self) -> str:
        """The same for any two names of one folder."""
        place = self.local.resolve() if self.local else self._files.unstrip_protocol(self._root)
        return str(place).rstrip("/")

    def __str__(self) -> str:
        return shown(self.location)

    def show(self, name: object) -> str:
        """A name as the user would type it, for messages."""
        return posixpath.join(str(self), printable(str(name)))

    def names(self, inside: object = "") -> list[str]:
        self._files.invalidate_cache()
        try:
            if self.local:
                return sorted(os.listdir(self._path(inside)))
            paths = self._files.ls(self._path(inside), detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def open(self, name: str) -> IO[bytes]:
        """For reading. A read fetches the bytes asked for and no more."""
        self._files.invalidate_cache()
        file: IO[bytes] = self._files.open(self._path(name), "rb", cache_type="none")
        return file

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def measure(self, name: str) -> tuple[int, str]:
        """A file's size and SHA-256."""
        hasher, size = hashlib.sha256(), 0
        with self.open(name) as file:
            while block := file.read(_BLOCK):
                hasher.update(block)
                size += len(block)
        return size, hasher.hexdigest()

    def write(self, name: str, data: bytes | memoryview, on_block: Callable[[], None] = lambda: None) -> None:
        """Returns once the data would survive a power cut."""
        with self._create(name) as file:
            for start in range(0, len(data), _BLOCK):
                file.write(data[start : start + _BLOCK])
                on_block()

    def publish(self, name: str, data: bytes) -> None:
        """Write a file that readers see whole or not at all."""
        with self.publishing(name) as path:
            path.write_bytes(data)

    @contextmanager
    def publishing(self, name: str) -> Iterator[Path]:
        """A local path to write to. The file then takes its place by a rename, or by one upload."""
        if self.local is None:
            with TemporaryDirectory(prefix="samestep-") as scratch:
                yield (path := Path(scratch, "upload"))
                self._upload(path, name)
            return
        target = self.local / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target, self.local / f"{name}.partial") as path:
            yield path
            sync(target.parent)  # The files beside it, which it may list, get there first.
        if target.parent != self.local:
            sync(self.local)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            self._files.rm_file(self._path(name))

    def _upload(self, path: Path, name: str) -> None:
        protocols = self._files.protocol
        in_place = not _WRITTEN_IN_PLACE.isdisjoint([protocols] if isinstance(protocols, str) else protocols)
        first_name = f"{name}.partial" if in_place else name
        with path.open("rb") as source, self._create(first_name) as file:
            shutil.copyfileobj(source, file, _BLOCK)
        if in_place:
            self._files.mv(self._path(first_name), self._path(name))

    @contextmanager
    def _create(self, name: str) -> Iterator[IO[bytes]]:
        if self.local is None:
            # Stores such as SFTP have real folders. On S3 this would try to create the bucket.
            if not self._files.async_impl:
                self._files.makedirs(posixpath.dirname(self._path(name)), exist_ok=True)
            upload = self._files.open(self._path(name), "wb")
            try:
                yield upload
            except BaseException:
                _abandon(upload)
                raise
            upload.close()
            return
        path = self.local / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def _path(self, name: object) -> str:
        return posixpath.join(self._root, str(name))


def file_at(location: str | os.PathLike[str]) -> tuple[Storage, str]:
    """A path's or URL's folder, and its name there."""
    parent, name = posixpath.split(os.fspath(location))
    return Storage(parent or "."), name


def _abandon(upload: Any) -> None:
    """Closing it, as a `with` block and the garbage collector do, would commit what has been written."""
    if isinstance(upload, AbstractBufferedFile):
        upload.closed = True
    with suppress(Exception):
        getattr(upload, "discard", upload.close)()
