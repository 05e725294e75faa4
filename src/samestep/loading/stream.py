"""Feeds a loader from an iterable dataset. Every process reads all of it and keeps its own micro-batches."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from samestep.loading.feed import Delivery, Position
from samestep.loading.fetch import Fetcher, Task, isolated
from samestep.loading.stages import Stages
from samestep.loading.workers import data_loader
from samestep.order.plan import cut
from samestep.runtime.disagreement import JobError, who_has_what


def is_stream(dataset: Any) -> bool:
    if isinstance(dataset, IterableDataset):
        return True
    if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
        return False
    if hasattr(dataset, "__iter__") and not isinstance(dataset, Iterator | set | frozenset):
        return True
    raise TypeError(
        "Loader needs a dataset with __len__ and __getitem__, or one that can be iterated again in the same "
        f"order, such as an IterableDataset. A {type(dataset).__name__} is neither."
    )


@dataclass(eq=False)
class Steps(IterableDataset[tuple[Delivery, str]]):
    """Every step from `start` on, without end. A pass's first comes with a digest of its samples."""

    dataset: Any
    batch_size: int
    micro_batches: int
    drop_last: bool
    seed: int
    own: range
    fetcher: Fetcher
    stages: Stages
    start: Position = Position()  # noqa: RUF009

    def __iter__(self) -> Iterator[tuple[Delivery, str]]:
        _, epoch, step, consumed = self.start
        while True:
            began = step, consumed
            batches = self._batches(epoch)
            if (samples := next(batches, None)) is None:
                raise ValueError(
                    f"The {type(self.dataset).__name__} gave no batch in epoch {epoch}. It is empty, shorter "
                    "than batch_size with drop_last=True, or can be iterated only once."
                )
            while samples is not None:
                # One batch ahead, to know whether this one ends the epoch.
                following = next(batches, None)
                first, consumed = consumed - began[1], consumed + len(samples)
                if step >= self.start.step:
                    after = Position(step + 1, epoch, *began)
                    if following is None:
                        after = Position(step + 1, epoch + 1, step + 1, consumed)
                    stage = self.stages.at(step, epoch, consumed)
                    places = cut(np.arange(len(samples)), self.batch_size, self.micro_batches)
                    parts = [
                        self.fetcher.build(
                            Task(step, n, places[n] + first, stage), [samples[p] for p in places[n]]
                        )
                        for n in self.own
                        if len(places[n])
                    ]
                    digest = _digest(samples) if step in (began[0], self.start.step) else ""
                    yield Delivery(parts, len(samples), epoch, after), digest
                samples, step = following, step + 1
            epoch += 1

    def _batches(self, epoch: int) -> Iterator[list[Any]]:
        with isolated(self.seed) as streams:
            streams.key("stream", epoch)
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            source = iter(self.dataset)
        number = 0
        while True:
            with isolated(self.seed) as streams:
                streams.key("stream", epoch, number)
                try:
                    samples = list(islice(source, self.batch_size))
                except Exception as error:
                    error.add_note(f"The stream raised this in batch {number} of epoch {epoch}.")
                    raise
            if len(samples) < (self.batch_size if self.drop_last else 1):
                return
            yield samples
            number += 1


class StreamFeed:
    """Seeks by reading the epoch again from its start. A dataset's own saved state may lose its buffers."""

    def __init__(
        self, steps: Steps, worker_options: dict[str, Any], gather: Callable[[str, Any], list[Any]]
    ) -> None:
        self._steps, self._worker_options, self._gather = steps, worker_options, gather
        self._deliveries: Iterator[tuple[Delivery, str]] = iter(())
        self._next: Position | None = None

    def load(self, position: Position, until: float) -> Delivery:
        if position != self._next:
            self._steps.start = position
            # One worker at most: a stream that splits itself among several changes its order.
            options = {**self._worker_options, "num_workers": 1}
            self._deliveries = iter(
                data_loader(self._steps, **options) if self._worker_options else self._steps
            )
        self._next = None  # A stream that raises cannot go on.
        delivery, digest = next(self._deliveries)
        if digest and len(set(digests := self._gather("reading the stream", digest))) > 1:
            raise JobError(
                f"The processes read different samples from the stream at step {position.step} "
                f"({who_has_what(digests)}). Each must read all of it, in one order: do not split it by "
                "rank, and seed any shuffle."
            )
        self._next = delivery.after
        return delivery


def _digest(samples: list[Any]) -> str:
    digest = hashlib.blake2b(digest_size=6)
    pending = list(samples)
    while pending:
        value = pending.pop()
        if isinstance(value, Mapping):
            # WebDataset adds the path of this host's copy.
            pending += [item for key, item in value.items() if key not in ("__url__", "__local_path__")]
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            pending.append(value.detach().cpu().flatten().clone().view(torch.uint8).numpy())
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            digest.update(value.tobytes())
        elif isinstance(value, bytes | str | int | float):
            digest.update(value if isinstance(value, bytes) else repr(value).encode())
    return digest.hexdigest()
