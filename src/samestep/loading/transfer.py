"""Moves nested batches to the device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def map_tensors(data: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild `data` around `change(leaf)` for each tensor, or other object that has a `to` method."""
    if isinstance(data, torch.Tensor):
        return change(data)
    if isinstance(data, MutableMapping):
        # A copy keeps what Hugging Face's BatchEncoding holds beside its items.
        rebuilt = copy.copy(data)
        for key, value in data.items():
            rebuilt[key] = map_tensors(value, change)
        return rebuilt
    if isinstance(data, Mapping):
        return {key: map_tensors(value, change) for key, value in data.items()}
    if callable(getattr(data, "to", None)):  # PackedSequence, graph batches.
        return change(data)
    if isinstance(data, list | tuple):
        return rebuilt_with(data, [map_tensors(item, change) for item in data])
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        record = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(record, field.name, map_tensors(getattr(data, field.name), change))
        return record
    return data


def rebuilt_with(data: list[Any] | tuple[Any, ...], items: list[Any]) -> Any:
    """A list or tuple of `data`'s class, with its attributes. A subclass's constructor may take anything."""
    kind: Any = type(data)
    if kind in (list, tuple, torch.Size) or hasattr(kind, "n_fields"):  # The last as `torch.max` returns.
        return kind(items)
    rebuilt = tuple.__new__(kind, items) if isinstance(data, tuple) else list.__new__(kind)
    if isinstance(rebuilt, list):
        list.extend(rebuilt, items)
    # An attribute may be another name for an item.
    new = {id(old): item for old, item in zip(data, items, strict=True)}
    for name, value in getattr(data, "__dict__", {}).items():
        vars(rebuilt)[name] = new.get(id(value), value)
    return rebuilt


def pinnable(leaf: Any) -> Any:
    """Pinning keeps a tensor's strides, and raises if its elements overlap, as `expand` makes them."""
    if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided or leaf.is_nested:
        return leaf
    return leaf.contiguous() if 0 in leaf.stride() else leaf


class Transfer:
    """Copies on a stream of its own, so that a copy overlaps the compute already queued."""

    def __init__(self, device: torch.device, *, pin: bool = True) -> None:
        self._device, self._stays = device, device.type == "cpu"
        self._stream = torch.Stream(device) if pin and device.type in ("cuda", "xpu") else None

    def __call__(self, data: Any) -> Any:
        return data if self._stays else map_tensors(data, self._move)

    def _move(self, leaf: Any) -> Any:
        if self._stream is None or not isinstance(leaf, torch.Tensor) or not leaf.is_cpu or leaf.is_sparse:
            return leaf.to(self._device)
        compute = torch.accelerator.current_stream()
        with self._stream:
            moved = pinnable(leaf).pin_memory().to(self._device, non_blocking=True)
        compute.wait_stream(self._stream)
        moved.record_stream(compute)
        return moved
