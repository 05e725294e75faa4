"""Where a job's launchers meet: small JSON values, in a folder or in one of PyTorch's stores.

All that they agree on rests on one operation, `create`, which only the first caller wins.
"""

import json
import os
import posixpath
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar
from urllib.parse import quote

import torch.distributed as dist

from samestep.launchers.placement import LaunchError
from samestep.runtime.join import network
from samestep.runtime.join.rendezvous import serve_store

T = TypeVar("T")

# Launchers whose records differ in form must not meet.
_PROTOCOL = "samestep-hosts-1"
_PORT = 29400
_ANSWER_SECONDS = 5.0
_RETRY_SECONDS = 0.5


class Unreachable(Exception):
    """The board does not answer, for now."""


class Place(Protocol):
    def put(self, key: str, data: bytes) -> None: ...

    def create(self, key: str, data: bytes) -> None: ...

    def get(self, key: str) -> bytes | None: ...

    def names(self, folder: str) -> list[str]: ...

    def delete(self, key: str) -> None: ...


class Board:
    """No call waits for long, even on a dead mount or link. Keys have `/` between their parts.

    Attributes:
        server: The store, if this launcher serves it.
    """

    def __init__(self, name: str, connect: Callable[[], Place], server: dist.Store | None = None) -> None:
        self.name, self._connect, self.server = name, connect, server
        self._calls: SimpleQueue[Any] | None = None
        self._retry_at, self._trouble = 0.0, ""

    def put(self, key: str, value: Any) -> None:
        self._call(lambda place: place.put(key, json.dumps(value).encode()))

    def create(self, key: str, value: Any) -> None:
        """Unless the key has a value."""
        self._call(lambda place: place.create(key, json.dumps(value).encode()))

    def get(self, key: str) -> Any:
        return json.loads(self._call(lambda place: place.get(key)) or b"null")

    def names(self, folder: str) -> list[str]:
        """Of what has been `put` there."""
        return self._call(lambda place: place.names(folder))

    def delete(self, key: str) -> None:
        self._call(lambda place: place.delete(key))

    def _call(self, work: Callable[[Place], T]) -> T:
        if time.monotonic() >= self._retry_at:
            if self._calls is None:
                self._calls = SimpleQueue()
                threading.Thread(
                    target=self._serve, args=(self._calls,), name="samestep-board", daemon=True
                ).start()
            self._calls.put((work, outcome := Future[T]()))
            try:
                return outcome.result(_ANSWER_SECONDS)
            except (OSError, dist.DistError) as error:
                self._calls.put(None)  # That thread may never come back.
                self._calls, self._trouble = None, str(error).partition("\n")[0] or "no answer"
                self._retry_at = time.monotonic() + _RETRY_SECONDS
        raise Unreachable(self._trouble)

    def _serve(self, calls: SimpleQueue[Any]) -> None:
        place = None
        for work, outcome in iter(calls.get, None):
            try:
                outcome.set_result(work(place := place or self._connect()))
            except Exception as error:
                outcome.set_exception(error)


def own_board() -> Board:
    """For a launcher that is alone."""
    place = _StorePlace(dist.HashStore())
    return Board("this launcher", lambda: place)


def board_at(endpoint: str, job: str) -> Board:
    """The first launcher on the endpoint's host serves its store, as under torchrun."""
    name = f"{_PROTOCOL}-{quote(job, safe='')}"
    if (address := host_and_port(endpoint)) is None:
        folder = _own_folder(Path(endpoint.removeprefix("file://")).expanduser() / name)
        return Board(endpoint, lambda: _FolderPlace(folder))
    (host, port), server = address, None
    with suppress(OSError):  # It is another host's address, or the port has its server.
        network.listen(network.resolved(host)).close()
        server = serve_store(network.resolved(host) if network.is_loopback(host) else None, 60, port)

    def connect() -> Place:
        socket.create_connection(address, _ANSWER_SECONDS).close()  # The store's client would try for ever.
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=_ANSWER_SECONDS))
        return _StorePlace(dist.PrefixStore(name, store))

    return Board(endpoint, connect, server)


def host_and_port(endpoint: str) -> tuple[str, int] | None:
    """None for a folder."""
    if "/" in endpoint or os.path.isdir(endpoint):
        if "://" in endpoint.removeprefix("file://"):
            raise LaunchError(f"--rdzv-endpoint is HOST:PORT or a folder that all hosts see, not {endpoint}.")
        return None
    host, _, port = endpoint.rpartition(":") if ":" in endpoint.rpartition("]")[2] else (endpoint, "", "")
    if not host or (port and not (port.isdecimal() and 0 < int(port) < 2**16)):
        raise LaunchError(f"--rdzv-endpoint is HOST:PORT, with a port from 1 to 65535, not {endpoint}.")
    return host.strip("[]"), int(port or _PORT)


def _own_folder(folder: Path) -> Path:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (probe := folder / f".{secrets.token_hex(8)}").touch()
        try:
            os.link(probe, second := probe.with_suffix(".link"))
            second.unlink()
            # By a file of our own, since a file system may map users to others.
            is_ours = probe.stat().st_uid == folder.stat().st_uid
        finally:
            probe.unlink()
    except OSError as error:
        raise LaunchError(
            f"Launchers cannot meet in {folder}: {error}. Give --rdzv-endpoint a folder that you can write "
            "to, on a file system with hard links, or HOST:PORT."
        ) from None
    if not is_ours:
        raise LaunchError(f"{folder} is another user's. Choose another --rdzv-id or --rdzv-endpoint.")
    return folder


class _FolderPlace:
    """It takes no lock, which a frozen host would keep. PyTorch's FileStore does."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, key: str, data: bytes) -> None:
        self._written(key, data).replace(self._root / key)

    def create(self, key: str, data: bytes) -> None:
        with suppress(FileExistsError):
            os.link(path := self._written(key, data), self._root / key)
        path.unlink()

    def get(self, key: str) -> bytes | None:
        folder, name = posixpath.split(key)
        # Opening a folder makes an NFS client forget what it knew of the names in it.
        with suppress(FileNotFoundError):
            os.close(os.open(self._root / folder, os.O_RDONLY))
            return (self._root / folder / name).read_bytes()
        return None

    def names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError):
            return sorted(name for name in os.listdir(self._root / folder) if not name.startswith("."))
        return []

    def delete(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)

    def _written(self, key: str, data: bytes) -> Path:
        self._root.mkdir(0o700, exist_ok=True)
        (folder := (self._root / key).parent).mkdir(parents=True, exist_ok=True)
        (path := folder / f".{secrets.token_hex(8)}").write_bytes(data)
        return path


class _StorePlace:
    def __init__(self, store: dist.Store) -> None:
        self._store: Any = store

    def put(self, key: str, data: bytes) -> None:
        if not self._store.check([key]):
            folder, name = posixpath.split(key)
            self._store.append(f"{folder}/", f"{name}/")
        self._store.set(key, data)

    def create(self, key: str, data: bytes) -> None:
        self._store.compare_set(key, "", data)

    def get(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def names(self, folder: str) -> list[str]:
        return sorted({*(self.get(f"{folder}/") or b"").decode().split("/")} - {""})

    def delete(self, key: str) -> None:
        self._store.set(key, "null")  # A reader that has just found it would wait for it to come back.
