"""Runs a process's micro-batches on a thread each, one at a time. A collective hands on the turn."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field

import torch

from samestep.step.meet.calls import Call, Meeting
from samestep.step.meet.exchange import ENDED

# Takes the running pass's state out of the process, and returns what puts it back.
SetAside = Callable[[], Callable[[], None]]


class _Cancelled(BaseException):
    """Unwinds a pass that waits, when another has failed. A script's `except Exception` does not hold it."""


@dataclass(eq=False)
class _Pass:
    rank: int
    # None once it has begun.
    work: Callable[[], None] | None
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    has_ended: bool = False


class Turns:
    """For one step. The first pass is under way, on the thread that later calls `finish` or `cancel`.

    Attributes:
        failure: The rank and the error of the first pass that raised. The rank is None if no pass did.
    """

    def __init__(
        self,
        first: int,
        later: Sequence[tuple[int, Callable[[], None]]],
        exchange: Callable[[Mapping[int, Call]], Meeting],
        set_aside: SetAside,
        settings: "ThreadSettings | None",
    ) -> None:
        self._passes = [_Pass(first, None), *(_Pass(*each) for each in later)]
        self._exchange, self._set_aside, self._settings = exchange, set_aside, settings
        self._running, self._calls = self._passes[0], dict[int, Call]()
        self._all_ended = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []
        self.failure: tuple[int | None, BaseException] | None = None

    def meet(self, call: Call) -> Meeting:
        own = self._running
        if self.failure is None:
            self._calls[own.rank] = call
            if (following := self._following(own)) is not own:
                assert following is not None
                put_back = self._set_aside()
                self._wake(following)
                self._wait(own.turn)
                put_back()
        if self.failure is not None:
            raise _Cancelled
        return self._meeting

    def finish(self) -> None:
        """Once the first pass has ended, runs the others to their ends."""
        self._end(self._passes[0])
        self._wait(self._all_ended)
        for thread in self._threads:
            thread.join()
        self._threads = []

    def cancel(self, error: BaseException) -> None:
        """Once the first pass has raised."""
        if not self._passes[0].has_ended:
            self._fail(self._passes[0].rank, error)
            self.finish()

    def _following(self, own: _Pass) -> _Pass | None:
        """Whose turn is next. After the last one's, the ranks meet."""
        left = [each for each in self._passes if not each.has_ended]
        if self.failure is None:
            if later := [each for each in left if each.rank > own.rank]:
                return later[0]
            calls, self._calls = self._calls, {}
            try:
                if calls:
                    self._meeting = self._exchange(
                        {p.rank: calls.get(p.rank, Call(ENDED)) for p in self._passes}
                    )
            except BaseException as error:
                self._fail(None, error)
        if self.failure is not None:
            left = [each for each in left if each.work is None]
        return next(iter(left), None)

    def _wake(self, following: _Pass) -> None:
        self._running, work, following.work = following, following.work, None
        if work is None:
            following.turn.release()
            return
        arguments = self._run, following, work
        thread = threading.Thread(
            target=copy_context().run, args=arguments, name=f"samestep-rank-{following.rank}", daemon=True
        )
        self._threads.append(thread)
        thread.start()

    def _run(self, own: _Pass, work: Callable[[], None]) -> None:
        try:
            assert self._settings is not None
            with self._settings.applied():
                work()
        except BaseException as error:
            self._fail(own.rank, error)
        self._end(own)

    def _end(self, own: _Pass) -> None:
        own.has_ended = True
        if (following := self._following(own)) is None:
            self._all_ended.release()
        else:
            self._wake(following)

    def _wait(self, turn: threading.Semaphore) -> None:
        try:
            turn.acquire()
        except BaseException as error:  # From a signal's handler. The pass that runs ends at its next call.
            self._fail(None, error)
            turn.acquire()

    def _fail(self, rank: int | None, error: BaseException) -> None:
        self.failure = self.failure or (rank, error)


class ThreadSettings:
    """What torch keeps for each thread, as the step's own thread has it outside a pass."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._threads, self._default = (
            device,
            torch.get_num_threads(),
            torch.get_default_device(),
        )
        self._stream = torch.accelerator.current_stream() if device.type in ("cuda", "xpu") else None
        self.autocasts = {
            kind: torch.get_autocast_dtype(kind)
            for kind in {"cpu", device.type}
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        }

    @contextmanager
    def applied(self) -> Iterator[None]:
        torch.set_num_threads(self._threads)
        with ExitStack() as stack:
            if self._stream is not None:
                torch.accelerator.set_stream(self._stream)  # Which chooses the device too.
            if self._default.type != "cpu":
                stack.enter_context(self._default)
            for kind, dtype in self.autocasts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield
