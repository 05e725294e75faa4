"""Large buffers in host memory that a device copies to and from."""

import mmap
import os
import weakref
from contextlib import suppress

import torch
from torch import Tensor

_PORTABLE = 1  # cudaHostRegisterPortable


def host_bytes(size: int, device: torch.device) -> Tensor:
    """Pinned for CUDA, and no larger than asked: `pin_memory=True` rounds up to a power of two."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # A kernel without huge pages.
            region.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    if device.type == "cuda":
        region.madvise(mmap.MADV_DONTFORK)  # Forking a loader's worker would copy every pinned page.
        with torch.cuda.device(device):  # Another thread would make a context on device 0.
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, _PORTABLE))
        weakref.finalize(region, _unpin, memory.data_ptr(), device, os.getpid()).atexit = False
    return memory


def _unpin(address: int, device: torch.device, pid: int) -> None:
    if os.getpid() == pid:
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # A copy may still be queued.
            torch.cuda.cudart().cudaHostUnregister(address)
