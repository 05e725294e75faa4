"""Signals that ask a job to save and stop."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from samestep.runtime.link import current_link

# EX_TEMPFAIL in sysexits.h: run it again. 128 + N would look like a death by that signal.
STOPPED = 75
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Stopped(SystemExit):
    """Every process saved and exits, on request. It is no failure."""

    def __init__(self) -> None:
        super().__init__(STOPPED)


class PlaceholderHandler:
    """A handler of samestep's in place of the default action. It is not the script's, so none calls it."""

    def __init__(self, react: Callable[[], None] = lambda: None) -> None:
        self._react = react

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._react()


@dataclass(eq=False)
class StopRequest:
    numbers: Collection[int]
    notify: Callable[[], None]
    # The name of the first signal that this process received, if any, and when on the monotonic clock.
    signal: str | None = None
    received_at: float = 0.0
    # What the script's own handler raised, other than an exit. It waits for the save.
    held: BaseException | None = None

    @property
    def pause(self) -> str | None:
        """Why the launcher asks for a stop, if it does. It waits for that as long as it takes."""
        return None if (link := current_link()) is None else link.pause


_listeners: list[StopRequest] = []


class _Listening:
    """The handler of a signal that some `StopRequest` listens for."""

    def __init__(self, number: int) -> None:
        self.earlier: Any = signal.getsignal(number)
        self._number = number
        self._in_place: Any = self
        signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not _note(number):  # The script has kept this handler beyond its block.
            if callable(self.earlier):
                self.earlier(number, frame)
            elif self.earlier == signal.SIG_DFL and self._is_in_place():
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if number == signal.SIGINT and self._is_in_place():
            # The kernel's own action, since a Python handler would wait for a blocked call to return.
            # In a notebook or at a prompt, that would take the whole session with it.
            self._in_place = signal.default_int_handler if is_interactive() else signal.SIG_DFL
            signal.signal(number, self._in_place)
        ours = isinstance(self.earlier, PlaceholderHandler) or self.earlier is signal.default_int_handler
        if callable(self.earlier) and not ours:
            self._call_earlier(frame)

    def give_back(self) -> None:
        """A handler that the script has installed since then stays."""
        if self._is_in_place():
            signal.signal(self._number, signal.SIG_DFL if self.earlier is None else self.earlier)

    def _is_in_place(self) -> bool:
        return bool(signal.getsignal(self._number) == self._in_place)

    def _call_earlier(self, frame: FrameType | None) -> None:
        try:
            self.earlier(self._number, frame)
        except BaseException as error:
            if not (listeners := _listeners_for(self._number)):
                raise
            for request in listeners if isinstance(error, Exception) else ():
                request.held = request.held or error


_handlers: dict[int, _Listening] = {}


def stop_signals(chosen: object) -> tuple[signal.Signals, ...]:
    """From one or several numbers or names, such as "SIGUSR2" or "USR2"."""
    found = set()
    for item in chosen if isinstance(chosen, Iterable) and not isinstance(chosen, str) else [chosen]:
        name = f"SIG{item.upper().removeprefix('SIG')}" if isinstance(item, str) else None
        known = (s for s in signal.Signals if s.name == name or (s == item and not isinstance(item, bool)))
        if (number := next(known, None)) in (None, signal.SIGKILL, signal.SIGSTOP):
            raise ValueError(
                f"signals lists {item!r}, which is no signal that a process can handle. Write, for example, "
                "signals=['SIGTERM', 'SIGUSR2'], or signals=[] for none."
            )
        found.add(signal.Signals(number or 0))
    return tuple(sorted(found))


@contextmanager
def stop_requests(numbers: Collection[int], notify: Callable[[], None]) -> Iterator[StopRequest]:
    """Inside the block, these signals are noted and `notify` is called. Blocks may overlap."""
    _listeners.append(request := StopRequest(numbers, notify))
    if (link := current_link()) is not None:
        link.listeners.append(notify)
        link.listen()
        if link.pause:
            notify()
    try:
        for number in set(numbers).difference(_handlers) if on_main_thread() else ():
            _handlers[number] = _Listening(number)
        yield request
    finally:
        _listeners.remove(request)
        if link is not None:
            link.listeners.remove(notify)
        for number in set(_handlers).difference(listened_for()) if on_main_thread() else ():
            _handlers.pop(number).give_back()


def listened_for() -> set[int]:
    return {number for request in _listeners for number in request.numbers}


def note_signals(numbers: Iterable[int]) -> None:
    """Note signals from another thread, since Python runs no handler while the main one is in native code."""
    for number in set(numbers).intersection(_handlers):
        if isinstance(signal.getsignal(number), _Listening):
            _note(number)


def is_interactive() -> bool:
    return hasattr(sys, "ps1")


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _listeners_for(number: int) -> list[StopRequest]:
    return [request for request in _listeners if number in request.numbers]


def _note(number: int) -> bool:
    listeners = _listeners_for(number)
    for request in listeners:
        if request.signal is None:
            request.received_at, request.signal = time.monotonic(), signal.Signals(number).name
        request.notify()
    return bool(listeners)


class _Forking(threading.local):
    """A fork gets SIGTERM's earlier handler back, or `terminate()` and `join()` on it would hang.

    Python forgets a signal that comes while a fork sets itself up, so the kernel holds it until then.
    """

    mask: Iterable[int] | None = None

    def before(self) -> None:
        if isinstance(signal.getsignal(signal.SIGTERM), _Listening | PlaceholderHandler):
            self.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def in_child(self) -> None:
        if self.mask is not None:
            handler = signal.getsignal(signal.SIGTERM)
            earlier = handler.earlier if isinstance(handler, _Listening) else None
            theirs = earlier is not None and not isinstance(earlier, PlaceholderHandler)
            signal.signal(signal.SIGTERM, earlier if theirs else signal.SIG_DFL)
        self.after()

    def after(self) -> None:
        if self.mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, self.mask)
            self.mask = None


_forking = _Forking()
os.register_at_fork(before=_forking.before, after_in_parent=_forking.after, after_in_child=_forking.in_child)
