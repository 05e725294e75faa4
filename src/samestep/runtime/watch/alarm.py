"""Wakes the heartbeat's thread early: for the main thread, a cut lifeline or SIGTERM."""

import ctypes
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

_installed: "Alarm | None" = None


class Alarm:
    """Launchers answer a death with SIGTERM to the rest. That is put off just long enough for a report.

    A handler that the script or `Checkpoints` installs, earlier or later, takes precedence.
    """

    def __init__(self, on_sigterm: Callable[[], None]) -> None:
        global _installed
        self._inbox, self._outbox = socket.socketpair()
        self._outbox.setblocking(False)
        self._react = on_sigterm
        self._earlier_wakeup = -1
        self.terminated_at: float | None = None
        if _on_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            _installed = self
            signal.signal(signal.SIGTERM, self._on_sigterm)
            # Python runs no handler while the main thread is inside the backend, but it writes here at once.
            self._earlier_wakeup = signal.set_wakeup_fd(self._outbox.fileno(), warn_on_full_buffer=False)
            if self._earlier_wakeup != -1:
                signal.set_wakeup_fd(self._earlier_wakeup)  # An event loop needs it more.

    def ring(self) -> None:
        with suppress(OSError):
            self._outbox.send(b"\0")

    def sleep(self, seconds: float, lines: Iterable[socket.socket | None]) -> None:
        poll = select.poll()
        for line in (self._inbox, *lines):
            if line is not None:
                poll.register(line, select.POLLIN)
        if self._inbox.fileno() in dict(poll.poll(1000 * seconds)):
            signals = self._inbox.recv(4096)
            if signal.SIGTERM in signals and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
                self.terminated_at = self.terminated_at or time.monotonic()

    def uninstall(self) -> None:
        global _installed
        if _installed is self and _on_main_thread():
            _installed = None
            if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if (wakeup := signal.set_wakeup_fd(-1)) != self._outbox.fileno():
                signal.set_wakeup_fd(wakeup)

    def close(self) -> None:
        if _installed is not self:
            self._inbox.close()
            self._outbox.close()

    def _on_sigterm(self, number: int, frame: object) -> None:
        self.terminated_at = self.terminated_at or time.monotonic()
        self.ring()
        self._react()


def die_of_sigterm() -> None:
    """As the process would have without us. `signal.signal` works on the main thread only."""
    ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_DFL))
    os.kill(os.getpid(), signal.SIGTERM)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _uninstall_in_fork() -> None:
    if _installed is not None:
        _installed.uninstall()


os.register_at_fork(after_in_child=_uninstall_in_fork)
