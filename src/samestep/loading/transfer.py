"""Moves nested batches to the device."""

from typing import Any

import torch

from samestep.nested import map_tensors


def pinnable(leaf: Any) -> Any:
    """Pinning keeps a tensor's strides, and raises if its elements overlap, as `expand` makes them."""
    if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided or leaf.is_nested:
        return leaf
    return leaf.contiguous() if 0 in leaf.stride() else leaf


class Transfer:
    """Copies on a stream of its own, so that a copy overlaps the compute already queued."""

    def __init__(self, device: torch.device, *, pin: bool = True) -> None:
        self._device = device
        self._stream = torch.Stream(device) if pin and device.type in ("cuda", "xpu") else None

    def __call__(self, data: Any) -> Any:
        return map_tensors(data, self._move)

    def _move(self, leaf: Any) -> Any:
        if self._stream is None or not isinstance(leaf, torch.Tensor) or not leaf.is_cpu or leaf.is_sparse:
            return leaf.to(self._device)
        compute = torch.accelerator.current_stream()
        with self._stream:
            moved = pinnable(leaf).pin_memory().to(self._device, non_blocking=True)
        compute.wait_stream(self._stream)
        moved.record_stream(compute)
        return moved
