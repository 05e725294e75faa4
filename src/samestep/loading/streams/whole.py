"""Feeds a loader from an iterable dataset. Every process reads all of it and keeps its own micro-batches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from samestep.loading.feed import Delivery, Feed
from samestep.loading.fetch.fetch import Fetcher, Recipe, Task
from samestep.loading.fetch.step_info import StepInfos
from samestep.loading.isolation import NEEDS_WORKER, isolated, show_worker
from samestep.loading.job import Job
from samestep.loading.sources.fingerprints import digest
from samestep.loading.streams.carried import StreamState
from samestep.loading.workers.pool import data_loader
from samestep.order.order import Position
from samestep.order.plan import cut
from samestep.runtime.comm.errors import JobError, who_has_what


class StepCheck(NamedTuple):
    # Of the step's samples, for the first step of a pass and the first after a seek.
    digest: str
    # Of the pass's first samples, after a name for the settings that chose them.
    fingerprint: str
    needs_worker: bool = False


@dataclass(eq=False)
class StreamSteps(IterableDataset[tuple[Delivery, StepCheck]]):
    """Every step from `start` on, without end."""

    dataset: Any
    batch_size: int
    micro_batches: int
    drop_last: bool
    own: range
    recipe: Recipe
    infos: StepInfos
    start: Position = Position()  # noqa: RUF009

    def __iter__(self) -> Iterator[tuple[Delivery, StepCheck]]:
        steps = self._steps()
        try:
            yield next(steps)
        except AttributeError as error:
            if not show_worker(error):
                raise
            delivery, found = next(steps := self._steps())
            yield delivery, found._replace(needs_worker=True)
        yield from steps

    def _steps(self) -> Iterator[tuple[Delivery, StepCheck]]:
        epoch, step, consumed = self.start.epoch, self.start.epoch_step, self.start.epoch_samples
        fetcher, carried = Fetcher(None, self.recipe), StreamState(self.dataset, self.start.detail)
        while True:
            began = step, consumed
            batches = self._batches(epoch)
            with carried:
                samples = next(batches, None)
            if samples is None:
                raise ValueError(
                    f"The {type(self.dataset).__name__} gave no batch in epoch {epoch}. It is empty, shorter "
                    "than batch_size with drop_last=True, or can be iterated only once."
                )
            fingerprint = digest([self.recipe.seed, self.batch_size])[:8] + digest(samples, movable=True)
            while samples is not None:
                # One batch ahead, to know whether this one ends the epoch.
                with carried:
                    following = next(batches, None)
                first, consumed = consumed - began[1], consumed + len(samples)
                if step >= self.start.step:
                    after = Position(step + 1, epoch, *began, fingerprint)
                    if following is None:
                        after = Position(step + 1, epoch + 1, step + 1, consumed, detail=carried.state())
                    # Before collation, which may change the samples that this process takes.
                    found = StepCheck(
                        digest(samples) if step in (began[0], self.start.step) else "", fingerprint
                    )
                    info = self.infos.at(step, epoch, consumed)
                    places = cut(np.arange(len(samples)), self.batch_size, self.micro_batches)
                    parts = [
                        fetcher.build(Task(step, n, places[n] + first, info), [samples[p] for p in places[n]])
                        for n in self.own
                        if len(places[n])
                    ]
                    yield Delivery(parts, len(samples), epoch, after), found
                samples, step = following, step + 1
            epoch += 1

    def _batches(self, epoch: int) -> Iterator[list[Any]]:
        seed, device = self.recipe.seed, self.recipe.device
        with isolated(seed, device) as streams:
            streams.key("stream", epoch)
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            source = iter(self.dataset)
        number = 0
        while True:
            with isolated(seed, device) as streams:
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


class StreamFeed(Feed):
    """Seeks by reading the epoch again from its start. A dataset's own saved state may lose its buffers.

    A position's `detail` has what the stream carried into its epoch.
    """

    def __init__(self, steps: StreamSteps, worker_options: dict[str, Any], job: Job) -> None:
        self._steps, self._worker_options, self._job = steps, worker_options, job
        self._deliveries: Iterator[tuple[Delivery, StepCheck]] = iter(())
        self._next: Position | None = None
        self.can_move = not worker_options  # A worker would have to read the epoch again.

    def take(self, own: range) -> None:
        self._steps.own = own

    def load(self, position: Position, last_step: float, last_epoch: float) -> Delivery:
        if position is not self._next:
            self._steps.start = position
            # One worker at most: a stream that splits itself among several changes its order.
            options = {**self._worker_options, "num_workers": 1}
            self._deliveries = iter(
                data_loader(self._steps, **options) if self._worker_options else self._steps
            )
        self._next = None  # A stream that raises cannot go on.
        delivery, found = next(self._deliveries)
        if found.digest and len(set(digests := self._job.gather("reading the stream", found.digest))) > 1:
            raise JobError(
                f"The processes read different samples from the stream at step {position.step} "
                f"({who_has_what(digests)}). Each must read all of it, in one order: do not split it by "
                "rank, and seed any shuffle."
            )
        if found.needs_worker:
            self._job.promise.refuse(*NEEDS_WORKER)
        if (
            position.fingerprint
            and found.fingerprint != position.fingerprint
            and found.fingerprint[:8] == position.fingerprint[:8]
        ):
            self._job.promise.refuse(
                "changed-data",
                f"The stream begins epoch {position.epoch} with other samples than it did before the resume "
                f"at step {position.step}, so samples may be repeated or missed. Resume on the same data, "
                "seed any shuffle, and let the order depend on nothing but the epoch given to set_epoch.",
            )
        if delivery.after.epoch == position.epoch:
            delivery = delivery._replace(after=delivery.after._replace(detail=position.detail))
        self._next = delivery.after
        return delivery

    def refresh(self) -> None:
        if self._worker_options:
            self._next = None

    def steps_per_epoch(self) -> int | None:
        steps = self._steps
        if not hasattr(steps.dataset, "__len__"):
            return None
        full, rest = divmod(len(steps.dataset), steps.batch_size)
        return full + (rest > 0 and not steps.drop_last)

    def save(self, position: Position) -> dict[str, Any]:
        return position.saved() | ({} if position.detail is None else {"carried": position.detail})

    def restore(self, state: Mapping[str, Any]) -> Position:
        return Position.restored(state)._replace(detail=state.get("carried"))
