"""A checkpoint's safetensors files. A snapshot *is* the file, ready to be hashed and sent anywhere."""

import math
import mmap
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import groupby
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from samestep.checkpoint.format.manifest import Manifest
from samestep.checkpoint.store.folder import Folder, Slot
from samestep.errors import CheckpointError
from samestep.runtime.devices.host_memory import host_bytes
from samestep.weights.layout import FileLayout, TensorFile


class SnapshotMemory:
    """Host memory for one file. It is kept between saves, since new pages cost more than the copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        # The latest snapshot's tensors, with neighbours of one type joined: the type, the start and the end.
        self._spans: list[tuple[torch.dtype, int, int]] = []

    @torch.no_grad()
    def snapshot(self, tensors: Mapping[str, Tensor]) -> memoryview:
        """The bytes of a safetensors file, valid until the next snapshot."""
        layout = FileLayout(tensors)
        if len(self._memory) < layout.size:
            self._allocate(layout.size)
        file = self._memory.numpy().data[: layout.size]
        file[: len(layout.header)] = layout.header
        self._spans = []
        for dtype, neighbours in groupby(layout.places, key=lambda name: tensors[name].dtype):
            places = [layout.places[name] for name in neighbours]
            self._spans.append((dtype, places[0].start, places[-1].stop))
        for name, tensor in tensors.items():
            place = self._memory[layout.places[name]].view(tensor.dtype).view(tensor.shape)
            place.copy_(tensor, non_blocking=True)
        if self._device.type != "cpu":
            torch.accelerator.synchronize()
        return file

    def holds_nan(self) -> bool:
        """Of the latest snapshot. Infinity is ordinary, as in a mask."""
        return any(
            self._memory[first:last].view(dtype).max().isnan()
            for dtype, first, last in self._spans
            if dtype.is_floating_point and dtype.itemsize > 1 and last > first
        )

    def reserve(self, size: int) -> None:
        """Touch the pages now, in another thread, so that the first snapshot is as quick as the rest."""
        self._allocate(size)
        self._memory[:: mmap.PAGESIZE].zero_()

    def _allocate(self, size: int) -> None:
        self._memory = self._memory.new_empty(0)
        size += size // 64 + 2**20  # Room for the header, and for state that grows a little.
        self._memory = host_bytes(size, self._device)


class Parts(ExitStack):
    """Reads a checkpoint's tensors by name, whichever process wrote them. Tied tensors come back tied."""

    def __init__(self, folder: Folder, slot: Slot, manifest: Manifest) -> None:
        super().__init__()
        self._folder, self._slot = folder, slot
        self._homes = {name: file for file, part in manifest.files.items() for name in part["tensors"]}
        self._beside = manifest.beside.get("tensors", {})
        self._opened: dict[str, TensorFile] = {}
        self._alive: WeakValueDictionary[str, Tensor] = WeakValueDictionary()

    def read(self, name: str) -> Tensor:
        if (tensor := self._alive.get(name)) is None:
            tensor = self._alive[name] = self.read_rows(name, None)
        return tensor

    def read_rows(self, name: str, rows: slice | None) -> Tensor:
        """With None, the whole tensor."""
        if name not in self._beside:
            return self._file(f"{self._slot}/{self._homes[name]}").read(name, rows)
        shape, places = self._beside[name]["shape"], self._beside[name]["places"]
        if len(places) == 1 and (file := self._file(places[0][0])).entries[places[0][1]]["shape"] == shape:
            return file.read(places[0][1], rows)
        values = torch.cat([self._file(path).read(key).view(-1) for path, key in places])
        if len(values) != math.prod(shape):
            raise CheckpointError(f"The saved tensor {name:.80} does not fit its place in its file.")
        return values.view(shape) if rows is None else values.view(shape)[rows].clone()

    def _file(self, path: str) -> TensorFile:
        if path not in self._opened:
            self._opened[path] = TensorFile(self.enter_context(self._folder.open(path)))
        return self._opened[path]
