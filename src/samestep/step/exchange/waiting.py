"""Where partial sums wait for their turn: on the device if they fit there, or else in host memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samestep.runtime.devices.host_memory import host_bytes

# Only a Step's second step shows its peak, with the optimizer's state beside the activations.
_FIRST_LOOK, _LOOK_EVERY = 2, 16


class WaitingSums:
    """Each process chooses for itself, since the place changes no bit.

    Attributes:
        slots: For each slot of the stack that waits, one flat buffer for each type.
    """

    def __init__(self, forms: Sequence[tuple[int, torch.dtype]], device: torch.device, count: int) -> None:
        self._forms, self._device = forms, device
        self._bytes = sum(size * dtype.itemsize for size, dtype in forms)
        self.slots = [self._buffers(on_device=False) for _ in range(count)]
        self._steps = self._on_device = 0

    def begin_step(self) -> bool:
        """Returns whether `slots` has other buffers."""
        step, self._steps = self._steps, self._steps + 1
        is_due = step == _FIRST_LOOK or (self._on_device and step % _LOOK_EVERY == 0)
        if not (is_due and self.slots and self._bytes) or (free := _free_at_peak(self._device)) is None:
            return False
        # Half the room is left for longer batches and fragments. Once they take much of it, sums leave.
        room = max(free + self._on_device * self._bytes, 0)
        fitting = int(room / (2 if step == _FIRST_LOOK else 1.5) // self._bytes)
        before = self._on_device
        self._on_device = min(fitting, len(self.slots) if step == _FIRST_LOOK else before)
        for depth in range(min(before, self._on_device), max(before, self._on_device)):
            # A slot moves twice as often as the one below it.
            self.slots[-1 - depth] = self._buffers(on_device=depth < self._on_device)
        return self._on_device != before

    def _buffers(self, *, on_device: bool) -> list[Tensor]:
        if on_device:
            return [torch.zeros(size, dtype=dtype, device=self._device) for size, dtype in self._forms]
        return [host_bytes(size * dtype.itemsize, self._device).view(dtype) for size, dtype in self._forms]


def _free_at_peak(device: torch.device) -> int | None:
    """The bytes that the device had left when this process used most. None if it does not say."""
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return None
    usable = module.mem_get_info(device)[0] + module.memory_reserved(device)
    if hasattr(module, "get_per_process_memory_fraction"):
        total = module.get_device_properties(device).total_memory
        usable = min(usable, total * module.get_per_process_memory_fraction(device))
    return int(usable - module.max_memory_allocated(device))
