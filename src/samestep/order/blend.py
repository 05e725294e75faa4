"""Deals an endless run of positions to sources in exact proportions, with no randomness."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

from samestep.order.permutation import Indices

_HALF = Fraction(1, 2)


class Blend:
    """Halves the sources again and again, and deals between each two halves as a line is drawn on a grid.

    Every `sum(weights)` positions hold each source exactly `weight` times. At any other position a source
    is less than one draw a halving away from its share. `phase`, in [0, 1), shifts the pattern.
    """

    def __init__(self, weights: Sequence[int], phase: Fraction = _HALF) -> None:
        self._sources = [source for source, weight in enumerate(weights) if weight]
        self._totals = [0, *accumulate(weight for weight in weights if weight)]
        self._count = len(weights)
        self._phase = phase

    def counts(self, position: int) -> list[int]:
        """Each source's draws before this position."""
        counts = [0] * self._count
        for source, _, draws in self.deal(position, position):
            counts[source] = draws
        return counts

    def deal(self, start: int, stop: int) -> Iterator[tuple[int, Indices, int]]:
        """For each source: its number, its slots counted from `start`, and its draws before `start`."""
        return self._deal(0, len(self._sources), start, np.arange(stop - start, dtype=np.int64))

    def _deal(self, first: int, last: int, start: int, slots: Indices) -> Iterator[tuple[int, Indices, int]]:
        if last - first == 1:
            yield self._sources[first], slots, start
            return
        middle = (first + last) // 2
        left, total = (self._totals[end] - self._totals[first] for end in (middle, last))
        before, error = divmod(start * left + total * self._phase.numerator // self._phase.denominator, total)
        words = np.int64 if total * (len(slots) + 1) < 2**63 else object
        goes_left = np.diff((np.arange(len(slots) + 1, dtype=words) * left + error) // total) > 0
        yield from self._deal(first, middle, before, slots[goes_left])
        yield from self._deal(middle, last, start - before, slots[~goes_left])


def passes(start: int, stop: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Draws `start` to `stop` from a source that is read again and again, as (pass, start, stop) in each."""
    while start < stop:
        number, first = divmod(start, length)
        last = min(length, first + stop - start)
        yield number, first, last
        start += last - first


def apportion(amount: int, sizes: Indices, phase: int = 0) -> Indices:
    """Whole shares of `amount`, which is at most the sum of `sizes`, in proportion to them."""
    ends = np.cumsum(sizes)
    total = int(ends[-1])
    if total * (amount + 1) >= 2**63:
        ends = ends.astype(object)
    return np.diff((ends * amount + phase % total) // total, prepend=0).astype(np.int64)
