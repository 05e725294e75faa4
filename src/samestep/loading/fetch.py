"""Reads and collates one micro-batch, the same way in a worker and in the training process."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from samestep.loading.batch import MicroBatch
from samestep.loading.stages import Stage, truncate
from samestep.order.permutation import Indices
from samestep.runtime.streams import Streams
from samestep.shards.errors import DecodeError, blames_sample

_log = logging.getLogger("samestep")


class Task(NamedTuple):
    step: int
    number: int
    indices: Indices
    stage: Stage


class Fetcher:
    """A map-style dataset from tasks to micro-batches, which is what DataLoader's workers index."""

    def __init__(
        self,
        dataset: Any,
        seed: int,
        collate_fn: Callable[[list[Any]], Any] | None,
        post_process: Callable[[Any, dict[str, Any]], Any] | None,
        skip: bool,
    ) -> None:
        self._dataset = dataset
        self._seed = seed
        self._collate = collate_fn or default_collate
        self._post_process = post_process
        self._skip = skip
        self._in_memory = collate_fn is None and _is_in_memory(dataset)

    def __getitem__(self, task: Task) -> MicroBatch:
        if self._in_memory and self._post_process is None:
            return MicroBatch(task.number, task.indices, _truncated(_take(self._dataset, task.indices), task))
        return self.build(task)

    def build(self, task: Task, samples: Any = None) -> MicroBatch:
        """From the task's samples, which are read unless given. `data` is None if all were skipped."""
        indices = task.indices
        with isolated(self._seed) as streams:
            if self._in_memory:
                data = _take(self._dataset, indices)
            else:
                streams.key("data", task.step, task.number)
                if samples is None:
                    indices, samples = self._read(indices)
                if not len(indices):
                    return MicroBatch(task.number, indices, None)
                data = self._collate(samples)
            data = _truncated(data, task)
            if self._post_process is not None:
                streams.key("post_process", task.step, task.number)
                # A copy, since a process's micro-batches share it only when there are no workers.
                data = self._post_process(data, copy.deepcopy(task.stage.state))
        return MicroBatch(task.number, indices, data)

    def _read(self, indices: Indices) -> tuple[Indices, Any]:
        """The indices that could be read, and their samples."""
        if (read_many := getattr(self._dataset, "__getitems__", None)) is None:
            return self._read_each(indices)
        try:
            return indices, read_many(indices.tolist())
        except Exception as error:
            kept, samples = self._read_each(indices)  # Finds the one at fault, if it fails alone too.
            if len(kept) < len(indices) and blames_sample(error):
                return kept, read_many(kept.tolist()) if len(kept) else samples
            error.add_note(
                f"The dataset raised this while reading the samples at indices {indices.tolist()}."
            )
            raise

    def _read_each(self, indices: Indices) -> tuple[Indices, list[Any]]:
        kept, samples = [], []
        for index in indices.tolist():
            try:
                samples.append(self._dataset[index])
                kept.append(index)
            except Exception as error:
                if not (self._skip and blames_sample(error)):
                    error.add_note(f"The dataset raised this while reading the sample at index {index}.")
                    if isinstance(error, DecodeError):
                        error.add_note("Loader(on_error='skip') skips and counts such samples.")
                    raise
                _log.warning("samestep: skipped the sample at index %d: %r", index, error)
        return indices if len(kept) == len(indices) else np.array(kept, dtype=np.int64), samples


@contextmanager
def isolated(seed: int) -> Iterator[Streams]:
    """Where users' data code runs: on borrowed generators and, as in a worker, on one thread."""
    threads = torch.get_num_threads()
    try:
        if threads > 1:
            torch.set_num_threads(1)  # The thread count changes bits.
        with Streams(seed) as streams:
            yield streams
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def _truncated(data: Any, task: Task) -> Any:
    for fields, length in task.stage.cuts:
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
    if isinstance(dataset, Subset):
        return _take(dataset.dataset, np.array([dataset.indices[index] for index in indices.tolist()]))
    if isinstance(dataset, np.ndarray):
        return torch.from_numpy(np.ascontiguousarray(dataset[indices]))
    rows = torch.from_numpy(indices)
    if isinstance(dataset, TensorDataset):
        return [tensor[rows] for tensor in dataset.tensors]
    return dataset[rows]
