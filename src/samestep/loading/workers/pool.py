"""PyTorch's DataLoader workers, fed with tasks that run on across epochs."""

import atexit
import copy
import multiprocessing
import signal
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count, takewhile
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from samestep.arguments import whole_number
from samestep.children import starting_children
from samestep.loading.batch import MicroBatch
from samestep.loading.fetch.fetch import Fetcher, Task
from samestep.loading.workers import in_worker
from samestep.runtime.run import active_context
from samestep.runtime.stop.signals import STOP_SIGNALS, listened_for

# A process closes its connections a moment before it can be seen to have ended.
_DYING_SECONDS = 2.0
_pinning: "weakref.WeakSet[Workers]" = weakref.WeakSet()


class Workers:
    """Fetches ahead of the step last taken."""

    def __init__(self, fetcher: Fetcher, tasks_of: Callable[[int], list[Task]], **options: Any) -> None:
        self._tasks, self._pins = _Tasks(tasks_of), options.get("pin_memory")
        self._new_pool = partial(
            data_loader, fetcher, sampler=self._tasks, persistent_workers=True, **options
        )
        self.restart()

    def restart(self) -> None:
        """The next fetch starts new workers, with the data code as it is then."""
        self._loader = self._new_pool()
        self._results: Iterator[MicroBatch] = iter(())
        self._next_step: int | None = None

    def drop_fetched(self) -> None:
        self._next_step = None

    def fetch(self, tasks: list[Task]) -> list[MicroBatch]:
        """Out of turn. What was fetched ahead is lost."""
        self._tasks.instead, self._next_step = tasks, None
        try:
            return list(self._start())
        finally:
            self._tasks.instead = None

    def seek(self, step: int, until: float) -> None:
        """Make `step` the next to take. Unless it already is, fetch from there up to `until`."""
        if step != self._next_step or step >= self._tasks.until:
            self._tasks.first_step, self._tasks.until = step, until
            self._results = self._start()
            self._next_step = step

    def take(self, tasks: int) -> list[MicroBatch]:
        step, self._next_step = self._next_step, None  # If a fetch raises, the rest of its step is queued.
        assert step is not None
        parts = [next(self._results) for _ in range(tasks)]
        self._next_step = step + 1
        return parts

    def _start(self) -> Iterator[MicroBatch]:
        results = iter(self._loader)
        if self._pins:
            _pinning.add(self)
            atexit.unregister(_end_pinning)
            atexit.register(_end_pinning)  # After torch's handlers, so that it runs before them.
        return results


def _end_pinning() -> None:
    """At exit, torch 2.11 waits 5 s for each worker of a loader that pins, and never tells it to end."""
    for workers in list(_pinning):
        workers.restart()


def worker_options(num_workers: int, prefetch_factor: int | None, own: int, **more: Any) -> dict[str, Any]:
    """For DataLoader, in a process with `own` micro-batches a step. Empty without workers."""
    if not whole_number("num_workers", num_workers, 0):
        return {}
    ahead = max(2, -(-2 * own // num_workers)) if prefetch_factor is None else prefetch_factor
    return {"num_workers": num_workers, "prefetch_factor": whole_number("prefetch_factor", ahead, 1), **more}


def data_loader(source: Any, **options: Any) -> Iterable[Any]:
    """A DataLoader over `source`, which has at least one worker, and no wait that a fault leaves open."""
    return _WorkerPool(source, options)


class _WorkerPool:
    def __init__(self, source: Any, options: dict[str, Any]) -> None:
        wrapped: Any = (in_worker.Streamed if isinstance(source, IterableDataset) else in_worker.Indexed)(
            source
        )
        self._loader: DataLoader[Any] = DataLoader(
            wrapped,
            batch_size=None,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # Or starting the workers would draw from the user's stream.
            **options,
        )
        self._context = self._loader.multiprocessing_context
        self._processes: list[BaseProcess] = []

    def __iter__(self) -> Iterator[Any]:
        context, started, queues = self._context or multiprocessing.get_context(), [], []

        def new_process(**arguments: Any) -> BaseProcess:
            started.append(context.Process(**arguments))
            return started[-1]

        def new_queue() -> Any:
            queues.append(context.Queue())
            return queues[-1]

        recording: Any = copy.copy(context)
        recording.Process, recording.Queue = new_process, new_queue
        self._loader.multiprocessing_context = recording
        self._loader.worker_init_fn = _worker_start(forked=context.get_start_method() == "fork")
        try:
            with starting_children():
                results = iter(self._loader)
        finally:
            self._processes = started or self._processes
            for process in started:
                if process.pid is not None:
                    _end_by_force(process)
                    # `multiprocessing` holds a running process, and so now its queues. In a cycle they would
                    # be closed before the worker is told to end, and torch would wait 5 s for each.
                    vars(process)["queues"] = queues
        return _Results(results, self._processes)


class _Results:
    def __init__(self, results: Iterator[Any], processes: list[BaseProcess]) -> None:
        self._results, self._processes = results, processes

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            result = next(self._results)
        except (RuntimeError, EOFError, OSError) as error:
            self._raise_if_one_died(error, 0)
            raise
        if isinstance(result, in_worker.Undelivered):
            self._raise_if_one_died(result.error, _DYING_SECONDS)
            raise RuntimeError(
                f"A micro-batch from a loader worker cannot be unpickled: {result.error!r}. Return tensors "
                "and plain values, or use num_workers=0. If too many files are open, raise `ulimit -n`."
            ) from result.error
        return result

    def _raise_if_one_died(self, cause: Exception, patience: float) -> None:
        with suppress(RuntimeError):  # torch's SIGCHLD handler raises wherever it interrupts.
            ended = wait([process.sentinel for process in self._processes], patience)
            for process in self._processes:
                process.join(_DYING_SECONDS if process.sentinel in ended else 0)
        for process in self._processes:
            if (code := process.exitcode) is not None:
                fate = f"exited with status {code}" if code >= 0 else f"got {signal.Signals(-code).name}"
                raise RuntimeError(
                    f"A loader worker (pid {process.pid}) died: it {fate}. Look for the out-of-memory "
                    "killer or a full /dev/shm. num_workers=0 shows a crash or an exit in the dataset."
                ) from cause


def _worker_start(*, forked: bool) -> Callable[[int], None]:
    rank, report_after = 0, None
    if (context := active_context()) is not None and context.settings.monitor:
        rank, report_after = context.group.rank, min(context.group.warn_after, context.group.timeout)
    return partial(in_worker.start, {*STOP_SIGNALS, *listened_for()}, rank, report_after, forked)


def _end_by_force(process: BaseProcess) -> None:
    """A worker ignores SIGTERM, which torch sends to a stuck one, and `multiprocessing` to all at exit."""
    process.terminate = kill = partial(_kill, weakref.ref(process))  # type: ignore[method-assign]
    Finalize(process, kill, exitpriority=0)


def _kill(worker: "weakref.ref[BaseProcess]") -> None:
    if (process := worker()) is not None:
        with suppress(RuntimeError):  # From torch's SIGCHLD handler.
            process.kill()
            process.join(_DYING_SECONDS)


class _Tasks:
    def __init__(self, tasks_of: Callable[[int], list[Task]]) -> None:
        self._tasks_of = tasks_of
        self.first_step, self.until = 0, 0.0
        self.instead: list[Task] | None = None

    def __iter__(self) -> Iterator[Task]:
        if self.instead is not None:
            return iter(self.instead)
        steps = takewhile(lambda step: step < self.until, count(self.first_step))
        return (task for step in steps for task in self._tasks_of(step))


def _unchanged(part: Any) -> Any:
    return part
