"""Runs a function over many shards at once."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

from samestep.children import end_with_parent, starting_children
from samestep.shards.progress_bar import tracked

T = TypeVar("T")
Item = TypeVar("Item")

_MOST_PROCESSES = 16
_MOST_QUEUED = 4096
# A forked worker inherits it, so it need not be picklable.
_inherited: Callable[[Any], Any]


def on_processes(
    function: Callable[[Item], T],
    items: Sequence[Item],
    description: str,
    workers: int | None = None,
    done: int = 0,
) -> list[T]:
    """Processes, since the work holds the interpreter's lock. The bar counts `done` earlier items too."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    workers = min(len(items), workers or min(max(2, cores), _MOST_PROCESSES))
    # Any way but a fork to start a process would run a script without a __main__ guard again.
    if workers <= 1 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        return list(tracked(map(function, items), description, done + len(items), done)) if items else []
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
    try:
        with starting_children():
            results = pool.map(_call_inherited, items)
        return list(tracked(results, description, done + len(items), done))
    finally:
        pool.shutdown(cancel_futures=True)


def on_threads(function: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
    """For calls that mostly wait on a network."""
    pool = ThreadPoolExecutor(_MOST_PROCESSES)
    try:
        # In slices, so that a failure shows before a million calls have been queued.
        slices = (items[at : at + _MOST_QUEUED] for at in range(0, len(items), _MOST_QUEUED))
        return [result for some in slices for result in pool.map(function, some)]
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _inherited
    _inherited = function
    end_with_parent()


def _call_inherited(item: Any) -> Any:
    return _inherited(item)
