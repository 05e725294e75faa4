"""A checkpoint's safetensors files.

The safetensors library wants a local path, or holds a second copy of the file. Here the snapshot *is* the
file, ready to be hashed and sent anywhere, and a reader fetches only its own tensors from a URL.
"""

import json
import math
import mmap
import struct
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from operator import itemgetter
from typing import IO, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from samestep.checkpoint.format.manifest import Manifest
from samestep.checkpoint.store.folder import Folder, Slot
from samestep.errors import CheckpointError
from samestep.runtime.devices.host_memory import host_bytes

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float4_e2m1fn_x2: "F4",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_BY_CODE = {code: dtype for dtype, code in DTYPES.items()}
_LENGTH = struct.Struct("<Q")
# torch counts pairs of 4-bit values, and safetensors counts the values.
_PAIRS = torch.float4_e2m1fn_x2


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
        # Wider types go first, which aligns every tensor without the gaps that the format forbids.
        entries: dict[str, dict[str, Any]] = {}
        size = 0
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
            offsets = [size, size := size + tensor.nbytes]
            shape = _last_times(tensor.shape, 2) if tensor.dtype == _PAIRS else tensor.shape
            entries[name] = {"dtype": DTYPES[tensor.dtype], "shape": shape, "data_offsets": offsets}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        start = _LENGTH.size + len(header)
        if len(self._memory) < start + size:
            self._allocate(start + size)
        file = self._memory.numpy().data[: start + size]
        file[:start] = _LENGTH.pack(len(header)) + header
        self._spans = []
        for code, neighbours in groupby(entries.values(), key=itemgetter("dtype")):
            ends = [end for entry in neighbours for end in entry["data_offsets"]]
            self._spans.append((_BY_CODE[code], start + ends[0], start + ends[-1]))
        for name, tensor in tensors.items():
            first, last = entries[name]["data_offsets"]
            place = self._memory[start + first : start + last].view(tensor.dtype).view(tensor.shape)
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
        self._sizes = {file: part["bytes"] for file, part in manifest.files.items()}
        self._opened: dict[str, tuple[IO[bytes], int, dict[str, Any]]] = {}
        self._alive: WeakValueDictionary[str, Tensor] = WeakValueDictionary()

    def read(self, name: str) -> Tensor:
        if (tensor := self._alive.get(name)) is None:
            tensor = self._alive[name] = self.read_rows(name, None)
        return tensor

    def read_rows(self, name: str, rows: slice | None) -> Tensor:
        """With None, the whole tensor."""
        file, start, entries = self._open(self._homes[name])
        entry = entries[name]
        dtype = _BY_CODE[entry["dtype"]]
        shape = _last_times(entry["shape"], 0.5) if dtype == _PAIRS else entry["shape"]
        first, last = entry["data_offsets"]
        size = self._sizes[self._homes[name]] - start
        if not 0 <= first <= last <= size or last - first != math.prod(shape) * dtype.itemsize:
            raise CheckpointError(f"The checkpoint's tensor {name:.80} does not fit its place in its file.")
        if rows is not None:
            if rows.stop > shape[0]:
                raise CheckpointError(f"The checkpoint's tensor {name:.80} has fewer rows than the model's.")
            start += rows.start * math.prod(shape[1:]) * dtype.itemsize
            shape = [rows.stop - rows.start, *shape[1:]]
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        file.seek(start + first)
        if tensor.numel():
            file.readinto(tensor.view(-1).view(torch.uint8).numpy())  # type: ignore[attr-defined]
        return tensor

    def _open(self, part: str) -> tuple[IO[bytes], int, dict[str, Any]]:
        if part not in self._opened:
            file = self.enter_context(self._folder.open(f"{self._slot}/{part}"))
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            self._opened[part] = (
                file,
                _LENGTH.size + length,
                json.loads(file.read(min(length, self._sizes[part]))),
            )
        return self._opened[part]


def _last_times(shape: Sequence[int], factor: float) -> list[int]:
    return [*shape[:-1], int(factor * shape[-1])] if shape else [2]
