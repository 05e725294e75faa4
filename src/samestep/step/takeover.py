"""Starts a large CPU sum in its first gradient's own memory, which saves a copy. No bit depends on it."""

import torch
from torch import Tensor


class Takeover:
    """Points flat buffers at gradients. Call `settle` before anything writes to them or sends them."""

    def __init__(self) -> None:
        self._unsettled: list[Tensor] = []
        self._holders_of_own = _holders(torch.empty(1, device="cpu"))

    def take(self, buffer: Tensor, gradient: Tensor) -> bool:
        """False, with nothing changed, unless the gradient is one whole block from torch's allocator."""
        if type(gradient) is not Tensor or gradient.is_neg() or not gradient.is_contiguous():
            return False
        storage = gradient.untyped_storage()
        if gradient.dtype != buffer.dtype or storage.nbytes() != buffer.nbytes or not storage.resizable():
            return False
        buffer.set_(storage)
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


def _holders(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)
