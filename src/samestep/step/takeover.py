"""Starts a large CPU sum in its first gradient's own memory, which saves a copy. No bit depends on it."""

import torch
from torch import Tensor


class Takeover:
    """Points flat buffers at gradients. Call `settle` before anything writes to them or sends them."""

    def __init__(self, movable: set[Tensor]) -> None:
        self._movable = movable
        self._unsettled: list[Tensor] = []
        self._holders_of_own = _holders(torch.empty(1, device="cpu"))

    def take(self, buffer: Tensor, gradient: Tensor) -> bool:
        """False, with nothing changed, if the gradient must be copied."""
        if buffer not in self._movable or not _is_whole_block(gradient) or gradient.dtype != buffer.dtype:
            return False
        buffer.set_(gradient.untyped_storage())
        self._unsettled.append(buffer)
        return True

    def settle(self) -> None:
        """Copy after all where another parameter, a hook or a custom backward still holds the memory.

        Autograd itself holds a gradient until its hooks return, so `take` cannot tell.
        """
        while self._unsettled:
            buffer = self._unsettled.pop()
            if _holders(buffer) > self._holders_of_own:
                buffer.set_(buffer.clone().untyped_storage())


def _is_whole_block(tensor: Tensor) -> bool:
    """Its values, in order, are all of a block from torch's own allocator."""
    if type(tensor) is not Tensor or tensor.is_neg() or not tensor.is_contiguous():
        return False
    storage = tensor.untyped_storage()
    return storage.nbytes() == tensor.nbytes and storage.resizable()


def _holders(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)
