"""Calls on a store, which may never return. Each runs in a thread that can be left behind."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from typing import Generic, TypeVar

from samestep.runtime.monitor.status import Stopwatch, stack_of

T = TypeVar("T")

LOOK_SECONDS = 0.5


class BackgroundCall(Generic[T]):
    """Starts `work(advance)`, which calls `advance` to show that it is slow and not stuck.

    Attributes:
        outcome: What `work` returned or raised.
        stalled_for: Seconds without an advance, as of the latest `is_done`.
    """

    def __init__(self, work: Callable[[Callable[[], None]], T]) -> None:
        self.outcome: Future[T] = Future()
        self.stalled_for = 0.0
        self._advances, self._stopwatch, self._abandoned = 0, Stopwatch(), False
        self._thread = threading.Thread(target=self._run, args=(work,), name="samestep-store", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # Python 3.12 starts no thread at exit.
            self._run(work)

    def is_done(self) -> bool:
        """Waits a moment for it."""
        wait([self.outcome], LOOK_SECONDS)
        self.stalled_for = self._stopwatch.read(self._advances)
        return self.outcome.done()

    def ends_within(self, seconds: float) -> bool:
        while not self.is_done():
            if self.stalled_for > seconds:
                self.abandon()
                return False
        return True

    def abandon(self) -> None:
        """Should it come back to life, it ends at its next advance."""
        self._abandoned = True

    def stack(self) -> list[str]:
        return stack_of(self._thread.ident)

    def _advance(self) -> None:
        if self._abandoned:
            raise CancelledError
        self._advances += 1

    def _run(self, work: Callable[[Callable[[], None]], T]) -> None:
        try:
            self.outcome.set_result(work(self._advance))
        except BaseException as error:
            self.outcome.set_exception(error)
