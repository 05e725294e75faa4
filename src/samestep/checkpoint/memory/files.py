"""Files in memory that have no name. They go when their last descriptor is closed."""

import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
import torch

_open: set["MemoryFile"] = set()


class MemoryFile:
    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.size = descriptor, os.fstat(descriptor).st_size
        _open.add(self)

    @classmethod
    def of(cls, data: memoryview | bytes | int) -> Self:
        """With those bytes, or of that size."""
        descriptor = os.memfd_create("samestep-checkpoint")
        with open(descriptor, "wb", closefd=False) as file:
            file.truncate(data) if isinstance(data, int) else file.write(data)
        return cls(descriptor)

    def mapped(self) -> torch.Tensor:
        region = mmap.mmap(self.descriptor, self.size)
        region.madvise(mmap.MADV_DONTFORK)
        return torch.frombuffer(region, dtype=torch.uint8)

    def read_into(self, target: memoryview, start: int) -> None:
        done = 0
        while done < len(target) and (count := os.preadv(self.descriptor, [target[done:]], start + done)):
            done += count

    def close(self) -> None:
        if self in _open:
            _open.discard(self)
            os.close(self.descriptor)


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
    for file in list(_open):
        file.close()


os.register_at_fork(after_in_child=_leave_to_parent)
