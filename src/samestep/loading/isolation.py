"""Gives users' data code the same conditions in a worker and in the training process."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker

from samestep.runtime.rng.streams import Streams

CPU = torch.device("cpu")
NEEDS_WORKER = (
    "worker-info",
    "The data code uses get_worker_info() without checking for None, so it runs only in a worker, and "
    "whatever it takes from the worker's id or seed changes with num_workers. Remove the call: the loader "
    "shares out the samples and seeds the global generators.",
)
OTHER_THREAD = (
    "data-thread",
    "A batch is used on another thread than the one that fetched it. The data code then shares the global "
    "generators with whatever runs meanwhile, so random draws in either follow the timing. Read ahead with "
    "num_workers.",
)

_hides_worker = True
_is_forked = False


def isolated(seed: int, device: torch.device = CPU) -> AbstractContextManager[Streams]:
    return isolated_on(Streams(seed, device))


@contextmanager
def isolated_on(streams: Streams) -> Iterator[Streams]:
    """Where users' data code runs: on borrowed generators, on one thread, and in no worker that it can see.

    Libraries that find themselves in a worker reseed or split their data, and so change its order.
    """
    threads = torch.get_num_threads()
    try:
        if threads > 1:
            torch.set_num_threads(1)  # The thread count changes bits.
        with as_worker(None if _hides_worker else get_worker_info()), streams:
            yield streams
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


@contextmanager
def as_worker(info: worker.WorkerInfo | None) -> Iterator[None]:
    """Sets what `get_worker_info` returns, for which PyTorch has no public way. Only workers need that."""
    if (before := get_worker_info()) is info:
        yield
        return
    worker._worker_info = info
    try:
        if get_worker_info() is not info:
            raise RuntimeError(f"samestep cannot use loader workers with PyTorch {torch.__version__}.")
        yield
    finally:
        worker._worker_info = before


def note_fork() -> None:
    global _is_forked
    _is_forked = True


def is_out_of_reach(value: object) -> bool:
    """A forked worker inherits a device's tensors and generators, and fails at the first look at one."""
    if not (_is_forked and issubclass(type(value), torch.Tensor | torch.Generator)):
        return False
    return bool(value.device.type != "cpu")  # type: ignore[attr-defined]


def misses_worker(error: BaseException) -> bool:
    """Whether this is how code fails that takes `get_worker_info()` for granted."""
    fields = ("id", "num_workers", "seed", "dataset")
    return isinstance(error, AttributeError) and error.obj is None and error.name in fields


def show_worker(error: BaseException) -> bool:
    """Stop hiding this worker if that explains the error. Returns whether it is worth trying again."""
    global _hides_worker
    if not (_hides_worker and misses_worker(error) and get_worker_info() is not None):
        return False
    _hides_worker = False
    return True
