"""Reads and collates one micro-batch, the same way in a worker and in the training process."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from samestep.loading.batch import MicroBatch
from samestep.order.permutation import Indices
from samestep.runtime.streams import Streams


class Task(NamedTuple):
    step: int
    number: int
    indices: Indices


class Fetcher:
    """A map-style dataset from tasks to micro-batches, which is what DataLoader's workers index."""

    def __init__(
        self,
        dataset: Any,
        seed: int,
        collate_fn: Callable[[list[Any]], Any] | None,
        post_process: Callable[[Any, dict[str, Any]], Any] | None,
    ) -> None:
        self._dataset = dataset
        self._seed = seed
        self._collate = collate_fn or default_collate
        self._post_process = post_process
        self._in_memory = collate_fn is None and _is_in_memory(dataset)

    def __getitem__(self, task: Task) -> MicroBatch:
        if self._in_memory and self._post_process is None:
            return MicroBatch(task.number, task.indices, _take(self._dataset, task.indices))
        # Workers have one thread, and the thread count changes bits.
        threads = torch.get_num_threads()
        try:
            if threads > 1:
                torch.set_num_threads(1)
            with Streams(self._seed) as streams:
                return MicroBatch(task.number, task.indices, self._build(task, streams))
        finally:
            if threads > 1:
                torch.set_num_threads(threads)

    def _build(self, task: Task, streams: Streams) -> Any:
        if self._in_memory:
            data = _take(self._dataset, task.indices)
        else:
            streams.key("data", task.step, task.number)
            data = self._collate(self._samples(task.indices.tolist()))
        if self._post_process is None:
            return data
        streams.key("post_process", task.step, task.number)
        return self._post_process(data, {"step": task.step})

    def _samples(self, indices: list[int]) -> Any:
        read_many = getattr(self._dataset, "__getitems__", None)
        if read_many is None:
            return [self._sample(index) for index in indices]
        try:
            return read_many(indices)
        except Exception as error:
            for index in indices:
                self._sample(index)  # Names the one at fault, if it fails alone too.
            error.add_note(f"The dataset raised this while reading the samples at indices {indices}.")
            raise

    def _sample(self, index: int) -> Any:
        try:
            return self._dataset[index]
        except Exception as error:
            error.add_note(f"The dataset raised this while reading the sample at index {index}.")
            raise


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
