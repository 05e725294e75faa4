"""Signals that ask a job to save and stop."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

# EX_TEMPFAIL in sysexits.h: run it again. 128 + N would look like a death by that signal.
STOPPED = 75
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Stopped(SystemExit):
    """Every process saved and exits, on request. It is no failure."""

    def __init__(self) -> None:
        super().__init__(STOPPED)


@dataclass
class StopRequest:
    # The name of the signal that this process received, if any.
    signal: str | None = None


_listeners: list[tuple[StopRequest, Callable[[], None]]] = []
_handlers_before = ExitStack()


@contextmanager
def stop_requests(notify: Callable[[], None]) -> Iterator[StopRequest]:
    """Inside the block, a stop signal is noted and `notify` is called. Blocks may overlap."""
    listener = StopRequest(), notify
    if not _listeners and threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if (before := signal.signal(number, _note)) is not None:
                _handlers_before.callback(signal.signal, number, before)
    _listeners.append(listener)
    try:
        yield listener[0]
    finally:
        _listeners[:] = [other for other in _listeners if other is not listener]
        if not _listeners:
            _handlers_before.close()


def _note(number: int, _: object) -> None:
    if number == signal.SIGINT:
        # The kernel's own action, since a Python handler would wait for a blocked call to return.
        # In a notebook or at a prompt, that would take the whole session with it.
        interactive = hasattr(sys, "ps1")
        signal.signal(signal.SIGINT, signal.default_int_handler if interactive else signal.SIG_DFL)
    for request, notify in _listeners:
        request.signal = signal.Signals(number).name
        notify()


def shield_worker(_: int = 0) -> None:
    """Keeps a loader worker alive for the last step, when a scheduler signals the whole job.

    Its parent can still end it with SIGTERM, and it leaves as soon as the parent is gone.
    """
    if (parent := multiprocessing.parent_process()) is None:
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_obey_only, args=(parent.pid,), daemon=True).start()
    # After the mask is set, so that this thread has it too.
    threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()


def _leave_with(parent: multiprocessing.process.BaseProcess) -> None:
    """torch looks only every 5 s, and never if a dataset hangs, while the parent's sockets stay open."""
    parent.join()
    os._exit(1)


def _obey_only(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)
