"""`TarShards`: random access to WebDataset tar files."""

import operator
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from samestep.arguments import whole_number
from samestep.order.lanes import ShardLayout
from samestep.order.seeds import fingerprint
from samestep.shards.cache import Cache
from samestep.shards.disk import default_cache
from samestep.shards.errors import DecodeError, ShardError, blames_sample, shown
from samestep.shards.listing import Counts, Location, list_shards
from samestep.shards.origin import is_remote
from samestep.shards.parallel import on_processes, on_threads
from samestep.shards.reader import Reader
from samestep.shards.sizes import byte_count

# Well inside the usual limit of 1,024 open files.
_MOST_OPEN = 256


class TarShards:
    """A map-style dataset over WebDataset tar files. An item is `{"__key__": str, extension: bytes, ...}`.

    A shuffling `Loader` gives each micro-batch number its own run of shards, so that a host fetches only
    its part of them.

    Args:
        urls: A path, folder, glob, brace pattern or fsspec URL, a list of them, or a counts file.
        cache: The folder for indexes and staged shards. The default is `$SAMESTEP_CACHE`, or else
            `~/.cache/samestep`.
        transform: Turns an item into what the dataset returns.
        counts: Each shard's number of samples, so that no shard is read to learn the length: a list, a
            mapping by name, or a JSON file such as mindone's `num_samples.json`.
        window: The most shards that a lane mixes at a time. None shuffles across all shards.
        sticky: Keep shards with their lanes from one epoch to the next.
        budget: The most bytes to stage, such as "200GB". The default is 80% of the disk's free space.
        max_unpacked: The most bytes that one compressed shard may unpack to.
        storage_options: Passed to fsspec.
    """

    def __init__(
        self,
        urls: Location | Iterable[Location],
        *,
        cache: Location | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        counts: Counts | None = None,
        window: int | None = 4,
        sticky: bool = False,
        budget: int | str | None = None,
        max_unpacked: int | str = "16GiB",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.transform = transform
        self._window = None if window is None else whole_number("window", window, 1)
        self._sticky = bool(sticky)
        self._cache = Cache(
            Path(default_cache() if cache is None else cache).expanduser().absolute(),
            None if budget is None else byte_count("budget", budget),
            byte_count("max_unpacked", max_unpacked),
            storage_options,
        )
        self._urls, listed = list_shards(urls, counts, self._cache.origin)
        # Whether reading a shard may first take a download, an unpacking or an indexing.
        self._needs_staging = listed is not None or any(map(is_remote, self._urls))
        self._counts = self._index() if listed is None else listed
        self._starts = [0, *accumulate(self._counts)]
        self._readers: dict[int, Reader] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        index, starts = operator.index(index), self._starts
        if not 0 <= index < starts[-1]:
            if not -starts[-1] <= index < 0:
                raise IndexError(f"Index {index} is outside the shards' {starts[-1]} samples.")
            index += starts[-1]
        shard = bisect_right(starts, index) - 1
        sample = (self._readers.get(shard) or self._open(shard)).read(index - starts[shard])
        if self.transform is None:
            return sample
        key = sample["__key__"]
        try:
            return self.transform(sample)
        except Exception as error:
            name = f"the sample {key!r} of the shard {shown(self._urls[shard])}"
            if not blames_sample(error):
                error.add_note(f"The transform raised this on {name}.")
                raise
            raise DecodeError(f"Could not decode {name}: {type(error).__name__}: {error}") from error

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_readers": {}}

    def __repr__(self) -> str:
        return f"TarShards({len(self._urls)} shards, {self._starts[-1]} samples)"

    def _layout(self) -> ShardLayout | None:
        """None if the shard-aware order is off, or a subclass has changed what the indices mean."""
        if self._window is None or len(self) != self._starts[-1]:
            return None
        return ShardLayout(np.array(self._counts, dtype=np.int64), self._window, self._sticky)

    def _describe(self) -> str:
        """The same wherever the shards lie, and whether or not they are compressed."""
        names = "/".join(shown(url).rpartition("/")[2].partition(".")[0] for url in self._urls)
        shards = fingerprint(os.fsencode(names), np.array(self._counts, dtype="<i8").tobytes())
        return f"{len(self._urls)} shards ({shards}), window={self._window}, sticky={self._sticky}"

    def _index(self) -> list[int]:
        look = self._cache.summary
        known = on_threads(look, self._urls) if self._needs_staging else list(map(look, self._urls))
        summaries = {url: summary for url, summary in zip(self._urls, known, strict=True) if summary}
        missing = [url for url in dict.fromkeys(self._urls) if url not in summaries]
        summaries.update(
            zip(missing, on_processes(self._cache.prepare, missing, "Indexing shards"), strict=True)
        )
        self._needs_staging |= any(summary.compressed for summary in summaries.values())
        return [summaries[url].samples for url in self._urls]

    def _open(self, shard: int) -> Reader:
        url = self._urls[shard]
        kept = [entry for entry in list(self._readers.items())[1 - _MOST_OPEN :] if not entry[1].is_stale()]
        self._readers = dict(kept)
        file, index = self._cache.open(url)
        reader = Reader(file, index, shown(url), staged=file.name != url)
        last = f" (the last is {index.key(index.samples - 1)!r})" if index.samples else ""
        self._check_count(shard, index.samples, last)
        self._readers[shard] = reader
        return reader

    def _check_count(self, shard: int, found: int, detail: str = "") -> None:
        if found != self._counts[shard]:
            raise ShardError(
                f"The shard {shown(self._urls[shard])} holds {found} samples{detail}, but its count is "
                f"{self._counts[shard]}. Either it changed during the run, or the counts are wrong: write "
                "them again with `samestep shards index --write-counts`."
            )


def layout_of(dataset: object) -> ShardLayout | None:
    """How a dataset's shards steer the order, if they do."""
    return dataset._layout() if isinstance(dataset, TarShards) else None


def needs_staging(dataset: object) -> bool:
    return isinstance(dataset, TarShards) and dataset._needs_staging


def describe_shards(dataset: TarShards) -> str:
    return dataset._describe()
