"""How many of a step's micro-batches each process computes. No bit depends on it."""

import heapq
from collections.abc import Sequence
from itertools import accumulate, pairwise

from samestep.order.plan import share

# The first micro-batch of the process at each position, and then the number of them all.
Bounds = tuple[int, ...]


class Shares:
    """The job's, so that the micro-batches of two loaders stay in pairs. All processes change it together.

    Attributes:
        readers: The loaders that have given training batches lately, and the threads that took them.
        trained: The loader whose batch a Step has taken last.
        waiting: The step and the bounds of its latest batch, until a Step has taken that.
        steps: Those that have ended, and `is_in_passes` of the next.
        may_pair: This process has used another loader's batch beside one that waited.
    """

    def __init__(self, processes: int) -> None:
        self._processes = processes
        self._moved: dict[int, Bounds] = {}
        self._fixed: set[int | None] = set()
        self.readers: set[tuple[int, int]] = set()
        self.trained: int | None = None
        self.waiting: tuple[int, Bounds | None] | None = None
        self.steps, self.is_in_passes, self.may_pair = 0, False, False

    def bounds(self, micro_batches: int) -> Bounds | None:
        """None for the even split."""
        return self._moved.get(micro_batches)

    def counts(self, micro_batches: int) -> list[int]:
        bounds = self._moved.get(micro_batches) or even_bounds(self._processes, micro_batches)
        return [stop - start for start, stop in pairwise(bounds)]

    def can_move(self, micro_batches: int) -> bool:
        return 1 < self._processes < micro_batches and self._fixed.isdisjoint((None, micro_batches))

    def move(self, counts: Sequence[int]) -> None:
        """From the next batch that is loaded."""
        self._moved[sum(counts)] = bounds = (0, *accumulate(counts))
        if bounds == even_bounds(self._processes, sum(counts)):
            del self._moved[sum(counts)]

    def keep_even(self, micro_batches: int | None = None) -> None:
        """From now on, for steps of so many, or for all."""
        self._fixed.add(micro_batches)
        self._moved = {count: bounds for count, bounds in self._moved.items() if self.can_move(count)}


def even_bounds(processes: int, micro_batches: int) -> Bounds:
    return (*(share(at, processes, micro_batches).start for at in range(processes)), micro_batches)


def quickest_counts(paces: Sequence[float], counts: Sequence[int]) -> list[int]:
    """Those with which the last process ends soonest, by as few moves as that takes. Each keeps one."""
    counts = list(counts)
    ends = [(-pace * count, at) for at, (pace, count) in enumerate(zip(paces, counts, strict=True))]
    next_ends = [(pace * (count + 1), at) for at, (pace, count) in enumerate(zip(paces, counts, strict=True))]
    heapq.heapify(ends)
    heapq.heapify(next_ends)
    # One that has given is never the soonest to take, and one that has taken is never the last.
    while counts[giver := ends[0][1]] > 1 and next_ends[0][0] < -ends[0][0]:
        taker = next_ends[0][1]
        counts[giver], counts[taker] = counts[giver] - 1, counts[taker] + 1
        heapq.heapreplace(ends, (-paces[giver] * counts[giver], giver))
        heapq.heapreplace(next_ends, (paces[taker] * (counts[taker] + 1), taker))
    return counts
