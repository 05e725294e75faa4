"""Buffers, such as BatchNorm's statistics, across a step's micro-batches."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from samestep.runtime.group import Group
from samestep.step.exchange.broadcast import broadcast, copy_all, is_writable

_Place = tuple[int, str]  # A module's number, and the buffer's name in it.
Snapshot = dict[_Place, Tensor]
Shapes = list[tuple[_Place, torch.dtype, tuple[int, ...]]]


class Buffers:
    """Reads and rewrites buffers where they stand, since a module may replace or resize its own.

    A non-persistent buffer that appears or changes shape is a cache, such as a table of positions that
    grows. It is left alone, because its module keeps other notes about it.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._tables = [module._buffers for module in self._modules]
        self._shared_shapes: Shapes = []

    def snapshot(self) -> Snapshot:
        if not any(self._tables):
            return {}
        current = dict(self._current())
        copies = [torch.empty_like(tensor) for tensor in current.values()]
        copy_all(copies, [tensor.detach() for tensor in current.values()])
        return dict(zip(current, copies, strict=True))

    def restore(self, snapshot: Snapshot) -> None:
        if not snapshot and not any(self._tables):
            return
        for place, _ in list(self._current()):
            if place not in snapshot and self._persists(place):
                self._tables[place[0]][place[1]] = None
        targets, sources = [], []
        for place, saved in snapshot.items():
            buffers, name = self._tables[place[0]], place[1]
            tensor = buffers.get(name)
            if tensor is not None and tensor.shape == saved.shape and tensor.dtype == saved.dtype:
                if tensor.grad_fn is not None:
                    tensor = buffers[name] = tensor.detach()
                targets.append(tensor.data)
                sources.append(saved)
            elif self._persists(place):
                buffers[name] = saved.clone()
        copy_all(targets, sources)

    def news(self, kept: Snapshot) -> Shapes | None:
        """On rank 0: what the others must learn before they can receive `kept`, if anything."""
        shapes = [(place, tensor.dtype, tuple(tensor.shape)) for place, tensor in kept.items()]
        return None if shapes == self._shared_shapes else shapes

    def learn(self, news: Shapes | None) -> None:
        if news is not None:
            self._shared_shapes = news

    def adopt(self, group: Group, device: torch.device, kept: Snapshot) -> None:
        """Every process takes rank 0's `kept`."""
        if group.rank != 0:
            kept = {
                place: torch.empty(shape, dtype=kind, device=device)
                for place, kind, shape in self._shared_shapes
            }
        if kept:
            broadcast(group, "buffers", kept.values())
        self.restore(kept)

    def _current(self) -> Iterator[tuple[_Place, Tensor]]:
        for number, table in enumerate(self._tables):
            for name, tensor in table.items():
                if tensor is not None and is_writable(tensor):
                    yield (number, name), tensor

    def _persists(self, place: _Place) -> bool:
        return place[1] not in self._modules[place[0]]._non_persistent_buffers_set
