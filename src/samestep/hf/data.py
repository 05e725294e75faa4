"""From a Trainer's DataLoader to the same micro-batches on any number of processes."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from torch.utils.data import DataLoader, IterableDataset

from samestep.loading.fetch.keyed import KeyedRunner
from samestep.loading.indexed.sampling import InMicroBatches, Sampling
from samestep.loading.isolation import isolated
from samestep.loading.loader import Loader
from samestep.loading.sources.split import SplitStream
from samestep.runtime.rng.streams import Streams
from samestep.runtime.run import Run


@dataclass
class Source:
    """A DataLoader's parts, without accelerate's split by rank."""

    dataset: Any
    # None for a stream.
    batch_sampler: Any
    batch_size: int
    drop_last: bool
    collate: Callable[[list[Any]], Any]
    workers: dict[str, Any]

    @staticmethod
    def of(loader: Any) -> "Source":
        if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
            raise TypeError(
                "samestep.hf shares out a DataLoader's batches itself, so it needs a torch DataLoader with a "
                f"batch_size or a batch_sampler, which this {type(loader).__name__} is not."
            )
        dataset, batches = loader.dataset, loader.batch_sampler
        dataset = dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset
        batches = batches.batch_sampler if isinstance(batches, BatchSamplerShard) else batches
        names = ("num_workers", "prefetch_factor", "multiprocessing_context")
        workers = {name: getattr(loader, name) for name in names} if loader.num_workers else {}
        return Source(
            dataset,
            None if isinstance(dataset, IterableDataset | SplitStream) else batches,
            getattr(batches, "batch_size", 0),
            getattr(batches, "drop_last", False),
            loader.collate_fn,
            workers,
        )


def training_loader(source: Source, args: Any, micro_batches: int) -> Loader:
    """A step takes the next `micro_batches` batches, as one stock process with that accumulation does."""
    build: Callable[..., Loader] = partial(
        Loader,
        micro_batches=micro_batches,
        seed=data_seed(args),
        pin_memory=None if args.dataloader_pin_memory else False,
        **source.workers,
    )
    if isinstance(source.dataset, SplitStream):
        size, drop_last = source.batch_size * micro_batches, args.dataloader_drop_last
        return build(source.dataset, batch_size=size, drop_last=drop_last, collate_fn=source.collate)
    if source.batch_sampler is None:
        return build(_chunks(source), batch_size=micro_batches, collate_fn=partial(_collate, source.collate))
    batches = InMicroBatches(source.batch_sampler)
    return build(source.dataset, batch_sampler=batches, collate_fn=source.collate)


def evaluation_batches(source: Source, args: Any, run: Run) -> Iterator[tuple[int, int, Any]]:
    """Every `world_size`th batch from the rank's on, each after its number and its count of samples."""
    seed, own = data_seed(args), slice(run.rank, None, run.world_size)
    if source.batch_sampler is None:
        yield from _stream_batches(source, seed, own)
        return
    if isinstance(source.batch_sampler, Sized) and not len(source.batch_sampler):
        return
    drawn = Sampling(source.batch_sampler, source.dataset, seed, batched=True).epoch(0)
    assert drawn.ends is not None
    keyed = KeyedRunner({"dataset": source.dataset, "collate_fn": source.collate}, seed)
    batches = _Batches(source, drawn.samples.tolist(), [0, *drawn.ends.tolist()], keyed)
    # Starting a DataLoader draws a seed.
    with isolated(seed):
        numbers = range(len(drawn.ends))[own]
        fetched = iter(DataLoader(batches, None, sampler=numbers, collate_fn=_as_it_is, **source.workers))  # type: ignore[arg-type]
    yield from fetched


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

    def __getitem__(self, number: int) -> tuple[int, int, Any]:
        dataset, indices = self.source.dataset, self.samples[self.bounds[number] : self.bounds[number + 1]]

        def make(streams: Streams) -> Any:
            streams.key("evaluation batch", number)
            fetch = getattr(dataset, "__getitems__", None)
            return self.source.collate(fetch(indices) if fetch else [dataset[index] for index in indices])

        return number, len(indices), self.keyed.run(make)


def _stream_batches(source: Source, seed: int, own: slice) -> Iterator[tuple[int, int, Any]]:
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
        if number % own.step == own.start:
            yield number, len(samples), keyed.run(partial(collated, number, samples))


def _chunks(source: Source) -> _StreamChunks:
    return _SizedStreamChunks(source) if isinstance(source.dataset, Sized) else _StreamChunks(source)


def _collate(collate: Callable[[list[Any]], Any], chunks: list[list[Any]]) -> Any:
    (samples,) = chunks
    return collate(samples)


def _as_it_is(batch: Any) -> Any:
    return batch


def data_seed(args: Any) -> int:
    return int(args.seed if args.data_seed is None else args.data_seed)
