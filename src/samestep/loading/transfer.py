"""Moves nested batches to the device."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from samestep.nested import map_leaves, map_tensors
from samestep.runtime.devices.checksum import version_of


def pinned(data: Any) -> Any:
    return map_leaves(data, _pin, lambda leaf: callable(getattr(type(leaf), "pin_memory", None)))


def pinnable(leaf: Any) -> Any:
    """Pinning keeps a tensor's strides, and raises if its elements overlap, as `expand` makes them."""
    if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.is_nested:
        return leaf
    return leaf.contiguous() if 0 in leaf.stride() else leaf


class Transfer:
    """Copies on a stream of its own, so that a copy overlaps the compute already queued."""

    def __init__(self, device: torch.device, *, pin: bool = True) -> None:
        self._device = device
        self._stream = torch.Stream(device) if pin and device.type in ("cuda", "xpu") else None
        self._passes: deque[torch.Event] = deque()

    def make_room(self) -> None:
        """Wait for the pass before the last. Until then, the allocator cannot use its data's memory again."""
        if self._stream is not None:
            self._passes.append(torch.accelerator.current_stream().record_event())
            if len(self._passes) > 1:
                self._passes.popleft().synchronize()

    def __call__(self, data: Any) -> Any:
        return map_tensors(data, self.move)

    def move(self, leaf: Any) -> Any:
        if self._stream is None or not _is_on_host(leaf):
            return leaf.to(self._device)
        compute = torch.accelerator.current_stream()
        with self._stream:
            moved = _pin(leaf).to(self._device, non_blocking=True)
        compute.wait_stream(self._stream)
        moved.record_stream(compute)
        return moved


class Loan:
    """A copy of some data on the device, for as long as a pass needs it."""

    def __init__(self, transfer: Transfer, data: Any) -> None:
        self._transfer = transfer
        transfer.make_room()
        # By the id of each copy: the copy, its version and its original.
        self._copies: dict[int, tuple[Tensor, int, Tensor]] = {}
        self.data = map_tensors(data, self._lend)

    def returned(self) -> Any:
        """The data on the host again. As on the CPU, the batch's next use sees what the pass changed."""
        return map_tensors(self.data, self._take_back)

    def _lend(self, leaf: Any) -> Any:
        if isinstance(moved := self._transfer.move(leaf), Tensor):
            self._copies[id(moved)] = moved, version_of(moved), leaf
        return moved

    def _take_back(self, leaf: Any) -> Any:
        found = self._copies.get(id(leaf))
        return found[2] if found is not None and found[1] == version_of(leaf) else leaf


def _is_on_host(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_cpu and not leaf.is_sparse


def _pin(leaf: Any) -> Any:
    return leaf if isinstance(leaf, Tensor) and not _is_on_host(leaf) else pinnable(leaf).pin_memory()
