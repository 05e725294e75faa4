"""`Loader`: the plan's micro-batches for this process, step by step."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from samestep.arguments import whole_number
from samestep.launchers.detect import detect
from samestep.loading.batch import Batch
from samestep.loading.fetch import Fetcher, Task
from samestep.loading.transfer import Transfer
from samestep.loading.workers import Workers
from samestep.order.permutation import Indices
from samestep.order.plan import Plan, share
from samestep.runtime.activity import Activity
from samestep.runtime.run import active_run, require_run


class Loader:
    """Feeds each step the same micro-batches, whatever the number of processes or workers.

    `for batch in loader` runs from the current position to the epoch's end; `repeat` runs across epochs.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        batch_size: Samples in a step, over all processes.
        micro_batches: The parts that a batch is cut into, and so the most processes that can run it.
        shuffle: False keeps the dataset's order.
        drop_last: Leave out an epoch's last batch if it is short.
        num_workers: Worker processes for each training process. They live across epochs.
        collate_fn: Builds a micro-batch from a list of samples.
        post_process: `post_process(micro_batch, state)` returns the micro-batch to use.
        seed: Replaces the run's seed for this loader's order and augmentation.
        prefetch_factor: Micro-batches that each worker keeps ready. The default covers two steps.
        pin_memory: Have workers' results pinned in the background. The default is to, on CUDA and XPU.
        multiprocessing_context: How workers start, as in DataLoader.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int,
        micro_batches: int,
        shuffle: bool = True,
        drop_last: bool = False,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        post_process: Callable[[Any, dict[str, Any]], Any] | None = None,
        seed: int | None = None,
        prefetch_factor: int | None = None,
        pin_memory: bool | None = None,
        multiprocessing_context: Any = None,
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(
                f"Loader needs a dataset with __len__ and __getitem__, not {type(dataset).__name__}."
            )
        run_seed, position, processes, device, self._activity = _surroundings()
        self.dataset = dataset
        plan = partial(
            Plan,
            len(dataset),
            batch_size=batch_size,
            micro_batches=micro_batches,
            seed=run_seed if seed is None else seed,
            shuffle=shuffle,
        )
        self._plan = plan(drop_last=drop_last)
        self._evaluation_plan = plan(drop_last=False)
        self.batch_size, self.micro_batches = self._plan.batch_size, self._plan.micro_batches
        if processes > self.micro_batches:
            raise ValueError(
                f"{processes} processes are more than micro_batches={micro_batches}, and each needs one. "
                f"Start at most {micro_batches} processes, or raise micro_batches (which changes the bits)."
            )
        self._identity = {
            "seed": self._plan.seed,
            "dataset length": self._plan.length,
            "batch_size": self.batch_size,
            "micro_batches": self.micro_batches,
            "shuffle": self._plan.shuffle,
            "drop_last": self._plan.drop_last,
        }
        self._share = share(position, processes, self.micro_batches)
        self._fetcher = Fetcher(dataset, self._plan.seed, collate_fn, post_process)
        self._transfer = Transfer(device)
        self._step = 0
        self._workers: dict[Plan, Workers] = {}
        self._worker_options: dict[str, Any] = {}
        if whole_number("num_workers", num_workers, 0):
            if prefetch_factor is None:
                prefetch_factor = max(2, -(-2 * len(self._share) // num_workers))
            self._worker_options = {
                "num_workers": num_workers,
                "prefetch_factor": whole_number("prefetch_factor", prefetch_factor, 1),
                "pin_memory": device.type in ("cuda", "xpu") if pin_memory is None else pin_memory,
                "multiprocessing_context": multiprocessing_context,
            }

    @property
    def step(self) -> int:
        """The step of the next batch, which is the number delivered so far."""
        return self._step

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._step // len(self)

    def __len__(self) -> int:
        """Steps in an epoch."""
        return self._plan.steps_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        return self.repeat(epochs=self.epoch + 1)

    def repeat(self, *, steps: int | None = None, epochs: int | None = None) -> Iterator[Batch]:
        """Batches until the run has had `steps` steps or `epochs` epochs in all, or without end."""
        end = float("inf") if steps is None else whole_number("steps", steps, 0)
        if epochs is not None:
            end = min(end, whole_number("epochs", epochs, 0) * len(self))
        return self._batches_until(end)

    def state_dict(self) -> dict[str, Any]:
        """The position delivered so far. Prefetch never shows in it."""
        return {"step": self._step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Seek to a saved position, on any number of processes."""
        self._step = whole_number("step", state["step"], 0)

    def _batches_until(self, end: float) -> Iterator[Batch]:
        while self._step < end:
            self._activity.step = self._step
            batch = self._load(self._plan, self._step)
            self._step += 1
            yield batch

    def _evaluation_batches(self) -> Iterator[Batch]:
        """Every sample once, in the same way each time, leaving the position alone."""
        plan = self._evaluation_plan
        return (self._load(plan, step) for step in range(plan.steps_per_epoch))

    def _load(self, plan: Plan, step: int) -> Batch:
        started = time.perf_counter()
        self._activity.phase = "loading"
        indices = plan.indices(step)
        tasks = _tasks(step, indices, self._share)
        if self._worker_options:
            parts = self._workers_for(plan).fetch(step, tasks)
        else:
            parts = [self._fetcher[task] for task in tasks]
        parts = [part._replace(data=self._transfer(part.data)) for part in parts]
        self._activity.phase = "user code"
        self._activity.seconds_loading += time.perf_counter() - started
        size = sum(map(len, indices))
        return Batch(step, step // plan.steps_per_epoch, size, parts, self.micro_batches, self._identity)

    def _workers_for(self, plan: Plan) -> Workers:
        if plan not in self._workers:
            own = self._share  # Not `self`: a cycle would keep the workers alive after the loader.
            self._workers[plan] = Workers(
                self._fetcher, lambda step: _tasks(step, plan.indices(step), own), **self._worker_options
            )
        return self._workers[plan]


def _tasks(step: int, indices: list[Indices], own: range) -> list[Task]:
    return [Task(step, number, indices[number]) for number in own if len(indices[number])]


def _surroundings() -> tuple[int, int, int, torch.device, Activity]:
    """Seed, position, processes, device and activity. A user's own loop may do without `init`."""
    if active_run() is None and dist.is_initialized():
        return 0, dist.get_rank(), dist.get_world_size(), torch.device("cpu"), Activity()
    if active_run() is None and detect(os.environ).world_size == 1:
        return 0, 0, 1, torch.device("cpu"), Activity()
    run = require_run("Loader")
    return run.seed, run._group.position, run.world_size, run.device, run._group.activity
