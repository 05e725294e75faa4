"""Files in memory that have no name. They go when their last descriptor is closed."""

import mmap
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

_open: set["MemoryFile"] = set()


class MemoryFile:
    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = os.memfd_create("samestep-checkpoint") if descriptor is None else descriptor
        self.size, self._mapped = (
            os.fstat(self.descriptor).st_size,
            torch.empty(0, dtype=torch.uint8, device="cpu"),
        )
        _open.add(self)

    def mapped(self, size: int) -> torch.Tensor:
        """The file, at that size. Its pages stay, since new ones cost more than a copy."""
        if size != self.size:
            os.ftruncate(self.descriptor, size)
            self.size = size
        if size > len(self._mapped):
            os.ftruncate(self.descriptor, size + size // 64)  # A mapping cannot begin longer than its file.
            region = mmap.mmap(self.descriptor, 0)
            os.ftruncate(self.descriptor, size)
            region.madvise(mmap.MADV_DONTFORK)
            self._mapped = torch.frombuffer(region, dtype=torch.uint8)
        return self._mapped[:size]

    def write(self, data: memoryview | bytes) -> None:
        np.copyto(self.mapped(len(data)).numpy(), np.frombuffer(data, np.uint8))

    def read_into(self, target: memoryview, start: int) -> None:
        done = 0
        while done < len(target) and (count := os.preadv(self.descriptor, [target[done:]], start + done)):
            done += count

    def close(self) -> None:
        if self in _open:
            _open.discard(self)
            os.close(self.descriptor)
            self._mapped = self._mapped.new_empty(0)


def available_bytes() -> int:
    """On this host, and within a container's limit."""
    available = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError, LookupError):  # No such controller, or a limit of "max".
        own = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        for group in (folder := Path("/sys/fs/cgroup", own), *folder.parents[: len(Path(own).parts)]):
            with suppress(OSError, ValueError):
                sizes = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                used = int(sizes["anon"]) + int(sizes["shmem"])
                available = min(available, int((group / "memory.max").read_text()) - used)
    return available


def _leave_to_parent() -> None:
    """A loader's worker would keep them for as long as it lives."""
    while _open:
        os.close(_open.pop().descriptor)


os.register_at_fork(after_in_child=_leave_to_parent)
