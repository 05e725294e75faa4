"""Reads and collates one micro-batch, the same way in a worker and in the training process."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate, get_worker_info

from samestep.loading.batch import MicroBatch
from samestep.loading.fetch import rows
from samestep.loading.fetch.digests import digest_of
from samestep.loading.fetch.epochs import EpochSetter
from samestep.loading.fetch.keyed import KeyedRunner
from samestep.loading.fetch.step_info import StepInfo, truncate
from samestep.loading.isolation import (
    NEEDS_WORKER,
    as_worker,
    misses_worker,
    show_worker,
)
from samestep.loading.state.data_objects import DataObjects
from samestep.observers import check_of_data
from samestep.order.permutation import Indices
from samestep.runtime.rng.streams import Streams
from samestep.shards.errors import DecodeError, blames_sample

_log = logging.getLogger("samestep")


class Task(NamedTuple):
    step: int
    number: int
    indices: Indices
    info: StepInfo
    # It is only for comparing, so the loop gets its digest or nothing.
    is_probe: bool = False


class Recipe(NamedTuple):
    """How a loader makes micro-batches of samples."""

    seed: int
    collate_fn: Callable[[list[Any]], Any] | None
    post_process: Callable[[Any, dict[str, Any]], Any] | None
    skip: bool
    # Whose generator is keyed too. Workers stay on the CPU.
    device: torch.device

    def runs_code(self, dataset: Any) -> bool:
        """False if a micro-batch is one indexing operation."""
        return not (self.collate_fn is None and self.post_process is None and _is_in_memory(dataset))

    def roots(self, dataset: Any) -> dict[str, Any]:
        """The user's data code, by name."""
        return {"dataset": dataset, "collate_fn": self.collate_fn, "post_process": self.post_process}


class Fetcher:
    """A map-style dataset from tasks to micro-batches, which is what DataLoader's workers index."""

    def __init__(self, dataset: Any, recipe: Recipe) -> None:
        self._dataset, self._recipe = dataset, recipe
        self._in_memory = recipe.collate_fn is None and _is_in_memory(dataset)
        self._runs_code = recipe.runs_code(dataset)
        self.epochs = EpochSetter(dataset, recipe.seed)
        self._roots = recipe.roots(None if self._in_memory else dataset)
        self._keyed = KeyedRunner(self._roots, recipe.seed, recipe.device)
        self._observer = check_of_data(self._roots)

    def __getitem__(self, task: Task) -> MicroBatch:
        if not self._runs_code and not task.is_probe:
            data = _take(self._dataset, task.indices)
            return MicroBatch(task.number, task.indices, _truncated(data, task) if task.info.cuts else data)
        self.epochs.tell(task.info.state["epoch"])
        if task.is_probe:
            return MicroBatch(task.number, task.indices, self._digest(task))
        try:
            return self.build(task)
        except AttributeError as error:
            if not show_worker(error):
                raise
        part = self.build(task)
        return replace(part, notes=(*part.notes, NEEDS_WORKER))

    def build(self, task: Task, samples: Any = None) -> MicroBatch:
        """From the task's samples, which are read unless given. Its `count` is 0 if none is left."""
        part = self._observer.on_fetch(_Fetch(self, task, samples))
        return replace(part, notes=part.notes + self.epochs.notes) if self.epochs.notes else part

    def make(self, task: Task, samples: Any) -> MicroBatch:
        """With no observer."""
        return self._keyed.run(partial(self._make, task, samples, get_worker_info()))

    def _digest(self, task: Task) -> str:
        try:
            data = self._observer.on_probe(_Fetch(self, task, None)).data
        except Exception as error:  # It is raised where the loop gets this micro-batch.
            return type(error).__name__
        return digest_of(data, list(map(id, DataObjects(self._roots).objects.values())))

    def _make(self, task: Task, samples: Any, in_worker: Any, streams: Streams) -> MicroBatch:
        recipe = self._recipe
        if self._in_memory:
            part = MicroBatch(task.number, task.indices, _take(self._dataset, task.indices))
        else:
            streams.key("data", task.step, task.number)
            indices, samples = self._read(task) if samples is None else (task.indices, samples)
            if not len(indices):
                return MicroBatch(task.number, indices, None)
            if recipe.collate_fn is None:
                with as_worker(in_worker):  # It then stacks straight into shared memory.
                    part = MicroBatch(task.number, indices, default_collate(samples))
            else:
                part = self._collated(MicroBatch(task.number, indices, None), samples)
        if task.info.cuts and part.count:
            part = replace(part, data=_truncated(part.data, task))
        if recipe.post_process is not None and part.count:
            streams.key("post_process", task.step, task.number)
            part = self._processed(part, task.info)
        return part

    def _collated(self, part: MicroBatch, samples: Any) -> MicroBatch:
        assert self._recipe.collate_fn is not None
        # A copy, since a collator may change the list. `__getitems__` may also return a batch of its own.
        given = list(samples) if isinstance(samples, list) and len(samples) == part.count else None
        try:
            data = self._recipe.collate_fn(samples)
        except Exception:
            # One that drops None may never have met a whole batch of them.
            if given is None or any(sample is not None for sample in given):
                raise
            data = None
        if rows.is_empty(data):
            return replace(part, rows=0)
        if given is None:
            return replace(part, data=data)
        counted = rows.after_collation(given, data)
        if counted == sum(readable := [sample is not None for sample in given]) < len(given):
            part = replace(part, indices=part.indices[readable])
        return _counted(part, data, counted)

    def _processed(self, part: MicroBatch, info: StepInfo) -> MicroBatch:
        assert self._recipe.post_process is not None
        columns = rows.columns_of(part.data, part.count)
        # A copy, since a process's micro-batches share it only when there are no workers.
        data = self._recipe.post_process(part.data, copy.deepcopy(info.state))
        if rows.is_empty(data):
            return replace(part, data=None, rows=0)
        return _counted(part, data, rows.after_processing(columns, part.count, data))

    def _read(self, task: Task) -> tuple[Indices, Any]:
        """The indices that could be read, and their samples."""
        indices = task.indices
        if (read_many := getattr(self._dataset, "__getitems__", None)) is None:
            return self._read_each(task)
        try:
            return indices, read_many(indices.tolist())
        except Exception as error:
            kept, samples = self._read_each(task)  # Finds the one at fault, if it fails alone too.
            if len(kept) < len(indices) and blames_sample(error):
                return kept, read_many(kept.tolist()) if len(kept) else samples
            error.add_note(
                f"The dataset raised this while reading the samples at indices {indices.tolist()}."
            )
            raise

    def _read_each(self, task: Task) -> tuple[Indices, list[Any]]:
        indices, kept, samples = task.indices, [], []
        for index in indices.tolist():
            try:
                samples.append(self._dataset[index])
                kept.append(index)
            except Exception as error:
                if not (self._recipe.skip and blames_sample(error)) or misses_worker(error):
                    error.add_note(f"The dataset raised this while reading the sample at index {index}.")
                    if isinstance(error, DecodeError):
                        error.add_note("Loader(on_error='skip') skips and counts such samples.")
                    raise
                if not task.is_probe:
                    _log.warning("samestep: skipped the sample at index %d: %r", index, error)
        return indices if len(kept) == len(indices) else np.array(kept, dtype=np.int64), samples


class _Fetch(NamedTuple):
    fetcher: Fetcher
    task: Task
    # A stream's, which has read them.
    samples: Any

    def __call__(self) -> MicroBatch:
        return self.fetcher.make(self.task, self.samples)

    def repeatable(self) -> Callable[[bool], MicroBatch] | None:
        try:
            kept = copy.deepcopy(self.samples)  # A collator may change them.
        except Exception:
            return None

        def again(variant: bool) -> MicroBatch:
            task, samples = self.task._replace(is_probe=True), copy.deepcopy(kept)
            if variant:  # The same samples in another order, with other random draws.
                task, samples = (
                    task._replace(number=-1, indices=task.indices[::-1].copy()),
                    samples and samples[::-1],
                )
            return self.fetcher.make(task, samples)

        return again


def _counted(part: MicroBatch, data: Any, count: int) -> MicroBatch:
    return replace(part, data=data, rows=None if count == len(part.indices) else count)


def _truncated(data: Any, task: Task) -> Any:
    for fields, length in task.info.cuts:
        data = truncate(data, fields, length)
    return data


def _is_in_memory(dataset: Any) -> bool:
    # Exact types, since a subclass may transform its samples.
    if type(dataset) is Subset:
        return isinstance(dataset.indices, list | range | np.ndarray) and _is_in_memory(dataset.dataset)
    if type(dataset) in (np.ndarray, np.memmap):
        return bool(dataset.dtype.kind in "biufc")
    return type(dataset) in (TensorDataset, torch.Tensor)


def _take(dataset: Any, indices: Indices) -> Any:
    """What `default_collate` would build, in one indexing operation."""
    if (kind := type(dataset)) is TensorDataset:
        chosen = torch.from_numpy(indices)
        return [tensor[chosen] for tensor in dataset.tensors]
    if kind is Subset:
        return _take(dataset.dataset, np.array([dataset.indices[index] for index in indices.tolist()]))
    if isinstance(dataset, np.ndarray):
        return torch.from_numpy(np.ascontiguousarray(dataset[indices]))
    return dataset[torch.from_numpy(indices)]
