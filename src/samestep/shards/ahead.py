"""Stages shards in the background, before they are read."""

import threading
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from samestep.order.lanes import LanePlan
from samestep.order.plan import Plan, share
from samestep.shards.cache import Cache
from samestep.shards.dataset import TarShards, catalog_of, layout_of, needs_staging
from samestep.shards.errors import ShardError
from samestep.shards.parallel import on_processes
from samestep.urls import is_remote

_Shard = tuple[Cache, str]

_THREADS = 4
_AHEAD_IN_ORDER = 2


class Ahead:
    """Follows a plan over these sources, for the lanes of one process."""

    def __init__(self, sources: Sequence[Any], plan: Plan, lanes: range) -> None:
        self._plan, self._lanes = plan, lanes
        self._sources = {n: catalog_of(s) for n, s in enumerate(sources) if needs_staging(s)}
        self._wanted: list[_Shard] = []
        self._downloads = _Downloads()
        weakref.finalize(self, self._downloads.queue.clear)

    def advance(self, step: int, until: float) -> None:
        """Stage what is read from this step on, most urgent first. What is behind may be evicted."""
        sources = self._sources
        coming = [(sources[n], shard) for n, shard in self._coming(step, until) if n in sources]
        wanted = list(dict.fromkeys((source.cache, source.urls[shard]) for source, shard in coming))
        if wanted != self._wanted:
            for cache, url in () if self._wanted else dict(reversed(wanted)).items():
                # Clients import on first use, and a worker forked during a thread's import would hang.
                with suppress(ShardError):
                    cache.origin.version(url)
            for cache, url in set(self._wanted).difference(wanted):
                cache.release(url)
            self._wanted = wanted
            self._downloads.replace(wanted)

    def _coming(self, step: int, until: float) -> list[tuple[int, int]]:
        plan = self._plan
        if isinstance(plan, LanePlan):
            return plan.shards_ahead(step, self._lanes, until)
        if type(plan) is not Plan or plan.shuffle:
            return []  # Any shard may be next, so each is staged when a sample needs it.
        starts, at = self._sources[0].starts, step % plan.steps_per_epoch
        stop = min(plan.length, starts[-1], (at + until - step) * plan.batch_size)
        first, last = (bisect_right(starts, sample) - 1 for sample in (at * plan.batch_size, stop - 1))
        return [(0, shard) for shard in range(first, min(first + _AHEAD_IN_ORDER, last) + 1)]


def shards_of_host(dataset: TarShards, host: int, hosts: int, epoch: int, **order: Any) -> list[int]:
    """What one of several equal hosts reads in an epoch."""
    layout = layout_of(dataset)
    assert layout is not None
    plan = LanePlan(len(dataset), [layout], **order)
    return plan.shards_of_epoch(epoch, share(host, hosts, plan.micro_batches))


def stage_now(dataset: TarShards, shards: list[int]) -> None:
    """Stage all of these, or say that they do not fit."""
    catalog = catalog_of(dataset)
    cache, urls = catalog.cache, [catalog.urls[shard] for shard in shards]
    summaries = on_processes(cache.prepare, urls, "Staging shards")
    for shard, summary in zip(shards, summaries, strict=True):
        catalog.check_count(shard, summary)
    if evicted := len(urls) - sum(map(cache.holds, urls, summaries)):
        raise ShardError(
            f"{evicted} of the {len(urls)} shards did not fit in the budget. Raise it, or leave the rest to "
            "the loader, which stages shards as it goes."
        )


class _Downloads:
    """Its threads are daemons, so that a job can end in the middle of a download, and end when idle."""

    def __init__(self) -> None:
        self.queue: deque[_Shard] = deque()
        self._lock = threading.Lock()
        self._running = 0

    def replace(self, shards: list[_Shard]) -> None:
        # Plain local shards need only an index, and threads would just fight over the interpreter's lock.
        threads = sum(is_remote(url) or not url.endswith(".tar") for _, url in shards) or min(1, len(shards))
        with self._lock:
            self.queue.clear()
            self.queue.extend(shards)
            while self._running < min(_THREADS, threads):
                self._running += 1
                threading.Thread(target=self._work, name="samestep-staging", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                try:
                    cache, url = self.queue.popleft()
                except IndexError:
                    self._running -= 1
                    return
            # The reader that needs the shard tries again, and reports at its own step.
            with suppress(ShardError):
                cache.prepare(url, urgent=False)
