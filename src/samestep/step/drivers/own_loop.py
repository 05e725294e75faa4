"""A step that the user's own loop drives, from `Step.micro_batches` to `Step.update`."""

import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from typing import Any

from samestep.loading.batch import MicroBatch
from samestep.runtime.run import Context
from samestep.step import mistakes
from samestep.step.attempt import Attempt

_open_loops: "weakref.WeakSet[OwnLoop]" = weakref.WeakSet()


class OwnLoop:
    def __init__(
        self, attempt: Attempt, giving_up: AbstractContextManager[None], broke_off: Callable[[], None]
    ) -> None:
        """`giving_up` drops the step on an error. `broke_off` hears of a loop that was left too early."""
        self._attempt, self._giving_up, self._broke_off = attempt, giving_up, broke_off
        self._context = attempt.passes.setup.context
        self._guard = ExitStack()
        self._finished_early = False
        self._turns: Callable[[], Generator[Any, None, None] | None] = lambda: None
        _open_loops.add(self)

    def run(self, body: Callable[[MicroBatch], object]) -> None:
        """In place of `turns`, with the loop's body as a function."""
        with self._giving_up:
            self._attempt.run(body)
            self._attempt.finish()
        self._await_update()

    def turns(self) -> Iterator[Any]:
        turns = self._run()
        # Held weakly, so that leaving the loop gives the script its own random streams back at once.
        self._turns = weakref.ref(turns)
        return _Turns(self._attempt, turns)

    def close(self) -> None:
        _open_loops.discard(self)
        self._guard.close()
        if (turns := self._turns()) is not None and not turns.gi_running:  # type: ignore[attr-defined]
            turns.close()

    def check_gradients(self) -> None:
        """Before the update."""
        if not (self._finished_early or self._attempt.passes.dropped):
            mistakes.refuse_stray_gradients(self._attempt.trained)
        for parameter in self._attempt.trained:
            parameter.grad = None

    def _finish_early(self) -> None:
        if self._attempt.complete and not self._finished_early:
            with self._giving_up:
                self._guard.close()
                self._attempt.finish()
                self.check_gradients()
            self._finished_early = True

    def _run(self) -> Generator[Any, None, None]:
        attempt, activity = self._attempt, self._context.group.activity
        with self._giving_up:
            try:
                with closing(attempt.turns()) as turns:
                    for part in turns:
                        yield part.data
            except GeneratorExit:
                activity.phase = "user code"
                if not attempt.complete:
                    self._broke_off()
                raise
            attempt.finish()  # Now, so that the script may make joint calls of its own before the update.
        self._await_update()

    def _await_update(self) -> None:
        self._context.group.activity.phase = "user code"
        if self._attempt.passes.setup.outside.is_first:
            self._guard.enter_context(mistakes.guarding_gradients(self._attempt.trained))


def finish_open_loops(context: Context) -> None:
    """For a Step that begins before another's update. Its backward may reach the other's parameters."""
    for loop in [loop for loop in _open_loops if loop._context is context] if _open_loops else ():
        loop._finish_early()


class _Turns:
    """Only a plain `for` statement may get more turns than micro-batches. `enumerate` would count them."""

    def __init__(self, attempt: Attempt, turns: Generator[Any, None, None]) -> None:
        self._attempt, self._turns = attempt, turns
        self._iterated_at: int | None = None

    def __iter__(self) -> "_Turns":
        caller = sys._getframe(1)
        is_plain = not caller.f_code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR)
        if caller is self._attempt.frame and is_plain:
            self._iterated_at = caller.f_lasti
        return self

    def __next__(self) -> Any:
        if self._iterated_at is not None:
            # Such a statement asks for the first item straight after the iterator.
            self._attempt.can_rerun = 0 < sys._getframe(1).f_lasti - self._iterated_at <= 4
            self._iterated_at = None
        return next(self._turns)
