"""PyTorch's DataLoader workers, fed with tasks that run on across epochs."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader

from samestep.loading.batch import MicroBatch
from samestep.loading.fetch import Fetcher, Task


class Workers:
    """Fetches ahead of the step last asked for. Asking for any but the next step is a seek."""

    def __init__(self, fetcher: Fetcher, tasks_of: Callable[[int], list[Task]], **options: Any) -> None:
        self._tasks = _Tasks(tasks_of)
        self._loader: DataLoader[MicroBatch] = DataLoader(
            fetcher,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            persistent_workers=True,
            generator=torch.Generator(),  # Or starting the workers would draw from the user's stream.
            **options,
        )
        self._results: Iterator[MicroBatch] = iter(())
        self._next_step: int | None = None

    def fetch(self, step: int, tasks: list[Task]) -> list[MicroBatch]:
        if not tasks:
            self._next_step = step + 1 if step == self._next_step else None
            return []
        if step != self._next_step:
            self._tasks.first_step = step
            self._results = iter(self._loader)
        self._next_step = None  # If a fetch raises, the rest of its step is still queued.
        parts = [next(self._results) for _ in tasks]
        self._next_step = step + 1
        return parts


class _Tasks:
    def __init__(self, tasks_of: Callable[[int], list[Task]]) -> None:
        self._tasks_of = tasks_of
        self.first_step = 0

    def __iter__(self) -> Iterator[Task]:
        return (task for step in count(self.first_step) for task in self._tasks_of(step))


def _unchanged(part: Any) -> Any:
    return part
