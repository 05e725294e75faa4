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
        self._memory = torch.get_device_module(device)
        self._can_measure = bool(count and self._bytes) and hasattr(self._memory, "mem_get_info")
        # The allocator's own peak as last read, and the most that anything but these sums has taken.
        self._peak = self._needed = 0

    def end_passes(self) -> None:
        """Here, since a script that logs its memory resets the peak between steps."""
        is_open = self._can_measure and (self._on_device or self._steps <= _FIRST_LOOK)
        if is_open and (peak := self._memory.max_memory_allocated(self._device)) != self._peak:
            self._peak, self._needed = peak, max(self._needed, peak - self._on_device * self._bytes)

    def begin_step(self) -> bool:
        """Returns whether `slots` has other buffers."""
        step, self._steps = self._steps, self._steps + 1
        is_due = step == _FIRST_LOOK or (self._on_device and step % _LOOK_EVERY == 0)
        if not (is_due and self._can_measure and self._needed):
            return False
        # Half the room is left for longer batches and fragments. Once they take much of it, sums leave.
        room = max(self._usable() - self._needed, 0)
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

    def _usable(self) -> float:
        """The bytes that this process has, and those that it could still get."""
        memory, device = self._memory, self._device
        usable: float = memory.mem_get_info(device)[0] + memory.memory_reserved(device)
        if not hasattr(memory, "get_per_process_memory_fraction"):
            return usable
        total: int = memory.get_device_properties(device).total_memory
        return min(usable, total * float(memory.get_per_process_memory_fraction(device)))
