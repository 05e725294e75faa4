"""The handle that `init` returns."""

import os
import pickle
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.util import Finalize
from types import TracebackType
from typing import Any, Self, TypeVar

import torch

from samestep.arguments import flag, whole_number
from samestep.launchers.placement import Placement
from samestep.order.seeds import derive_seed
from samestep.runtime.comm.group import Group
from samestep.runtime.devices.hints import explain_memory
from samestep.runtime.log import RankLog
from samestep.runtime.monitor.monitor import Monitor
from samestep.runtime.promise import Promise
from samestep.runtime.stop.interruptions import raised_by_handler
from samestep.runtime.stop.signals import Stopped

T = TypeVar("T")


@dataclass(frozen=True)
class RunSettings:
    """The arguments of `init` that every process must share."""

    seed: int
    mode: str
    debug: bool
    threads: int
    deterministic: bool
    allow: tuple[str, ...]
    monitor: bool
    tune_heap: bool
    balance: bool


@dataclass(frozen=True)
class Context:
    """What samestep's own parts need of a run. Users see the `Run`."""

    run: "Run"
    device: torch.device
    settings: RunSettings
    group: Group
    promise: Promise
    # Closed with the run.
    cleanup: ExitStack


class Run:
    """This process's part in the job. Leaving its `with` block, or exiting, closes it.

    Attributes:
        rank: This process's number, from 0.
        world_size: The number of processes.
        local_rank: This process's number on its host.
        local_world_size: The number of processes on its host.
        launcher: The launcher's name, or "none".
        device: This process's device.
        seed: The seed given to `init`.
        rank_seed: A 64-bit seed that differs by rank, for a generator of your own. What it decides depends
            on the number of processes, so keep it away from the weights.
        log: A logger that passes on everything from rank 0, and warnings and errors from every rank.
    """

    def __init__(
        self,
        placement: Placement,
        device: torch.device,
        settings: RunSettings,
        group: Group,
        monitor: Monitor | None,
        cleanup: ExitStack,
    ) -> None:
        global _current
        self.rank = placement.rank
        self.world_size = placement.world_size
        self.local_rank = placement.local_rank
        self.local_world_size = placement.local_world_size or 1
        self.launcher = placement.launcher
        self.device = device
        self.seed = settings.seed
        self.rank_seed = derive_seed(settings.seed, "rank", self.rank)
        self.log = RankLog(self.rank)
        self._context = Context(self, device, settings, group, Promise(group, settings.allow), cleanup)
        self._group = group
        self._monitor = monitor
        self._cleanup = cleanup
        self._pid = os.getpid()
        self._earlier_error = getattr(sys, "last_value", None)
        # Unlike `atexit`, this also runs in a process that `multiprocessing` started, and never in a fork.
        cleanup.callback(Finalize(None, self._close_at_exit, exitpriority=100).cancel)
        _current = self

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    def print(self, *values: object, **options: Any) -> None:
        """`print`, on rank 0 only."""
        if self.is_main:
            print(*values, **{"flush": True, **options})

    def barrier(self) -> None:
        """Return once every process has called this."""
        self._group.gather("run.barrier()")

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank, on every process. Values are pickled."""
        return self._group.gather("run.gather()", value)

    def broadcast(self, value: T, source: int = 0) -> T:
        """The value of rank `source`, on every process. It is pickled, and the others' are ignored."""
        if whole_number("source", source, 0) >= self.world_size:
            raise ValueError(f"source must be a rank below {self.world_size}, not {source}.")
        if self.world_size == 1:
            return value
        call = f"run.broadcast(source={source})"
        data = bytearray(pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if self.rank == source else b"")
        size = self._group.gather(call, len(data))[source]
        data = data or bytearray(size)
        self._group.broadcast(call, torch.frombuffer(data, dtype=torch.uint8), source)
        return value if self.rank == source else pickle.loads(data)

    @contextmanager
    def main_first(self, *, per_host: bool = False) -> Iterator[None]:
        """Rank 0 runs the block, and only then the others: for a download, or for filling a cache.

        Args:
            per_host: Local rank 0 of every host goes first, for hosts that share no files.
        """
        first = (self.local_rank if flag("per_host", per_host) else self.rank) == 0
        if not first:
            self._group.gather("run.main_first()")
        yield
        if first:
            self._group.gather("run.main_first()")

    def close(self) -> None:
        """Leave the job. A process group that the user made stays."""
        self._close(None)

    def _close(self, error: BaseException | None, *, at_exit: bool = False) -> None:
        if os.getpid() != self._pid:
            return
        # An own loop's forward pass raises past the Step. At exit, its traceback is already out.
        if error is not None and (note := explain_memory(error)) and at_exit:
            self.log.warning("%s", note)
        clean = error is None or (isinstance(error, SystemExit) and not error.code)
        try:
            if clean:
                self._context.promise.flush()
        except BaseException as refusal:
            self._leave(refusal, alone=True, at_exit=at_exit)
            raise
        # `close()` may stand in a `finally`, which an error on this process alone has led to.
        cause = error or sys.exception()
        between_steps = self._group.activity.phase in ("starting", "user code")
        planned = isinstance(cause, SystemExit) and not cause.code and not raised_by_handler(cause)
        together = cause is None or isinstance(cause, Stopped) or (planned and between_steps)
        self._leave(error, alone=not together, at_exit=at_exit)

    def _leave(self, error: BaseException | None, *, alone: bool, at_exit: bool) -> None:
        global _current
        if _current is self:
            _current = None
        self._group.backends.failed = alone
        monitor, self._monitor = self._monitor, None
        self._group.monitor = None
        if monitor is not None and not monitor.leave(error, at_exit=at_exit):
            return  # The job has failed, and this process is about to be ended.
        self._cleanup.close()

    def _close_at_exit(self) -> None:
        uncaught = getattr(sys, "last_value", None)
        error = sys.exception() or (uncaught if uncaught is not self._earlier_error else None)
        try:
            self._close(error, at_exit=True)
        except (SystemExit, Exception) as failure:
            if isinstance(failure, Exception):
                traceback.print_exc()
            sys.stdout.flush()
            os._exit(1)  # The status can no longer be set by raising.

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._close(error)

    def __repr__(self) -> str:
        return f"Run(launcher={self.launcher!r}, rank={self.rank} of {self.world_size}, device={self.device})"


_current: Run | None = None


def active_context() -> Context | None:
    return None if _current is None else context_of(_current)


def require_context(user: str) -> Context:
    if _current is None:
        raise RuntimeError(f"{user} needs a run. Call samestep.init() first, before you build the model.")
    return context_of(_current)


def context_of(run: Run) -> Context:
    return run._context
