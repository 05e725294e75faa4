"""Stages shards in the background, before they are read."""

import threading
from collections import deque
from contextlib import suppress

from samestep.shards.cache import Cache
from samestep.shards.errors import ShardError

Wanted = tuple[Cache, str]

_THREADS = 4


class Ahead:
    """Its threads are daemons, so that a job can end in the middle of a download, and end when idle."""

    def __init__(self) -> None:
        self._wanted: list[Wanted] = []
        self._queue: deque[Wanted] = deque()
        self._lock = threading.Lock()
        self._running = 0

    def want(self, shards: list[Wanted]) -> None:
        """Stage these, most urgent first. Those no longer listed may be evicted."""
        if shards == self._wanted:
            return
        for cache, url in set(self._wanted).difference(shards):
            cache.release(url)
        self._wanted = shards
        with self._lock:
            self._queue = deque(dict.fromkeys(shards))
            while self._running < min(_THREADS, len(self._queue)):
                self._running += 1
                threading.Thread(target=self._work, name="samestep-staging", daemon=True).start()

    def stop(self) -> None:
        """Start no further download."""
        self._queue = deque()
        self._wanted = []

    def _work(self) -> None:
        while True:
            with self._lock:
                try:
                    cache, url = self._queue.popleft()
                except IndexError:
                    self._running -= 1
                    return
            # The reader that needs the shard tries again, and reports at its own step.
            with suppress(ShardError):
                cache.prepare(url, urgent=False)
