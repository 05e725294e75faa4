"""Feeds a loader from a `SplitStream`. A process reads the parts of its own micro-batches."""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from samestep.arguments import whole_number
from samestep.loading.batch import MicroBatch
from samestep.loading.feed import Delivery, Feed
from samestep.loading.fetch.fetch import Fetcher, Recipe, Task
from samestep.loading.fetch.step_info import StepInfos
from samestep.loading.job import Job
from samestep.loading.sources.split import SplitStream, describe_split
from samestep.loading.streams.part import Cursor, PartReader
from samestep.loading.workers.pool import data_loader
from samestep.nested import map_tensors
from samestep.order.order import Position
from samestep.order.plan import cut
from samestep.runtime.comm.errors import JobError, who_has_what

# A sample's index is its part's number times this, plus its place in the part.
_PART_INDICES = 10**12


class PartStep(NamedTuple):
    """What one part gives to one step."""

    micro_batch: MicroBatch
    samples: int
    # The samples that it has for the next step.
    coming: int
    cursor: Cursor
    is_other: bool


@dataclass(eq=False)
class PartSteps(IterableDataset[list[PartStep]]):
    """Steps of some parts, from `start` on. They go on empty, since no part knows when the epoch ends."""

    stream: SplitStream
    batch_size: int
    micro_batches: int
    own: range
    recipe: Recipe
    infos: StepInfos
    start: Position = Position()  # noqa: RUF009

    def __iter__(self) -> Iterator[list[PartStep]]:
        start, fetcher = self.start, Fetcher(None, self.recipe)
        widths = [len(part) for part in cut(np.arange(self.batch_size), self.batch_size, self.micro_batches)]
        readers = {}
        for part in self.own:
            cursor = (
                start.detail[part] if start.detail else Cursor((start.step - start.epoch_step) * widths[part])
            )
            sizes = part, self.micro_batches, widths[part]
            readers[part] = PartReader(self.stream, *sizes, start.epoch, self.recipe, cursor)
        for step in count(start.step):
            # As if every batch were full: a worker cannot know what other parts have left.
            consumed = start.epoch_samples + (step + 1 - start.epoch_step) * self.batch_size
            info, given = self.infos.at(step, start.epoch, consumed), []
            for part, reader in readers.items():
                first, samples = part * _PART_INDICES + reader.cursor.read, reader.take()
                task = Task(step, part, np.arange(first, first + len(samples)), info)
                size, made = len(samples), fetcher.build(task, samples)
                given.append(PartStep(made, size, len(reader.coming), reader.cursor, reader.is_other))
            yield given


class SplitFeed(Feed):
    """A position's `detail` has the cursors of this process's parts."""

    def __init__(
        self, steps: PartSteps, worker_options: dict[str, Any], job: Job, *, drop_last: bool
    ) -> None:
        self._steps, self._worker_options, self._job = steps, worker_options, job
        self._least = steps.batch_size if drop_last else 1
        self._readers: list[Iterator[list[PartStep]]] = []
        self._next: Position | None = None

    def load(self, position: Position, last_step: float, last_epoch: float) -> Delivery:
        if position is not self._next:
            self._start(position)
        self._next = None  # A stream that raises cannot go on.
        given = sorted((each for reader in self._readers for each in next(reader)), key=_number)
        own = [(each.samples, each.coming, each.cursor.read, each.is_other) for each in given]
        everyone = [entry for entries in self._job.gather("reading the stream", own) for entry in entries]
        size, coming, read, others = map(sum, zip(*everyone, strict=True))
        step, epoch = position.step, position.epoch
        if others:
            self._job.promise.refuse(
                "changed-data",
                f"The stream goes on with other samples than it had next before the resume at step {step}, "
                "so samples may be repeated or missed. Resume on the same data, and seed any shuffle.",
            )
        if size < self._least:
            raise ValueError(
                f"The SplitStream gave no batch in epoch {epoch}, at step {step}. It is empty, has a part "
                "shorter than a micro-batch with drop_last=True, or can be iterated only once."
            )
        if coming < self._least:
            after, self._readers = Position(step + 1, epoch + 1, step + 1, position.epoch_samples + read), []
        else:
            after = self._next = position._replace(
                step=step + 1, detail={_number(t): t.cursor for t in given}
            )
        return Delivery([each.micro_batch for each in given], size, epoch, after)

    def refresh(self) -> None:
        if self._worker_options:
            self._next = None

    def steps_per_epoch(self) -> None:
        return None

    def save(self, position: Position) -> dict[str, Any]:
        if position.detail is None:
            return position.saved()
        own = {part: position.detail[part] for part in self._steps.own}
        cursors = {p: c for each in self._job.gather("loader.state_dict()", own) for p, c in each.items()}
        return {**position.saved(), "parts": [_saved(cursors[part]) for part in sorted(cursors)]}

    def restore(self, state: Mapping[str, Any]) -> Position:
        position, parts = Position.restored(state), state.get("parts")
        if parts is None:
            return position
        if len(parts) != self._steps.micro_batches:
            raise ValueError(
                f"The stream was split into {len(parts)} parts, so it cannot go on in the middle of an epoch "
                f"with micro_batches={self._steps.micro_batches}. Keep micro_batches={len(parts)}."
            )
        return position._replace(detail={part: _restored(parts[part]) for part in self._steps.own})

    def _start(self, position: Position) -> None:
        self._readers = []
        described = self._job.gather("opening the stream", describe_split(self._steps.stream))
        if len(set(described)) > 1:
            raise JobError(
                f"The processes have different streams ({who_has_what(described)}). Give each the whole "
                "stream, and seed its shuffle and interleave_datasets."
            )
        own, options = self._steps.own, self._worker_options
        if not options:
            self._readers = [iter(replace(self._steps, start=position))]
            return
        # Each worker has a queue of its own, which holds steps and not micro-batches.
        workers = min(options["num_workers"], len(own))
        ahead = max(2, options["prefetch_factor"] * workers // len(own))
        for worker in range(workers):
            steps = replace(self._steps, own=own[worker::workers], start=position)
            loader = data_loader(steps, **{**options, "num_workers": 1, "prefetch_factor": ahead})
            self._readers.append(iter(loader))


def _number(each: PartStep) -> int:
    return each.micro_batch.number


def _saved(cursor: Cursor) -> dict[str, Any]:
    """The source's state as values, since a checkpoint holds no pickle. This job made the one here."""
    saved = cursor._asdict()
    state, saved["mark"] = saved.pop("state"), saved.pop("fingerprint")
    return saved if state is None else {**saved, "state": pickle.loads(state)}


def _restored(saved: Mapping[str, Any]) -> Cursor:
    state = (
        pickle.dumps(map_tensors(saved["state"], lambda leaf: leaf.to("cpu"))) if "state" in saved else None
    )
    read, state_read = (whole_number(key, saved[key], 0) for key in ("read", "state_read"))
    return Cursor(read, bool(saved["ended"]), str(saved["mark"]), state, state_read)
