"""The layout of a safetensors file.

The safetensors library wants a local path, or holds a second copy of the file. With this a writer holds one
tensor at a time, and a reader fetches only its own rows from a URL.
"""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import IO, Any

import torch
from torch import Tensor

from samestep.errors import CheckpointError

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
    torch.complex64: "C64",
}
_BY_CODE = {code: dtype for dtype, code in DTYPES.items()}
# torch counts pairs of 4-bit values, and safetensors counts the values.
_PAIRS = torch.float4_e2m1fn_x2
_LONGEST_HEADER = 10**8  # The format's own limit.


class FileLayout:
    """Of a file to write. The tensors give only the types and shapes.

    Attributes:
        header: The file's first bytes.
        places: Where each tensor lies in the file, in the file's order.
        size: Of the whole file.
    """

    def __init__(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
        _check(tensors)
        entries: dict[str, Any] = {}
        size = 0
        # Wider types go first, which aligns every tensor without the gaps that the format forbids.
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
            offsets = [size, size := size + tensor.numel() * tensor.dtype.itemsize]
            shape = _last_times(tensor.shape, 2) if tensor.dtype == _PAIRS else tensor.shape
            entries[name] = {"dtype": DTYPES[tensor.dtype], "shape": shape, "data_offsets": offsets}
        document = {"__metadata__": metadata, **entries} if metadata else entries
        text = json.dumps(document, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.header = len(text).to_bytes(8, "little") + text
        start = len(self.header)
        self.places = {
            name: slice(*(start + at for at in each["data_offsets"])) for name, each in entries.items()
        }
        self.size = start + size


class TensorFile:
    """An open file, of which only the header and what is asked for is read."""

    def __init__(self, file: IO[bytes]) -> None:
        length = int.from_bytes(file.read(8), "little")
        self.entries: dict[str, Any] = json.loads(file.read(min(length, _LONGEST_HEADER)))
        self.metadata = {key: str(value) for key, value in self.entries.pop("__metadata__", {}).items()}
        self._file, self._start = file, 8 + length
        file.seek(0, os.SEEK_END)  # Not every store's file returns its position from this.
        self._size = file.tell() - self._start

    def head(self, name: str, size: int) -> bytes:
        """A tensor's first bytes."""
        self._file.seek(self._start + self.entries[name]["data_offsets"][0])
        return self._file.read(size)

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        entry = self.entries[name]
        dtype = _BY_CODE[entry["dtype"]]
        shape = _last_times(entry["shape"], 0.5) if dtype == _PAIRS else entry["shape"]
        first, last = entry["data_offsets"]
        if not 0 <= first <= last <= self._size or last - first != math.prod(shape) * dtype.itemsize:
            raise CheckpointError(f"The saved tensor {name:.80} does not fit its place in its file.")
        if rows is not None:
            if rows.stop > shape[0]:
                raise CheckpointError(f"The saved tensor {name:.80} has fewer rows than the model's.")
            first += rows.start * math.prod(shape[1:]) * dtype.itemsize
            shape = [rows.stop - rows.start, *shape[1:]]
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        self._file.seek(self._start + first)
        if tensor.numel():
            self._file.readinto(as_bytes(tensor).numpy())  # type: ignore[attr-defined]
        return tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's values in row-major order, as flat uint8. A view, if it is contiguous."""
    flat = tensor.resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _check(tensors: Mapping[str, object]) -> None:
    for name, value in tensors.items():
        if not isinstance(value, Tensor) or not isinstance(name, str):
            raise CheckpointError(
                f"{name!r} is a {type(value).__name__}, and a plain safetensors file holds only named "
                "tensors."
            )
        if value.dtype not in DTYPES:
            raise CheckpointError(f"{name!r} is of {value.dtype}, which a safetensors file does not hold.")


def _last_times(shape: Sequence[int], factor: float) -> list[int]:
    return [*shape[:-1], int(factor * shape[-1])] if shape else [2]
