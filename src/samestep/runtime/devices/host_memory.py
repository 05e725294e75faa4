"""Large buffers in host memory that a device copies to and from."""

import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

_PORTABLE = 1  # cudaHostRegisterPortable


def host_bytes(size: int, device: torch.device) -> Tensor:
    """Pinned for CUDA, and no larger than asked: `pin_memory=True` rounds up to a power of two."""
    return mapped_bytes(size, partial(_pin, device) if device.type == "cuda" else None)


def mapped_bytes(size: int, hold: Callable[[int, int], Callable[[], None]] | None) -> Tensor:
    """`hold(address, size)` returns what must run when the tensor is gone, before the pages go."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # A kernel without huge pages.
            region.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(region, dtype=np.uint8)
    if hold is not None:
        region.madvise(mmap.MADV_DONTFORK)  # Forking a loader's worker would copy every pinned page.
        weakref.finalize(array, _release, hold(array.ctypes.data, size), os.getpid(), region).atexit = False
    return torch.from_numpy(array)


def _release(let_go: Callable[[], None], pid: int, _: mmap.mmap) -> None:
    """It holds the region, which would be unmapped before any finalizer of its own ran."""
    if os.getpid() == pid:
        let_go()


def _pin(device: torch.device, address: int, size: int) -> Callable[[], None]:
    with torch.cuda.device(device):  # Another thread would make a context on device 0.
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))
    return partial(_unpin, device, address)


def _unpin(device: torch.device, address: int) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # A copy may still be queued.
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(address))
