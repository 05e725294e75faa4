"""A quick checksum of a tensor's bits, computed where the tensor lies."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

_COLUMNS = 1024
_WORDS = {1: torch.uint8, 2: torch.int16}


def is_plain_tensor(value: object) -> bool:
    """One whose bits can be read as they lie."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def version_of(tensor: Tensor) -> int:
    """It grows with each write in place. An inference tensor has none."""
    return 0 if tensor.is_inference() else int(tensor._version)


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """For one wait on each device. Any one changed value changes a tensor's, and so does moving values."""
    return read_checksums(list(map(checksum, tensors)))


def read_checksums(sums: list[Tensor]) -> list[int]:
    numbers = [0] * len(sums)
    for device in {value.device for value in sums}:
        places = [place for place, value in enumerate(sums) if value.device == device]
        for place, number in zip(places, torch.stack([sums[p] for p in places]).tolist(), strict=True):
            numbers[place] = number
    return numbers


def checksum(tensor: Tensor) -> Tensor:
    """Integer sums, which no kernel's order changes, of the rows and columns of a grid of its words."""
    flat = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous().view(-1)
    words = flat.as_strided(flat.shape, (1,)).view(_WORDS.get(flat.itemsize, torch.int32))
    whole = len(words) - len(words) % _COLUMNS
    grid, rest = words[:whole].view(-1, _COLUMNS), words[whole:]
    if whole:
        rest = torch.cat([grid.sum(0, dtype=words.dtype), grid.sum(1, dtype=words.dtype), rest])
    return (rest * _odd_numbers(len(rest).bit_length(), rest.device)[: len(rest)]).sum()


@cache
def _odd_numbers(bits: int, device: torch.device) -> Tensor:
    """Far apart, so that small changes do not cancel."""
    numbers = torch.arange(1, 2**bits + 1, device=device) * 0x1E3779B97F4A7C15
    return (numbers ^ (numbers >> 29)) | 1
