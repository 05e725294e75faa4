"""The units of ownership: whole parameters, and fixed chunks of large ones."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from samestep.step.dtensors import is_sharded, stand_in

T = TypeVar("T")

# Part of the checkpoint format. Kernels treat a tensor's tail, and each thread's range, apart from the
# rest, so the cuts must not follow the number of processes.
CHUNK = 2**20
_WHOLE_UP_TO = 4 * CHUNK


@dataclass(eq=False)
class Piece:
    parameter: Tensor
    # None for a whole parameter.
    chunk: int | None
    size: int
    owner: int = 0
    # For a sharded parameter. It holds the piece's weights only on the owner, during an update.
    stand_in: Tensor | None = None

    @property
    def span(self) -> range:
        """Among the parameter's flat values."""
        start = (self.chunk or 0) * CHUNK
        return range(start, start + self.size)

    def of(self, tensor: Tensor) -> Tensor:
        """This piece's part of a tensor in the parameter's shape."""
        if self.chunk is None:
            return tensor
        return tensor.reshape(-1)[self.chunk * CHUNK : self.chunk * CHUNK + self.size]

    def weights(self) -> Tensor:
        if self.stand_in is not None:
            return self.stand_in
        return self.parameter if self.chunk is None else self.of(self.parameter.detach())

    def shaped(self, flat: Tensor) -> Tensor:
        """A view of `size` flat values with the shape and memory format of `weights()`."""
        if self.chunk is not None:
            return flat
        return flat.as_strided(self.parameter.shape, torch.empty_like(self.parameter, device="meta").stride())

    def key(self, name: str) -> str:
        """What a checkpoint calls this piece of the parameter `name`."""
        return name if self.chunk is None else f"{name}#{self.chunk}"


def cut(parameter: Tensor, *, divisible: bool) -> list[Piece]:
    size = parameter.numel()
    if not divisible or size <= _WHOLE_UP_TO or parameter.is_complex() or not parameter.is_contiguous():
        pieces = [Piece(parameter, None, size)]
    else:
        pieces = [Piece(parameter, at // CHUNK, min(CHUNK, size - at)) for at in range(0, size, CHUNK)]
    for piece in pieces if is_sharded(parameter) else ():
        shape = parameter.shape if piece.chunk is None else (piece.size,)
        piece.stand_in = stand_in(shape, parameter.dtype, parameter.device)
    return pieces


def assign_owners(new: Iterable[Piece], owned: Iterable[Piece], processes: int) -> None:
    totals = [0] * processes
    for piece in owned:
        totals[piece.owner] += piece.size
    for piece, rank in deal({piece: piece.size for piece in new}, totals).items():
        piece.owner = rank


def deal(sizes: Mapping[T, int], totals: Sequence[int]) -> dict[T, int]:
    """Give each item, largest first, to the rank that has least. `totals` is what each has already."""
    loads = sorted((total, rank) for rank, total in enumerate(totals))
    ranks = {}
    for item in sorted(sizes, key=lambda item: -sizes[item]):
        total, ranks[item] = loads[0]
        heapq.heapreplace(loads, (total + sizes[item], ranks[item]))
    return ranks


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of a parameter's gradient sum, and of the weights that its optimizer sees."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
