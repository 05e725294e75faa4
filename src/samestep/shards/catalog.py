"""A dataset's shards: where they are, and how many samples each holds."""

import os
from contextlib import suppress
from functools import cached_property
from itertools import accumulate

import numpy as np

from samestep.order.seeds import fingerprint
from samestep.shards.cache import Cache
from samestep.shards.digests import head_digest_of
from samestep.shards.errors import ShardError
from samestep.shards.headers import BUFFER_BYTES
from samestep.shards.index import Summary
from samestep.shards.listing import counts_beside
from samestep.shards.origin import retried
from samestep.shards.parallel import on_processes, on_threads
from samestep.urls import is_remote, public, shown

_MOST_DIGESTED = 32
# Shards with counts are indexed for a digest's sake only if they are local, and this small in all.
_MOST_INDEXED_BYTES = 2**28


class Catalog:
    """Without `counts`, building it indexes every shard, and refuses one that may have lost samples.

    Attributes:
        starts: The number of each shard's first sample, and then the number of samples.
        needs_staging: Whether reading a shard may first take a download, an unpacking or an indexing.
    """

    def __init__(
        self, urls: list[str], counts: list[int] | None, cache: Cache, *, accept: bool = False
    ) -> None:
        self.urls, self.cache = urls, cache
        self.needs_staging = counts is not None or any(map(is_remote, urls))
        self._summaries: list[Summary] = []
        self.counts = [summary.samples for summary in self.index()] if counts is None else counts
        self.starts = [0, *accumulate(self.counts)]
        if counts is None and not accept:
            self._refuse_short_shards()

    def index(self) -> list[Summary]:
        """Look at every shard, whatever the counts say."""
        if not self._summaries:
            look = self.cache.summary
            known = on_threads(look, self.urls) if self.needs_staging else list(map(look, self.urls))
            found = {url: summary for url, summary in zip(self.urls, known, strict=True) if summary}
            missing = [url for url in dict.fromkeys(self.urls) if url not in found]
            found.update(
                zip(missing, on_processes(self.cache.prepare, missing, "Indexing shards"), strict=True)
            )
            self.needs_staging |= any(summary.compressed for summary in found.values())
            self._summaries = [found[url] for url in self.urls]
        return self._summaries

    def _refuse_short_shards(self) -> None:
        """A tar that zeros have shortened can be a valid one, byte for byte. Only a count tells."""
        known = counts_beside(self.urls, self.cache.origin)
        for url, found in zip(self.urls, self._summaries, strict=True):
            if found.samples < known.get(url, 0):
                fault = f"holds {found.samples} samples, and the counts.json beside it says {known[url]}."
            elif found.doubt and found.samples != known.get(url):
                fault = found.doubt
            else:
                continue
            raise ShardError(
                f"The shard {shown(url)} {fault} If samples are missing, copy it again. If it is whole, say "
                "so with counts: pass counts=, or write counts.json beside local shards with `samestep "
                "shards index --accept --write-counts`."
            )

    def check_count(self, shard: int, found: Summary, detail: str = "") -> None:
        if found.samples == self.counts[shard]:
            return
        cause = f"It {found.doubt} " if found.doubt else ""
        raise ShardError(
            f"The shard {shown(self.urls[shard])} holds {found.samples} samples{detail}, but its count is "
            f"{self.counts[shard]}. {cause}Either it changed during the run, or the counts are wrong: write "
            "them again with `samestep shards index --write-counts`."
        )

    def digest(self) -> str:
        """Of names and counts: the same wherever the shards lie, and whether or not they are compressed."""
        names = "/".join(public(url).rpartition("/")[2].partition(".")[0] for url in self.urls)
        return fingerprint(os.fsencode(names), np.array(self.counts, dtype="<i8").tobytes())

    @cached_property
    def head_digest(self) -> str | None:
        """Of the first members of shards from all over the list."""
        spread = np.linspace(0, len(self.urls) - 1, min(len(self.urls), _MOST_DIGESTED)).astype(int)
        digests = on_threads(self._head_digest_of, spread.tolist())
        return fingerprint(repr(digests).encode()) if all(digests) else None

    @cached_property
    def deep_digest(self) -> str | None:
        """Of every shard, from the indexes, which later starts find in the cache."""
        summaries = self._summaries
        if not summaries and not any(map(is_remote, self.urls)):
            with suppress(OSError, ShardError):  # A host may hold only the shards that it reads.
                if all(size <= _MOST_INDEXED_BYTES for size in accumulate(map(os.path.getsize, self.urls))):
                    summaries = list(map(self.cache.prepare, self.urls))
        digests = [summary.deep_digest for summary in summaries]
        return fingerprint(repr(digests).encode()) if digests else None

    def _head_digest_of(self, shard: int) -> str | None:
        url = self.urls[shard]

        def read() -> str | None:
            with self.cache.origin.open(url, BUFFER_BYTES) as file:
                return head_digest_of(file)

        try:
            known = is_remote(url) and (
                self._summaries[shard] if self._summaries else self.cache.summary(url)
            )
            return known.head_digest if known else retried(url, read)
        except ShardError:  # A host may hold only the shards that it reads.
            return None
