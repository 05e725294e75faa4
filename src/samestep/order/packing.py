"""Which pieces of which documents share a row. The rule is part of the checkpoint format.

A document longer than a row gives whole rows, and a tail. Each row starts with the longest tail that is left,
and takes the longest that still fits until none does. That is worked out on the counts of each length, a
whole run of alike rows at a time, so only one sort grows with the number of documents.
"""

from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samestep.order.permutation import Indices


class DocumentSpan(NamedTuple):
    document: int
    start: int
    stop: int


class Packing(NamedTuple):
    """Arrays only, so that processes can share it."""

    lengths: NDArray[Any]
    # The documents that give whole rows, and those rows before each. They come first.
    long: NDArray[Any]
    long_starts: Indices
    # The documents, by the length of their tails.
    ranked: NDArray[Any]
    # For each pattern of rows, the rows and the runs before it.
    row_starts: Indices
    run_starts: Indices
    # For each run, where it starts in `ranked`, and how many of its tails each of the pattern's rows takes.
    runs: Indices

    @property
    def rows(self) -> int:
        return int(self.row_starts[-1])

    def pieces(self, row: int, length: int) -> list[DocumentSpan]:
        if row < self.long_starts[-1]:
            at = int(np.searchsorted(self.long_starts, row, side="right")) - 1
            start = (row - int(self.long_starts[at])) * length
            return [DocumentSpan(int(self.long[at]), start, start + length)]
        pattern = int(np.searchsorted(self.row_starts, row, side="right")) - 1
        repeat, pieces = row - int(self.row_starts[pattern]), []
        for first, take in self.runs[self.run_starts[pattern] : self.run_starts[pattern + 1]].tolist():
            for document in self.ranked[first + repeat * take :][:take].tolist():
                stop = int(self.lengths[document])
                pieces.append(DocumentSpan(document, stop - stop % length, stop))
        return pieces


def pack(lengths: Indices, length: int) -> Packing:
    whole, tails = np.divmod(lengths, length)
    long = np.flatnonzero(whole)
    long_starts = np.concatenate([[0], np.cumsum(whole[long])])
    # NumPy sorts 16 bits by radix, in linear time.
    ranked = np.argsort(tails.astype(np.min_scalar_type(length)), kind="stable")
    counts = np.bincount(tails)
    present = np.concatenate([[0], np.flatnonzero(counts[1:]) + 1])
    left, firsts = counts[present].tolist(), (np.cumsum(counts) - counts)[present].tolist()
    sizes = _Sizes(present.tolist(), left)
    row_starts, run_starts, runs = [int(long_starts[-1])], [0], []
    while pattern := _fill(length, sizes, left):
        repeats = min([left[place] // take for place, take in pattern])
        for place, take in pattern:
            runs.append((firsts[place], take))
            firsts[place] += repeats * take
            left[place] -= repeats * take
        row_starts.append(row_starts[-1] + repeats)
        run_starts.append(len(runs))
    narrow = np.min_scalar_type(len(lengths))
    return Packing(
        lengths.astype(np.min_scalar_type(lengths.max())),
        long.astype(narrow),
        long_starts,
        ranked.astype(narrow),
        np.array(row_starts),
        np.array(run_starts),
        np.array(runs, dtype=np.int64).reshape(-1, 2),
    )


class _Sizes:
    """The tails' lengths, each by its place among those that occur. Place 0 stands for none."""

    def __init__(self, sizes: list[int], left: list[int]) -> None:
        self.sizes, self._left = sizes, left
        # For a length that has run out, a shorter one to try next.
        self._shorter = list(range(-1, len(sizes) - 1))

    def longest(self, room: int, below: int) -> int:
        """The place of the longest that is left, fits, and lies below this place."""
        found = start = bisect_right(self.sizes, room, hi=below) - 1
        left, shorter = self._left, self._shorter
        while found and not left[found]:
            found = shorter[found]
        while start != found:
            shorter[start], start = found, shorter[start]
        return found


def _fill(room: int, lengths: _Sizes, left: list[int]) -> list[tuple[int, int]]:
    """One row, as the places of lengths and how many of each."""
    pattern, sizes, place = [], lengths.sizes, len(left)
    while place := lengths.longest(room, place):
        take = min(left[place], room // sizes[place])
        pattern.append((place, take))
        room -= take * sizes[place]
    return pattern
