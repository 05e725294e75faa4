"""Where shards come from: local paths and fsspec URLs."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from stat import S_IROTH, S_IXOTH
from typing import IO, Any, NamedTuple, TypeVar

from samestep.shards.errors import MissingShardError, RefusedError, ShardError
from samestep.shards.headers import BUFFER_BYTES
from samestep.text import printable
from samestep.urls import ends_in_http, is_http, is_remote, public, scrubbed, shown, unsigned

T = TypeVar("T")

_PAUSES = (0.1, 0.5, 2.0, 5.0, 15.0)  # Seconds before each further attempt.
_SILENCE_SECONDS = 60
_BLOCK_BYTES = 16 * 2**20
# What each store calls that which changes with a file. Digests of the contents come before times.
_TAGS = (
    *("ETag", "etag", "md5Hash", "Content-MD5", "Digest", "blob_id", "xet_hash", "sha"),
    *("Last-Modified", "LastModified", "mtime", "last_modified", "modificationTime", "modify", "created"),
)

_log = logging.getLogger("samestep")


class Version(NamedTuple):
    # Changes when the shard does. None if the store offers nothing that would.
    stamp: str | None
    size: int | None


class Origin:
    """Opens URLs. File systems are looked up at each use, since one cannot cross a fork."""

    def __init__(self, storage_options: Mapping[str, Any] | None = None) -> None:
        self._options = dict(storage_options or {})

    def filesystem(self, url: str) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        def connect() -> tuple[Any, str]:
            options = self._options if is_remote(url) else {}
            try:
                if is_http(url):
                    from aiohttp import ClientTimeout

                    # aiohttp's default ends any download after five minutes, and no stalled one sooner.
                    timeout = ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
                    client = {"timeout": timeout, **options.get("client_kwargs", {})}
                    options = {**options, "client_kwargs": client}
                found: tuple[Any, str] = url_to_fs(url, **options)
                return found
            except (ImportError, ValueError) as error:
                reason = scrubbed(error, url)
            raise ShardError(
                f"Cannot open {shown(url)}: {reason}. HTTP needs the package aiohttp, and S3 needs s3fs."
            )

        return retried(url, connect)

    def is_public(self, url: str) -> bool:
        """Whether every user of this host could read it."""
        if is_remote(url):
            return is_http(url) and public(url) == url and not self._options
        path = Path(url).resolve()
        return bool(path.stat().st_mode & S_IROTH) and all(p.stat().st_mode & S_IXOTH for p in path.parents)

    def version(self, url: str) -> Version:
        if not is_remote(url):
            status = retried(url, lambda: os.stat(url))
            # Copies keep the modification time, and tar rounds sizes to 10 KiB.
            return Version(f"{status.st_size}/{status.st_mtime_ns}/{status.st_ctime_ns}", status.st_size)
        filesystem, path = self.filesystem(url)

        def look() -> Any:
            filesystem.invalidate_cache(path)
            return filesystem.info(path)

        facts = retried(url, look)
        tag = next((facts[name] for name in _TAGS if facts.get(name)), None)
        return Version(tag and f"{facts['size']}/{tag}", facts["size"])

    def is_folder(self, url: str) -> bool:
        if not is_remote(url):
            return os.path.isdir(url)
        if is_http(url):  # fsspec would download the file to look for links in it.
            return False
        filesystem, path = self.filesystem(url)
        return bool(retried(url, lambda: filesystem.isdir(path)))

    def open(self, url: str, block: int = _BLOCK_BYTES) -> IO[bytes]:
        """For one read from the start. A store is asked for `block` bytes at a time."""
        if not is_remote(url):
            return open(url, "rb", BUFFER_BYTES)
        filesystem, path = self.filesystem(url)
        # 0 makes HTTP one request, which needs no support for ranges.
        file: IO[bytes] = filesystem.open(path, "rb", block_size=0 if is_http(url) else block)
        return file


def retried(url: str, action: Callable[[], T]) -> T:
    """Whatever fails in the end is a `ShardError`, which no loader skips."""
    pauses = iter(_PAUSES if is_remote(url) else ())
    while True:
        try:
            return action()
        except ShardError:
            raise
        except Exception as error:
            # fsspec reports every HTTP failure, even a refused connection, as a missing file.
            hidden = ends_in_http(url) and isinstance(error, FileNotFoundError) and error.__cause__
            cause = hidden or error
        # Outside the handler, since the library's error holds the whole URL, and must not be chained.
        status = getattr(cause, "status", None)
        signed = unsigned(url) != url
        if isinstance(cause, FileNotFoundError) or status == 404 or (status == 410 and not signed):
            raise MissingShardError(f"There is no file {shown(url)}. Check the path.")
        reason = printable(
            f"HTTP status {status}" if status else f"{type(cause).__name__}: {scrubbed(cause, url)}"
        )
        failure = f"Could not read {shown(url)} ({reason})."
        if isinstance(cause, PermissionError) or status in (400, 401, 403, 410):
            raise RefusedError(failure + signed * " Its signature may have expired.")
        if (pause := next(pauses, None)) is None:
            raise ShardError(failure)
        _log.warning("samestep: reading %s failed (%s). Trying again.", shown(url), reason)
        time.sleep(pause)
