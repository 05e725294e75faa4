"""`TarShards`: random access to WebDataset tar files."""

import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from samestep.arguments import flag, location, whole_number
from samestep.order.lanes import ShardLayout
from samestep.shards.cache import Cache
from samestep.shards.catalog import Catalog
from samestep.shards.disk import default_cache
from samestep.shards.errors import DecodeError, blames_sample
from samestep.shards.listing import Counts, Location, list_shards
from samestep.shards.reader import Reader
from samestep.shards.sizes import byte_count
from samestep.shards.tokens import TokenWindows, deep_digest_of_tokens
from samestep.urls import shown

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
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of an item, not {transform!r:.80}.")
        if storage_options is not None and not isinstance(storage_options, Mapping):
            raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
        self.transform = transform
        self._window = None if window is None else whole_number("window", window, 1)
        self._sticky = flag("sticky", sticky)
        opened = open_cache(cache, budget, max_unpacked, storage_options)
        self._catalog = Catalog(*list_shards(urls, counts, opened.origin), opened)
        self._starts = self._catalog.starts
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
            name = f"the sample {key!r} of the shard {shown(self._catalog.urls[shard])}"
            if not blames_sample(error):
                error.add_note(f"The transform raised this on {name}.")
                raise
            raise DecodeError(f"Could not decode {name}: {type(error).__name__}: {error}") from error

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_readers": {}}

    def __repr__(self) -> str:
        return f"TarShards({len(self._catalog.urls)} shards, {self._starts[-1]} samples)"

    def _open(self, shard: int) -> Reader:
        url = self._catalog.urls[shard]
        kept = [entry for entry in list(self._readers.items())[1 - _MOST_OPEN :] if not entry[1].is_stale()]
        self._readers = dict(kept)
        file, index, summary = self._catalog.cache.open(url)
        reader = Reader(file, index, shown(url), staged=file.name != url)
        last = f" (the last is {index.key(index.samples - 1)!r})" if index.samples else ""
        self._catalog.check_count(shard, summary, last)
        self._readers[shard] = reader
        return reader


def open_cache(
    folder: Location | None,
    budget: int | str | None,
    max_unpacked: int | str,
    storage_options: Mapping[str, Any] | None = None,
) -> Cache:
    return Cache(
        Path(default_cache() if folder is None else location("cache", folder)).expanduser().absolute(),
        None if budget is None else byte_count("budget", budget),
        byte_count("max_unpacked", max_unpacked),
        storage_options,
    )


def catalog_of(dataset: TarShards) -> Catalog:
    return dataset._catalog


def layout_of(dataset: object) -> ShardLayout | None:
    """How a dataset's shards steer the order. None if a subclass has changed what the indices mean."""
    if not isinstance(dataset, TarShards) or dataset._window is None or len(dataset) != dataset._starts[-1]:
        return None
    return ShardLayout(np.array(dataset._catalog.counts, dtype=np.int64), dataset._window, dataset._sticky)


def needs_staging(dataset: object) -> bool:
    return isinstance(dataset, TarShards) and dataset._catalog.needs_staging


def describe_shards(dataset: TarShards) -> str:
    """What decides the order. The same wherever the shards lie, and whether or not they are compressed."""
    shards = f"{len(dataset._catalog.urls)} shards ({dataset._catalog.digest()})"
    return f"{shards}, window={dataset._window}, sticky={dataset._sticky}"


def head_digest(dataset: object) -> str | None:
    """Differs for other data, and not for moved or recompressed data. None if a shard is out of reach."""
    return dataset._catalog.head_digest if isinstance(dataset, TarShards) else None


def deep_digest(dataset: object) -> str | None:
    """Of far more of the data than `head_digest` or `digest_of_tokens`, whose values checkpoints hold."""
    if isinstance(dataset, TokenWindows):
        return deep_digest_of_tokens(dataset)
    return dataset._catalog.deep_digest if isinstance(dataset, TarShards) else None
