"""Where each piece's gradient lies in the flat buffers. No bit of a result depends on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from samestep.step.pieces import Piece, sum_dtype
from samestep.step.tree import Move

BUCKET_BYTES = 16 * 2**20
ALONE_FROM = 2**18
# In elements. Some kernels sum in another order when a tensor's start is not aligned.
_ALIGNMENT = 64


@dataclass
class SumBuffers:
    """Where an exchange keeps this process's partial sums."""

    # For each micro-batch that it holds.
    moves: dict[int, Move]
    # What those moves fill, in the shape of the weights.
    slots: list[dict[Piece, Tensor]]
    # Where the first slots wait in this step. If any do, slots that are `AT_HAND` apart are the same memory.
    parked: list[dict[Piece, Tensor]]
    # What must be complete, beside the earlier ones, before each bucket leaves.
    buckets: list[Sequence[Piece]]
    # Where each owned piece's whole gradient ends up, flat.
    totals: dict[Piece, Tensor]


@dataclass(eq=False)
class Segment:
    """One owner's pieces within one bucket: a single message. Those that can travel alone come last."""

    owner: int
    weight_dtype: torch.dtype
    size: int
    offsets: dict[Piece, int]

    @property
    def dtype(self) -> torch.dtype:
        return sum_dtype(self.weight_dtype)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def split(self, values: Tensor) -> dict[Piece, Tensor]:
        return {piece: values[offset : offset + piece.size] for piece, offset in self.offsets.items()}


class Layout:
    """Buckets in the order that backward is likely to fill them, each holding every owner's segments."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        """`pieces` are in the model's order, those of one parameter together."""
        self.buckets = [_place(run) for run in _runs(pieces[::-1])]
        self.segments = [segment for bucket in self.buckets for segment in bucket]


def views(buffers: Mapping[Segment, Tensor]) -> dict[Piece, Tensor]:
    """Every piece's part of its segment's buffer, in the shape of its weights."""
    return {
        piece: piece.shaped(flat)
        for segment, buffer in buffers.items()
        for piece, flat in segment.split(buffer).items()
    }


def aligned(size: int) -> int:
    return max(1, -(-size // _ALIGNMENT)) * _ALIGNMENT


def travels_alone(piece: Piece) -> bool:
    """Whether its new weights are worth a message of their own, which saves a copy at each end."""
    # Weights of more dimensions may change their memory format between steps.
    return piece.size >= ALONE_FROM and piece.weights().dim() <= 2 and piece.weights().is_contiguous()


def _place(run: list[Piece]) -> list[Segment]:
    segments: dict[object, Segment] = {}
    for piece in sorted(run, key=travels_alone):
        key = piece.owner, piece.parameter.dtype
        segment = segments.setdefault(key, Segment(*key, 0, {}))
        segment.offsets[piece] = segment.size
        segment.size += aligned(piece.size)
    return list(segments.values())


def _runs(pieces: Sequence[Piece]) -> list[list[Piece]]:
    runs: list[list[Piece]] = []
    filled = BUCKET_BYTES
    for piece in pieces:
        if filled >= BUCKET_BYTES:
            runs.append([])
            filled = 0
        runs[-1].append(piece)
        filled += piece.size * sum_dtype(piece.parameter.dtype).itemsize
    return runs


def as_real(tensor: Tensor) -> Tensor:
    """Complex sums go through real arithmetic, where adding is exact about zeros and infinities."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
