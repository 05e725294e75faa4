"""Finds the newest whole snapshot among the launchers, and shows it to every process as a folder."""

import io
import os
import posixpath
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, NamedTuple

import torch
import torch.distributed as dist

from samestep.checkpoint.memory.files import MemoryFile
from samestep.checkpoint.memory.keeper import BACKEND_SECONDS
from samestep.checkpoint.store.folder import Folder
from samestep.runtime.comm.group import Group
from samestep.runtime.link import Link

_REQUEST, _ANSWER, _DONE = 1, 2, -1
_BLOCK = 2**24


class Found(NamedTuple):
    # Has one checkpoint, under any slot's name.
    folder: Folder
    step: int
    notes: dict[str, Any]


@contextmanager
def newer_in_memory(link: Link, group: Group, key: str, saved: int | None) -> Iterator[Found | None]:
    """Than the step `saved` on the disk. The launcher is told which of the two it is. A joint call."""
    with ExitStack() as cleanup:
        own: dict[str, dict[str, MemoryFile]] = defaultdict(dict)
        listed = []
        for facts, descriptor in link.ask("list", key=key):
            assert descriptor is not None
            own[facts["snapshot"]][facts["name"]] = file = MemoryFile(descriptor)
            cleanup.callback(file.close)
            listed.append(facts | {"bytes": file.size})
        holders: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        snapshots, sizes = {}, {}
        for rank, theirs in enumerate(group.gather("resume", listed)):
            for facts in (each for each in theirs if saved is None or each["step"] > saved):
                holders[facts["snapshot"]][facts["name"]].append(rank)
                snapshots[facts["snapshot"]], sizes[facts["snapshot"], facts["name"]] = facts, facts["bytes"]
        whole = [facts for name, facts in snapshots.items() if len(holders[name]) == facts["files"]]
        newest = max(whole, key=lambda facts: facts["step"], default=None)
        name = newest and newest["snapshot"]
        link.tell("drop", key=key, but=name)
        if newest is None:
            if snapshots or saved is not None:
                link.tell("resumed", in_memory=False, is_lost=bool(snapshots))
            yield None
            return
        link.tell("resumed", in_memory=True, is_lost=False)
        places = {each: (sizes[name, each], ranks) for each, ranks in sorted(holders[str(name)].items())}
        folder = _MemoryFolder(group, own[str(name)], places)
        yield Found(folder, newest["step"], newest)
        folder.close()


class _MemoryFolder(Folder):
    """Each process serves what its host has, so none holds more than it reads. Building it is joint."""

    def __init__(
        self, group: Group, own: dict[str, MemoryFile], places: dict[str, tuple[int, list[int]]]
    ) -> None:
        self.location, self.local = "the launchers' memory", None
        self._group, self._own, self._places, self._names = group, own, places, list(places)
        is_spread = any(len(ranks) < group.size for _, ranks in places.values())
        self._backend = group.backends.new("gloo", BACKEND_SECONDS) if is_spread else None
        self._server = threading.Thread(target=self._serve, name="samestep-serve", daemon=True)
        if is_spread:
            self._server.start()

    def open(self, name: str) -> IO[bytes]:
        if (name := posixpath.basename(name)) not in self._places:
            raise FileNotFoundError(name)
        return _File(self, name, self._places[name][0])  # type: ignore[return-value]

    def read_into(self, name: str, target: memoryview, start: int) -> None:
        if name in self._own:
            self._own[name].read_into(target, start)
            return
        ranks = self._places[name][1]
        for at in range(0, len(target), _BLOCK):
            block, holder = (
                torch.frombuffer(target[at : at + _BLOCK], dtype=torch.uint8),
                ranks[self._group.rank % len(ranks)],
            )
            self._ask(holder, self._names.index(name), start + at, len(block))
            dist.recv(block, holder, self._backend, _ANSWER)

    def close(self) -> None:
        """A joint call."""
        if self._backend is not None:
            self._group.gather("resume")
            self._ask((self._group.rank + 1) % self._group.size, _DONE, 0, 0)
            self._server.join()
            self._group.gather("resume")
            self._group.backends.destroy(self._backend)

    def _ask(self, rank: int, *numbers: int) -> None:
        dist.send(torch.tensor(numbers, device="cpu"), rank, self._backend, _REQUEST)

    def _serve(self) -> None:
        request = torch.zeros(3, dtype=torch.int64, device="cpu")
        with suppress(RuntimeError):  # Another process has died, so the round ends.
            while (asker := dist.recv(request, None, self._backend, _REQUEST)) >= 0 and request[0] != _DONE:
                number, start, size = request.tolist()
                block = torch.empty(size, dtype=torch.uint8, device="cpu")
                self._own[self._names[number]].read_into(block.numpy().data, start)
                dist.send(block, asker, self._backend, _ANSWER)


class _File(io.RawIOBase):
    def __init__(self, folder: _MemoryFolder, name: str, size: int) -> None:
        self._folder, self._name, self._size, self._at = folder, name, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._at)
        self.readinto(data := bytearray(left if size < 0 else min(size, left)))
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self._size - self._at)]
        self._folder.read_into(self._name, target, self._at)
        self._at += len(target)
        return len(target)
