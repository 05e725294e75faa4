"""The shard-aware order: each micro-batch number is a lane that reads its own run of shards.

A pass lays the shards end to end in a shuffled order, and lanes take consecutive stretches of that line, as
long as their micro-batches need. A host computes consecutive lanes, so it shares at most two shards.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from samestep.order.blend import Blend, apportion, passes
from samestep.order.permutation import Indices, Permutation, shuffle_within
from samestep.order.plan import Plan, cut

_BLOCK_SAMPLES = 1024


class ShardLayout(NamedTuple):
    """How a dataset is stored. One without shards counts as a single shard."""

    counts: Indices
    # The most shards that a lane mixes at a time.
    window: int = 1
    # Whether every pass lays the shards out as the first did.
    sticky: bool = False


class LanePlan(Plan):
    """The order over sharded sources, which are indexed end to end.

    With `weights` it draws a mixture, whose epochs hold the same numbers from each source as `MixturePlan`'s.
    """

    def __init__(
        self,
        length: int,
        layouts: Sequence[ShardLayout],
        weights: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(length, **options)
        self._blend = Blend(weights or [1])
        # A plain dataset starts a pass each epoch, so what `drop_last` leaves out still has its place.
        self._dealt = self._epoch_samples if weights else self.length
        self._sources: list[_Source] = []
        start = 0
        for number, layout in enumerate(layouts):
            self._sources.append(_Source(layout, start, self.seed, number))
            start += self._sources[-1].length
        steps, rest = divmod(self._dealt, self.batch_size)
        self._widths, last = (
            [len(part) for part in cut(np.arange(size), self.batch_size, self.micro_batches)]
            for size in (self.batch_size, rest)
        )
        self._lane_lengths = [steps * width + extra for width, extra in zip(self._widths, last, strict=True)]
        self._lanes = lru_cache(maxsize=3)(self._deal_lanes)

    def shards_ahead(self, step: int, numbers: range, until: float) -> list[tuple[int, int]]:
        """(source, shard) of what these lanes read now, and then of what they read next before `until`."""
        now: list[tuple[int, int]] = []
        later: list[tuple[int, int]] = []
        for number in numbers:
            for source in range(len(self._sources)):
                windows = islice(self._windows(step, number, source, until), 2)
                for wanted, shards in zip((now, later), windows, strict=False):
                    wanted += [(source, shard) for shard in shards]
        return now + later

    def shards_of_epoch(self, epoch: int, numbers: range) -> list[int]:
        """Every shard of the first source that these lanes read."""
        first, until = epoch * self.steps_per_epoch, (epoch + 1) * self.steps_per_epoch
        return sorted({s for n in numbers for shards in self._windows(first, n, 0, until) for s in shards})

    def _windows(self, step: int, number: int, source: int, until: float) -> Iterator[list[int]]:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        for ahead, first in ((epoch, step_in_epoch), (epoch + 1, 0)):
            last = int(min(self.steps_per_epoch, until - ahead * self.steps_per_epoch))
            if first < last:
                span = self._position(number, first), self._position(number, last)
                yield from self._lanes(ahead)[number].windows(source, *span)

    def _position(self, number: int, step_in_epoch: int) -> int:
        """The samples that a lane has given before this step."""
        if step_in_epoch * self.batch_size > self._dealt:
            return self._lane_lengths[number]
        return step_in_epoch * self._widths[number]

    def _parts(self, step: int, numbers: range) -> list[Indices]:
        epoch, at = divmod(step, self.steps_per_epoch)
        lanes = self._lanes(epoch)
        return [lanes[n].samples(self._position(n, at), self._position(n, at + 1)) for n in numbers]

    def _deal_lanes(self, epoch: int) -> list["_Lane"]:
        draws = self._blend.counts(epoch * self._dealt)
        ends = self._blend.counts((epoch + 1) * self._dealt)
        lanes = []
        for number, length in enumerate(self._lane_lengths):
            left = np.array([end - draw for draw, end in zip(draws, ends, strict=True)])
            takes = apportion(length, left).tolist() if length else [0] * len(draws)
            runs = [_Run(*run) for run in zip(self._sources, draws, takes, strict=True)]
            # Staggered, or a rare source would arrive in every lane at the same step.
            lanes.append(_Lane(runs, Fraction(2 * number + 1, 2 * self.micro_batches)))
            draws = [draw + take for draw, take in zip(draws, takes, strict=True)]
        return lanes


class _Source:
    def __init__(self, layout: ShardLayout, start: int, seed: int, number: int) -> None:
        self.layout, self.seed, self.number = layout, seed, number
        self.length = int(layout.counts.sum())
        self.first_samples = start + np.cumsum(layout.counts) - layout.counts
        self.line = lru_cache(maxsize=3)(self._line)

    def _line(self, tour: int) -> tuple[Indices, Indices]:
        """The shards in this pass's order, and the position at which each ends."""
        shards = np.flatnonzero(self.layout.counts)
        shards = shards[
            Permutation(len(shards), self.seed, "shards", self.number, tour)[np.arange(len(shards))]
        ]
        return shards, np.cumsum(self.layout.counts[shards])


class _Stretch:
    """Positions `start` to `stop` of one pass, reordered: window after window, each shuffled."""

    def __init__(self, source: _Source, tour: int, start: int, stop: int) -> None:
        self._source, self._tour, self._start = source, tour, start
        shards, ends = source.line(0 if source.layout.sticky else tour)
        first, last = np.searchsorted(ends, [start, stop - 1], side="right").tolist()
        count = last - first + 1
        picks = first + Permutation(count, source.seed, "lane", source.number, tour, start)[np.arange(count)]
        self._shards = shards[picks]
        starts = ends[picks] - source.layout.counts[self._shards]
        # A shard at either end is shared with the next lane, and only a piece of it is ours.
        sizes = np.minimum(ends[picks], stop) - np.maximum(starts, start)
        self._piece_ends = np.cumsum(sizes)
        self._shifts = np.maximum(start - starts, 0) - (self._piece_ends - sizes)
        windows = -(-count // source.layout.window)
        self._first_pieces = np.arange(windows + 1) * count // windows
        self._bounds = [0, *self._piece_ends[self._first_pieces[1:] - 1].tolist()]

    def windows(self, start: int, stop: int) -> Iterator[list[int]]:
        for window in self._overlapping(start, stop):
            yield self._shards[self._first_pieces[window] : self._first_pieces[window + 1]].tolist()

    def samples(self, start: int, stop: int) -> Indices:
        source, mixed = self._source, []
        for window in self._overlapping(start, stop):
            low, high = self._bounds[window : window + 2]
            order = Permutation(
                high - low, source.seed, "window", source.number, self._tour, self._start + low
            )
            mixed.append(low + order[np.arange(max(start, low), min(stop, high), dtype=np.int64) - low])
        positions = np.concatenate(mixed)
        pieces = np.searchsorted(self._piece_ends, positions, side="right")
        shards = self._shards[pieces]
        # Without this, a lane's piece of a shard would be a run of neighbours, which are often alike.
        offsets, counts = positions + self._shifts[pieces], source.layout.counts[shards]
        offsets = shuffle_within(offsets, counts, shards, source.seed, "shard", source.number, self._tour)
        samples: Indices = source.first_samples[shards] + offsets
        return samples

    def _overlapping(self, start: int, stop: int) -> range:
        return range(bisect_right(self._bounds, start) - 1, bisect_right(self._bounds, stop - 1))


class _Run:
    """What one lane takes from one source in an epoch. In a mixture it may span several passes."""

    def __init__(self, source: _Source, first: int, length: int) -> None:
        self._source, self._first, self.length = source, first, length
        self._kept: dict[int, _Stretch] = {}

    def stretches(self, start: int, stop: int) -> Iterator[tuple[_Stretch, int, int]]:
        """The stretches that hold these draws, each with the draws' positions inside it."""
        size = self._source.length
        for tour, low, high in passes(self._first + start, self._first + stop, size):
            begin, end = max(0, self._first - tour * size), min(size, self._first + self.length - tour * size)
            if tour not in self._kept:
                self._kept = {t: stretch for t, stretch in self._kept.items() if abs(t - tour) < 3}
                self._kept[tour] = _Stretch(self._source, tour, begin, end)
            yield self._kept[tour], low - begin, high - begin


class _Lane:
    def __init__(self, runs: list[_Run], phase: Fraction) -> None:
        self._runs = runs
        self._length = sum(run.length for run in runs)
        self._blend = Blend([run.length for run in runs], phase)
        self._counts = lru_cache(maxsize=2)(self._blend.counts)
        self._block_start, self._block = 0, np.empty(0, dtype=np.int64)

    def samples(self, start: int, stop: int) -> Indices:
        if start < stop and not self._block_start <= start < stop <= self._block_start + len(self._block):
            end = min(self._length, max(stop, start + _BLOCK_SAMPLES))
            block = np.empty(end - start, dtype=np.int64)
            for source, slots, draw in self._blend.deal(start, end):
                if len(slots):
                    stretches = self._runs[source].stretches(draw, draw + len(slots))
                    block[slots] = np.concatenate([stretch.samples(a, b) for stretch, a, b in stretches])
            self._block_start, self._block = start, block
        return self._block[start - self._block_start : stop - self._block_start].copy()

    def windows(self, source: int, start: int, stop: int) -> Iterator[list[int]]:
        if start < stop:
            draws = self._counts(start)[source], self._counts(stop)[source]
            for stretch, low, high in self._runs[source].stretches(*draws):
                yield from stretch.windows(low, high)
