"""Finds buffers that need every micro-batch's writes, where only micro-batch 0's are kept."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import torch

from samestep.runtime.checksum import checksums
from samestep.runtime.hidden.marks import is_plain_tensor
from samestep.step.passes.buffers import Buffers, Place, is_torchs

# Enough to meet two alike, without comparing all pairs of thousands.
_MOST_COMPARED = 64
_COUNTS = torch.int32, torch.int64


class Content(NamedTuple):
    shape: tuple[int, ...]
    # The number itself, for a count.
    checksum: int


class Writes(NamedTuple):
    """What one pass did to the buffers that are kept."""

    input_sizes: tuple[int, ...]
    results: dict[Place, Content]
    # Counts that grew by the micro-batch's samples.
    tallies: list[Place]


def contents(buffers: Buffers) -> dict[Place, Content]:
    tensors = {place: tensor for place, tensor in buffers.present() if is_plain_tensor(tensor)}
    return {
        place: Content(tuple(t.shape), int(t) if t.numel() == 1 and t.dtype in _COUNTS else n)
        for (place, t), n in zip(tensors.items(), checksums(tensors.values()), strict=True)
    }


def writes(
    buffers: Buffers,
    start: dict[Place, Content],
    now: dict[Place, Content],
    sizes: tuple[int, ...],
    samples: int,
) -> Writes:
    """Running statistics are left out: one micro-batch is as good a sample as DDP's rank 0 has."""
    results = {
        place: content
        for place, content in now.items()
        if content != start.get(place) and place[0] in buffers.shared and not _is_statistic(buffers, place)
    }
    grown = (p for p, c in results.items() if p in start and c.checksum - start[p].checksum == samples > 1)
    return Writes(sizes, results, list(grown))


def lost(buffers: Buffers, passes: Sequence[Writes]) -> Iterator[Place]:
    """A cache follows the shapes of its input. What differs for equal shapes follows the data."""
    if len(passes) < 2:
        return
    for place in dict.fromkeys(place for each in passes for place in each.results):
        persists = place[0] in buffers.modules and buffers.persists(place)
        if all(place in each.tallies for each in passes):
            yield place
            continue
        for first, second in combinations(passes[:_MOST_COMPARED], 2):
            one, other = first.results.get(place), second.results.get(place)
            alike = one is not None and other is not None and one.shape == other.shape
            same_input = first.input_sizes == second.input_sizes
            if one != other and ((same_input or alike) if persists else (same_input and alike)):
                yield place
                break


def _is_statistic(buffers: Buffers, place: Place) -> bool:
    return place[1].startswith(("running_", "num_batches_tracked")) or is_torchs(buffers.modules[place[0]])
