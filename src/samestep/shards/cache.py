"""Makes a shard readable on this host: indexed, and staged first if it is remote or compressed."""

import gzip
import io
import logging
import os
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from samestep.order.seeds import fingerprint
from samestep.shards.digests import GZIP_MAGIC, deep_digest_of, head_digest_of
from samestep.shards.disk import Disk
from samestep.shards.errors import RefusedError, ShardError
from samestep.shards.headers import BUFFER_BYTES
from samestep.shards.index import Index, Summary, scan
from samestep.shards.origin import Origin, Version, retried
from samestep.urls import is_remote, shown, split_query, unsigned, without_password

_CHUNK_BYTES = 2**20
_PRIVATE = 0o600

_log = logging.getLogger("samestep")


class Cache:
    """A folder that any number of processes and jobs can share."""

    def __init__(
        self, folder: Path, budget: int | None, max_unpacked: int, storage_options: Mapping[str, Any] | None
    ) -> None:
        self.folder = folder
        self.origin = Origin(storage_options)
        self._disk = Disk(folder, budget)
        self._max_unpacked = max_unpacked
        self._built_at, self._told_of_refetch = time.time(), False

    def summary(self, url: str) -> Summary | None:
        """What is known of the shard as it is now, without reading it."""
        return self._summary(url, self._version(url))

    def prepare(self, url: str, *, urgent: bool = True) -> Summary:
        file, summary = self._open(url, urgent)
        file.close()
        return summary

    def open(self, url: str) -> tuple[IO[bytes], Index, Summary]:
        """The uncompressed tar, which stays readable if it is evicted, and its index."""
        path = self._index_path(url)

        def read(summary: Summary) -> Index | None:
            return retried(os.fspath(path), lambda: Index.read(path, summary))

        for usable in (lambda _: True, lambda summary: read(summary) is not None):
            file, summary = self._open(url, urgent=True, usable=usable)
            if (index := read(summary)) is not None:
                return file, index, summary
            file.close()
        raise ShardError(
            f"The index of the shard {shown(url)} does not read back as it was written. Check the disk of "
            f"the cache {self.folder}, or set cache to another."
        )

    def holds(self, url: str, summary: Summary) -> bool:
        """Whether a shard that was prepared can still be read without staging it again."""
        return not (is_remote(url) or summary.compressed) or self._staged_path(url, summary.stamp).exists()

    def release(self, url: str) -> None:
        """Put a staged shard first in line for eviction."""
        if (summary := Summary.read(self._index_path(url))) is not None:
            with suppress(OSError):
                os.utime(self._staged_path(url, summary.stamp), (0, 0))

    def _version(self, url: str) -> Version:
        try:
            return self.origin.version(url)
        except RefusedError:
            # A signature expires, and the copy that it fetched is as good as before.
            if split_query(url)[1] and (summary := Summary.read(self._index_path(url))) is not None:
                return Version(summary.stamp, None)
            raise

    def _open(
        self, url: str, urgent: bool, usable: Callable[[Summary], bool] = lambda _: True
    ) -> tuple[IO[bytes], Summary]:
        version = self._version(url)

        def ready() -> tuple[IO[bytes], Summary] | None:
            summary = self._summary(url, version)
            return self._ready(url, summary) if summary and usable(summary) else None

        try:
            if found := ready():
                return found
            with self._disk.lock(self._name(url)):
                return ready() or self._build(url, version, urgent)
        except ShardError:
            raise
        except OSError as error:
            raise ShardError(
                f"Could not prepare the shard {shown(url)} in the cache {self.folder} ({error}). "
                "Set cache, or SAMESTEP_CACHE, to a writable folder with free space."
            ) from error

    def _summary(self, url: str, version: Version) -> Summary | None:
        if (summary := Summary.read(self._index_path(url))) is None:
            return None
        if version.stamp is not None:
            return summary if summary.stamp == version.stamp else None
        # Nothing tells whether the shard has changed, so only this run's own copy will do.
        if summary.indexed_at >= self._built_at:
            return summary
        if not self._told_of_refetch:
            self._told_of_refetch = True
            _log.warning(
                "samestep: the store of %s sends no ETag or time, so each run fetches its shards again.",
                shown(url),
            )
        return None

    def _ready(self, url: str, summary: Summary) -> tuple[IO[bytes], Summary] | None:
        if not (is_remote(url) or summary.compressed):
            return retried(url, lambda: open(url, "rb", buffering=0)), summary
        staged = self._staged_path(url, summary.stamp)
        try:
            if staged.stat().st_size != summary.size:
                return None
            with suppress(PermissionError):
                os.utime(staged)
            return staged.open("rb", buffering=0), summary
        except FileNotFoundError:
            return None

    def _build(self, url: str, version: Version, urgent: bool) -> tuple[IO[bytes], Summary]:
        """Called under the shard's lock."""
        index_path = self._index_path(url)
        index_path.parent.mkdir(parents=True, exist_ok=True)
        stamp = version.stamp or f"fetched/{time.time_ns()}"
        if (earlier := Summary.read(index_path)) is not None and earlier.stamp != stamp:
            self._staged_path(url, earlier.stamp).unlink(missing_ok=True)
        partial = self._disk.folder / f"{self._name(url)}.partial"
        mode = 0o666 if self.origin.is_public(url) else _PRIVATE
        with ExitStack() as undo:
            compressed = False
            if not is_remote(url):
                file = undo.enter_context(retried(url, lambda: self.origin.open(url)))
                compressed = file.read(2) == GZIP_MAGIC
            if staging := compressed or is_remote(url):
                undo.close()
                undo.callback(partial.unlink, missing_ok=True)
                self._disk.folder.mkdir(exist_ok=True)
                compressed = retried(url, lambda: self._download(url, version.size, partial, mode, urgent))
                file = undo.enter_context(partial.open("rb", BUFFER_BYTES))
            index, summary = scan(file, shown(url))
            file.seek(0)
            summary = summary._replace(
                stamp=stamp,
                indexed_at=time.time(),
                compressed=compressed,
                size=os.fstat(file.fileno()).st_size,
                head_digest=head_digest_of(file) if is_remote(url) else None,
                deep_digest=deep_digest_of(file, index),
            )
            index.write(index_path, summary, mode)
            if staging:
                self._disk.publish(partial, self._staged_path(url, stamp))
            undo.pop_all()
        return file, summary

    def _download(self, url: str, size: int | None, partial: Path, mode: int, urgent: bool) -> bool:
        """Write the uncompressed tar to `partial`, and say whether the shard was compressed."""
        name, written = shown(url), 0
        partial.unlink(missing_ok=True)
        partial.touch(mode)
        room = self._disk.reserve(partial, size or 1, size or 1, name, urgent=urgent)
        with self.origin.open(url) as remote, partial.open("r+b") as copy:
            source = io.BufferedReader(_Whole(remote, size), _CHUNK_BYTES)
            compressed = source.peek(2).startswith(GZIP_MAGIC)
            stream = gzip.GzipFile(fileobj=source) if compressed else source
            try:
                while chunk := stream.read1(_CHUNK_BYTES):
                    written += len(chunk)
                    if compressed and written > self._max_unpacked:
                        raise ShardError(
                            f"The shard {name} unpacks to more than {self._max_unpacked:,} bytes, which is "
                            "the limit for a compressed shard. Raise max_unpacked, or write smaller shards."
                        )
                    if written > room:
                        room = self._disk.reserve(partial, written, written * 5 // 4, name, urgent=urgent)
                    copy.write(chunk)
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                copy.truncate(copy.tell())
                scan(copy, name)  # Names the member, if the damage is inside the tar.
                raise ShardError(
                    f"The shard {name} is truncated or damaged ({error}). Copy it again."
                ) from None
            copy.truncate(written)
            copy.flush()
            os.fsync(copy.fileno())
        return compressed

    def _index_path(self, url: str) -> Path:
        return self.folder / "index" / f"{self._name(url)}.safetensors"

    def _staged_path(self, url: str, stamp: str) -> Path:
        return self._disk.folder / f"{self._name(url)}-{fingerprint(stamp.encode())}.tar"

    def _name(self, url: str) -> str:
        """Nothing that a shard holds or is called ever becomes a path, and no secret goes into one."""
        name = fingerprint(os.fsencode(without_password(unsigned(url))))
        index = f"{self.folder}/index/{name}.safetensors"
        # Another user's private copy. This one gets its own.
        is_anothers = os.path.exists(index) and not os.access(index, os.R_OK)
        return f"{name}-{os.getuid()}" if is_anothers else name


class _Whole(io.RawIOBase):
    """Raises if a transfer ends early, so that it is tried again and not taken for a truncated shard."""

    def __init__(self, file: IO[bytes], size: int | None) -> None:
        self._file, self._size, self._received = file, size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._file.read(len(buffer))
        buffer[: len(chunk)] = chunk
        self._received += len(chunk)
        if not chunk and self._size not in (None, self._received):
            raise ConnectionError(f"received {self._received:,} of {self._size:,} bytes")
        return len(chunk)
