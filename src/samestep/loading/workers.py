"""PyTorch's DataLoader workers, fed with tasks that run on across epochs."""

from collections.abc import Callable, Iterator
from itertools import count, takewhile
from typing import Any

import torch
from torch.utils.data import DataLoader

from samestep.loading.batch import MicroBatch
from samestep.loading.fetch import Fetcher, Task
from samestep.runtime.signals import shield_worker


class Workers:
    """Fetches ahead of the step last taken."""

    def __init__(self, fetcher: Fetcher, tasks_of: Callable[[int], list[Task]], **options: Any) -> None:
        self._tasks = _Tasks(tasks_of)
        self._loader = data_loader(fetcher, sampler=self._tasks, persistent_workers=True, **options)
        self._results: Iterator[MicroBatch] = iter(())
        self._next_step: int | None = None

    def seek(self, step: int, until: float) -> None:
        """Make `step` the next to take. Unless it already is, fetch from there up to `until`."""
        if step != self._next_step or step >= self._tasks.until:
            self._tasks.first_step, self._tasks.until = step, until
            self._results = iter(self._loader)
            self._next_step = step

    def take(self, tasks: int) -> list[MicroBatch]:
        step, self._next_step = self._next_step, None  # If a fetch raises, the rest of its step is queued.
        assert step is not None
        parts = [next(self._results) for _ in range(tasks)]
        self._next_step = step + 1
        return parts


def data_loader(source: Any, **options: Any) -> DataLoader[Any]:
    return DataLoader(
        source,
        batch_size=None,
        collate_fn=_unchanged,
        generator=torch.Generator(),  # Or starting the workers would draw from the user's stream.
        worker_init_fn=shield_worker,
        **options,
    )


class _Tasks:
    def __init__(self, tasks_of: Callable[[int], list[Task]]) -> None:
        self._tasks_of = tasks_of
        self.first_step, self.until = 0, 0.0

    def __iter__(self) -> Iterator[Task]:
        steps = takewhile(lambda step: step < self.until, count(self.first_step))
        return (task for step in steps for task in self._tasks_of(step))


def _unchanged(part: Any) -> Any:
    return part
