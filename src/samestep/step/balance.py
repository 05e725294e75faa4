"""Measures each process's pace, and moves micro-batches away from one that stays slow."""

import math
import threading
import time
from collections import deque
from statistics import median

import torch

from samestep.loading.batch import LocalBatch
from samestep.runtime.comm.shares import even_bounds, quickest_counts
from samestep.runtime.run import Context
from samestep.text import printable

# A window has at least so many steps and seconds, and ends in one small gather.
_WINDOW_STEPS, _WINDOW_SECONDS = 3, 1.0
# A move must pay in each of so many windows in a row, by this share of a step.
_WINDOWS, _GAIN = 3, 0.08
_MOST_WINDOWS = 96


class Balance:
    """Lives as long as its Step."""

    def __init__(self, context: Context) -> None:
        self._context, self._group, self._shares = context, context.group, context.group.shares
        self._activity = context.group.activity
        self._paces: list[float] = []
        self._left, self._steps, self._began = _WINDOW_STEPS, 0, time.perf_counter()
        self._loading = self._activity.seconds_loading
        # Of each window: the paces by position, and a step's seconds.
        self._windows: deque[tuple[list[float], float]] = deque(maxlen=_WINDOWS)
        # A move rebuilds buffers and drops what was fetched ahead, so moves in quick turns come ever later.
        self._rest, self._resting = 0, 0
        self._events: list[torch.Event] = []

    def begin_passes(self, local_batch: LocalBatch) -> None:
        self._is_on = self._context.settings.balance and self._shares.can_move(local_batch.micro_batches)
        self._started, self._events = time.perf_counter() - self._activity.seconds_waiting, []
        self._shares.is_in_passes = True
        self._mark()

    def end_passes(self) -> None:
        self._seconds = time.perf_counter() - self._activity.seconds_waiting - self._started
        self._shares.is_in_passes = False
        self._mark()

    def end_step(self, step: int, local_batch: LocalBatch, trained_bytes: int) -> None:
        """A joint call."""
        self._shares.trained, waiting = id(local_batch.identity), self._shares.waiting
        self._shares.waiting = waiting if waiting and waiting[0] > step else None
        self._shares.steps += 1
        if not self._is_on:
            return
        loading, self._loading = (
            self._activity.seconds_loading - self._loading,
            self._activity.seconds_loading,
        )
        if len(self._events) == 2:  # The step has waited for the device since.
            self._seconds = max(self._seconds, self._events[0].elapsed_time(self._events[1]) / 1000)
        if local_batch.parts:
            self._paces.append((loading + self._seconds) / len(local_batch.parts))
        self._steps += 1
        if self._steps >= self._left:
            self._end_window(local_batch.micro_batches, trained_bytes)

    def _mark(self) -> None:
        """The host runs ahead of such a device, so the device keeps the time."""
        if self._is_on and (device := self._context.device).type in ("cuda", "xpu"):
            self._events.append(torch.Event(device, enable_timing=True))
            self._events[-1].record()

    def _end_window(self, micro_batches: int, trained_bytes: int) -> None:
        group, readers, now = self._group, self._shares.readers, time.perf_counter()
        # With a second loader, or a thread, processes may not take up new shares at the same batch.
        is_steady = [thread for _, thread in readers] == [threading.get_ident()]
        can_move = is_steady and self._paces and _has_room(self._context.device, trained_bytes)
        own = median(self._paces) if can_move else None, (now - self._began) / self._steps
        everyone = group.gather("comparing paces", (*own, self._shares.may_pair))
        by_rank, seconds, may_pair = zip(*everyone, strict=True)
        if any(may_pair):
            self._shares.keep_even(micro_batches)
        readers.clear()
        self._left = max(_WINDOW_STEPS, math.ceil(_WINDOW_SECONDS / seconds[0]))
        self._paces, self._steps, self._began, self._resting = [], 0, now, self._resting - 1
        self._rest //= 1 + (self._resting < -_MOST_WINDOWS)
        if None in by_rank or self._resting >= 0:
            self._windows.clear()
            return
        self._windows.append(([by_rank[rank] for host in group.hosts for rank in host], seconds[0]))
        if len(self._windows) == _WINDOWS and self._shares.can_move(micro_batches):
            self._decide(micro_batches)

    def _decide(self, micro_batches: int) -> None:
        now = self._shares.counts(micro_batches)
        paces = [median(each) for each in zip(*(paces for paces, _ in self._windows), strict=True)]
        bounds = even_bounds(len(now), micro_batches)
        even = [bounds[at + 1] - bounds[at] for at in range(len(now))]
        counts = quickest_counts(paces, even)
        if _longest(paces, even) < (1 + _GAIN) * _longest(paces, counts):  # It sends the fewest bytes.
            counts = even
        if any(_longest(own, now) - _longest(own, counts) < _GAIN * step for own, step in self._windows):
            return
        self._shares.move(counts)
        self._windows.clear()
        self._resting, self._rest = self._rest, min(_MOST_WINDOWS, 2 * self._rest or _WINDOWS)
        self._tell(paces, counts, is_even=counts == even)

    def _tell(self, paces: list[float], counts: list[int], *, is_even: bool) -> None:
        group, log = self._group, self._context.run.log
        if is_even:
            log.info("samestep: the processes keep pace again, so they share the micro-batches evenly.")
            return
        at = paces.index(max(paces))
        rank = [rank for host in group.hosts for rank in host][at]
        log.info(
            "samestep: a micro-batch takes rank %d (host %s) %.1f ms, and the quickest %.1f ms, so it now "
            "gets %d of %d.",
            *(rank, printable(group.members[rank].host), 1000 * paces[at], 1000 * min(paces)),
            *(counts[at], sum(counts)),
        )


def _longest(paces: list[float], counts: list[int]) -> float:
    return max(pace * count for pace, count in zip(paces, counts, strict=True))


def _has_room(device: torch.device, trained_bytes: int) -> bool:
    """An uneven share may need one more partial sum on the device, in twice the weights' precision."""
    return device.type != "cuda" or torch.cuda.mem_get_info(device)[0] > 3 * trained_bytes
