"""Runs a function over many shards at once."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import TypeVar

from samestep.shards.progress import tracked

T = TypeVar("T")
Item = TypeVar("Item")

_MOST_PROCESSES = 16


def on_processes(
    function: Callable[[Item], T], items: Sequence[Item], description: str, workers: int | None = None
) -> list[T]:
    """Processes, since tarfile holds the interpreter's lock."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    workers = min(len(items), workers or min(max(2, cores), _MOST_PROCESSES))
    if workers <= 1:
        return list(tracked(map(function, items), description, len(items))) if items else []
    pool: Executor
    # Any other way to start a process would run a script without a __main__ guard again.
    if sys.platform == "linux" and not multiprocessing.current_process().daemon:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _end_with_parent)
    else:
        pool = ThreadPoolExecutor(workers)
    try:
        return list(tracked(pool.map(function, items), description, len(items)))
    finally:
        pool.shutdown(cancel_futures=True)


def on_threads(function: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
    """For calls that mostly wait on a network."""
    pool = ThreadPoolExecutor(_MOST_PROCESSES)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _end_with_parent() -> None:
    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
