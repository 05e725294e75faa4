"""A dataset's shards: where they are, and how many samples each holds."""

import os
import warnings
from functools import cached_property
from itertools import accumulate

import numpy as np

from samestep.order.seeds import fingerprint
from samestep.shards.cache import Cache
from samestep.shards.errors import ShardError
from samestep.shards.index import Summary
from samestep.shards.marks import mark_of
from samestep.shards.parallel import on_processes, on_threads
from samestep.shards.urls import is_remote, public, shown

_MOST_MARKED = 32


class Catalog:
    """Without `counts`, building it indexes every shard.

    Attributes:
        starts: The number of each shard's first sample, and then the number of samples.
        needs_staging: Whether reading a shard may first take a download, an unpacking or an indexing.
    """

    def __init__(self, urls: list[str], counts: list[int] | None, cache: Cache) -> None:
        self.urls, self.cache = urls, cache
        self.needs_staging = counts is not None or any(map(is_remote, urls))
        self._summaries: list[Summary] = []
        self.counts = [summary.samples for summary in self.index()] if counts is None else counts
        self.starts = [0, *accumulate(self.counts)]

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
            if doubted := [url for url in dict.fromkeys(self.urls) if found[url].doubt]:
                more = f" {len(doubted) - 1} more shards are in doubt." if doubted[1:] else ""
                warnings.warn(
                    f"The shard {shown(doubted[0])} {found[doubted[0]].doubt}{more} Counts from the data's "
                    "maker, passed as counts=, settle whether samples are missing.",
                    stacklevel=4,
                )
        return self._summaries

    def check_count(self, shard: int, found: Summary, detail: str = "") -> None:
        if found.samples == self.counts[shard]:
            return
        cause = f"It {found.doubt} " if found.doubt else ""
        if found.samples - found.once_skipped == self.counts[shard]:
            cause = f"{_once_skipped(found.once_skipped)} "
        raise ShardError(
            f"The shard {shown(self.urls[shard])} holds {found.samples} samples{detail}, but its count is "
            f"{self.counts[shard]}. {cause}Either it changed during the run, or the counts are wrong: write "
            "them again with `samestep shards index --write-counts`."
        )

    def recount_note(self) -> str | None:
        skipped = sum(summary.once_skipped for summary in self._summaries)
        return _once_skipped(skipped) if skipped else None

    def digest(self) -> str:
        """Of names and counts: the same wherever the shards lie, and whether or not they are compressed."""
        names = "/".join(public(url).rpartition("/")[2].partition(".")[0] for url in self.urls)
        return fingerprint(os.fsencode(names), np.array(self.counts, dtype="<i8").tobytes())

    @cached_property
    def mark(self) -> str | None:
        """Of the first members of shards from all over the list."""
        spread = np.linspace(0, len(self.urls) - 1, min(len(self.urls), _MOST_MARKED)).astype(int)
        marks = list(map(self._mark_of, spread.tolist()))
        return fingerprint(repr(marks).encode()) if all(marks) else None

    def _mark_of(self, shard: int) -> str | None:
        if is_remote(url := self.urls[shard]):
            return self._summaries[shard].mark if self._summaries else None
        try:
            with self.cache.origin.open(url) as file:
                return mark_of(file)
        except OSError:  # A host may hold only the shards that it reads.
            return None


def _once_skipped(samples: int) -> str:
    return (
        f"{samples} of the samples are hard links or follow the end of a concatenated archive. samestep "
        "0.1.0 passed over those, so a run that it began had fewer samples, in another order."
    )
