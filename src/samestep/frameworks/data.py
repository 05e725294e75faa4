"""From a script's DataLoader to the same micro-batches on any number of processes."""

import copy
import sys
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from samestep.loading.fetch.keyed import KeyedRunner
from samestep.loading.indexed.sampling import InMicroBatches, Sampling
from samestep.loading.isolation import isolated
from samestep.loading.loader import Loader
from samestep.loading.sources.split import SplitStream
from samestep.runtime.rng.streams import Streams


class EvaluationBatch(NamedTuple):
    number: int
    samples: int
    data: Any


@dataclass
class Source:
    """A DataLoader's parts."""

    dataset: Any
    # None for a stream.
    batch_sampler: Any
    batch_size: int
    drop_last: bool
    collate: Callable[[list[Any]], Any]
    workers: dict[str, Any]

    @staticmethod
    def of(loader: Any) -> "Source":
        """What makes its batches in a way of its own is a stream of them, which every process reads."""
        if getattr(type(loader), "__iter__", None) is not DataLoader.__iter__ or loader.batch_sampler is None:
            batches = _SizedBatches(loader) if _has_length(loader) else _ReadyBatches(loader)
            return Source(batches, None, 1, False, _only, {})
        return Source.of_parts(loader, loader.dataset, _unsplit(loader.batch_sampler))

    @staticmethod
    def of_parts(loader: DataLoader[Any], dataset: Any, batches: Any) -> "Source":
        names = ("num_workers", "prefetch_factor", "multiprocessing_context")
        return Source(
            dataset,
            None if isinstance(dataset, IterableDataset | SplitStream) else batches,
            getattr(batches, "batch_size", 0),
            getattr(batches, "drop_last", False),
            loader.collate_fn,
            {name: getattr(loader, name) for name in names} if loader.num_workers else {},
        )

    @property
    def has_samples(self) -> bool:
        """False if only whole batches can be seen."""
        return not isinstance(self.dataset, _ReadyBatches)

    def count(self) -> int:
        """Its batches in an epoch. Raises TypeError if it does not tell."""
        return len(_chunks(self) if self.batch_sampler is None else self.batch_sampler)  # type: ignore[arg-type]


def training_loader(source: Source, micro_batches: int, seed: int, *, pins: bool = True) -> Loader:
    """A step takes the next `micro_batches` batches, as one stock process with that accumulation does."""
    build: Callable[..., Loader] = partial(
        Loader, micro_batches=micro_batches, seed=seed, pin_memory=None if pins else False, **source.workers
    )
    if isinstance(source.dataset, SplitStream):
        size = source.batch_size * micro_batches
        return build(source.dataset, batch_size=size, drop_last=source.drop_last, collate_fn=source.collate)
    if source.batch_sampler is None:
        return build(_chunks(source), batch_size=micro_batches, collate_fn=partial(_collate, source.collate))
    batches = InMicroBatches(source.batch_sampler)
    return build(source.dataset, batch_sampler=batches, collate_fn=source.collate)


def evaluation_batches(source: Source, seed: int, own: slice, epoch: int = 0) -> Iterator[EvaluationBatch]:
    """Those of its batches that `own` picks. The `epoch` is the sampler's."""
    if source.batch_sampler is None:
        yield from _stream_batches(source, seed, own)
        return
    if isinstance(source.batch_sampler, Sized) and not len(source.batch_sampler):
        return
    # Wrapped, since Lightning's for `predict` is an iterator that begins again.
    drawn = Sampling(InMicroBatches(source.batch_sampler), source.dataset, seed, batched=True).only(epoch)
    assert drawn.ends is not None
    keyed = KeyedRunner({"dataset": source.dataset, "collate_fn": source.collate}, seed)
    batches = _Batches(source, drawn.samples.tolist(), [0, *drawn.ends.tolist()], keyed)
    # Starting a DataLoader draws a seed.
    with isolated(seed):
        numbers = range(len(drawn.ends))[own]
        fetched = iter(DataLoader(batches, None, sampler=numbers, collate_fn=as_it_is, **source.workers))  # type: ignore[arg-type]
    yield from fetched


class _ReadyBatches(IterableDataset[Any]):
    def __init__(self, batches: Any) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        yield from self.batches


class _SizedBatches(_ReadyBatches):
    def __len__(self) -> int:
        return len(self.batches)


class _StreamChunks(IterableDataset[list[Any]]):
    """A stream's samples, a micro-batch at a time."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __iter__(self) -> Iterator[list[Any]]:
        source, samples = self._source, iter(self._source.dataset)
        while chunk := list(islice(samples, source.batch_size)):
            if len(chunk) == source.batch_size or not source.drop_last:
                yield chunk

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._source.dataset, "set_epoch"):
            self._source.dataset.set_epoch(epoch)


class _SizedStreamChunks(_StreamChunks):
    def __len__(self) -> int:
        whole, rest = divmod(len(self._source.dataset), self._source.batch_size)
        return whole + bool(rest and not self._source.drop_last)


@dataclass
class _Batches:
    source: Source
    samples: list[int]
    bounds: list[int]
    keyed: KeyedRunner

    def __getitem__(self, number: int) -> EvaluationBatch:
        dataset, indices = self.source.dataset, self.samples[self.bounds[number] : self.bounds[number + 1]]

        def make(streams: Streams) -> Any:
            streams.key("evaluation batch", number)
            fetch = getattr(dataset, "__getitems__", None)
            return self.source.collate(fetch(indices) if fetch else [dataset[index] for index in indices])

        return EvaluationBatch(number, len(indices), self.keyed.run(make))


def _stream_batches(source: Source, seed: int, own: slice) -> Iterator[EvaluationBatch]:
    if isinstance(source.dataset, SplitStream):
        raise TypeError("A SplitStream is for training. Evaluate on the stream itself.")
    chunks, keyed = iter(_StreamChunks(source)), KeyedRunner({"collate_fn": source.collate}, seed)

    def collated(number: int, samples: list[Any], streams: Streams) -> Any:
        streams.key("evaluation batch", number)
        return source.collate(samples)

    for number in count():
        with isolated(seed) as streams:
            streams.key("evaluation stream", number)
            if (samples := next(chunks, None)) is None:
                return
        if number in range(sys.maxsize)[own]:
            yield EvaluationBatch(number, len(samples), keyed.run(partial(collated, number, samples)))


def _chunks(source: Source) -> _StreamChunks:
    return _SizedStreamChunks(source) if isinstance(source.dataset, Sized) else _StreamChunks(source)


def _collate(collate: Callable[[list[Any]], Any], chunks: list[list[Any]]) -> Any:
    (samples,) = chunks
    return collate(samples)


def as_it_is(batch: Any) -> Any:
    return batch


def _only(batches: list[Any]) -> Any:
    return batches[0]


def _has_length(loader: Any) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return False
    return True


def _unsplit(batches: Any) -> Any:
    """With a sampler over the whole dataset in place of a `DistributedSampler`."""
    split: Any = getattr(batches, "sampler", None) if isinstance(batches, BatchSampler) else None
    if type(split) is not DistributedSampler:
        return batches
    whole = copy.copy(batches)
    whole.sampler = DistributedSampler(split.dataset, 1, 0, split.shuffle, split.seed)
    return whole
