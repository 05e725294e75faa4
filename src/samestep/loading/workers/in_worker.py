"""What runs in a loader's worker: it outlives the job's stop signals, and never fails in silence."""

import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import IterableDataset

from samestep.children import end_with_parent
from samestep.loading.isolation import note_fork
from samestep.runtime.monitor.blame import stack_lines, text_of
from samestep.runtime.monitor.exits import write_report
from samestep.runtime.monitor.status import Stopwatch, stack_of
from samestep.runtime.stop.signals import PlaceholderHandler

# Tells the read under way from the next. None between reads.
_read: object = None


def start(
    shielded: Collection[int], rank: int, report_after: float | None, forked: bool, number: int
) -> None:
    """A scheduler signals the whole job, and the last step needs its data."""
    if forked:
        note_fork()
    for stop in shielded:
        # A handler, since a program that the dataset starts would inherit a mask or SIG_IGN.
        signal.signal(stop, PlaceholderHandler())
        signal.siginterrupt(stop, False)
    # torch looks only every 5 s, and never if a dataset hangs, while the parent's sockets stay open.
    end_with_parent()
    if report_after is not None:
        who = f"loader worker {number} of rank {rank} (pid {os.getpid()})"
        arguments = who, threading.get_ident(), report_after
        threading.Thread(target=_report_long_reads, args=arguments, daemon=True).start()


def _report_long_reads(who: str, thread: int, limit: float) -> None:
    watch = Stopwatch()
    while True:
        time.sleep(0.5)
        if (seconds := watch.read(read := _read)) >= limit and read is not None:
            limit = 4 * seconds
            headline = f"{who} has been in one read for {seconds:.0f} s."
            write_report(text_of([headline, *stack_lines(stack_of(thread))]))


@dataclass
class Indexed:
    source: Any

    def __getitem__(self, task: Any) -> "_Packed":
        return _deliver(partial(self.source.__getitem__, task))


@dataclass(eq=False)
class Streamed(IterableDataset["_Packed"]):
    source: Any

    def __iter__(self) -> Iterator["_Packed"]:
        return iter(partial(_deliver, iter(self.source).__next__), None)


@dataclass
class Undelivered:
    """Arrives in place of a result that the training process could not unpickle."""

    error: Exception


@dataclass
class _Packed:
    """Turns back into the result when the training process unpickles it."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self.data,)


def _deliver(read: Callable[[], Any]) -> _Packed:
    """The queue's own thread would only print what it cannot pickle, and leave the loop waiting."""
    global _read
    _read = object()
    try:
        result = read()
    except Exception as error:
        try:
            pickle.dumps(type(error))
        except Exception:
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        raise
    finally:
        _read = None
    try:
        return _Packed(bytes(ForkingPickler.dumps(result)))
    except Exception as error:
        raise RuntimeError(
            f"A loader worker cannot pickle a micro-batch to send it: {type(error).__name__}: {error}. Have "
            "the dataset, collate_fn and post_process return tensors and plain values, or use num_workers=0."
        ) from error


def _unpack(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:  # Raised here, it would end the thread that pins memory.
        return Undelivered(error)
