"""Wakes a watching thread early: for the main thread, a socket that a death closes, or a signal."""

import os
import select
import signal
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from samestep.runtime.stop.signals import PlaceholderHandler, note_signals, on_main_thread

# The one that Python tells of signals.
_listening: "Wakeup | None" = None


class Wakeup:
    """Launchers answer a death with SIGTERM to the rest. `on_sigterm` puts that off for a report.

    A handler that the script or `Checkpoints` installs, earlier or later, takes precedence.
    """

    def __init__(self, on_sigterm: Callable[[], None] | None = None) -> None:
        global _listening
        self._inbox, self._outbox = socket.socketpair()
        self._outbox.setblocking(False)
        self._react, self._handler = on_sigterm, PlaceholderHandler(self._on_sigterm)
        self.terminated_at: float | None = None
        if not on_main_thread():
            return
        if on_sigterm is not None and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handler)
        elif on_sigterm is not None:
            return
        if _listening is None:
            # Python runs no handler while the main thread is inside the backend, but it writes here at once.
            earlier = signal.set_wakeup_fd(self._outbox.fileno(), warn_on_full_buffer=False)
            if earlier == -1:
                _listening = self
            else:
                signal.set_wakeup_fd(earlier)  # An event loop needs it more.

    def wake(self) -> None:
        with suppress(OSError):
            self._outbox.send(b"\0")

    def sleep(self, seconds: float, lines: Iterable[socket.socket | None]) -> None:
        with suppress(OSError, ValueError):  # Another thread has closed it.
            poll = select.poll()
            for line in (self._inbox, *lines):
                if line is not None:
                    poll.register(line, select.POLLIN)
            if self._inbox.fileno() in dict(poll.poll(1000 * seconds)):
                note_signals(signals := self._inbox.recv(4096))
                if signal.SIGTERM in signals and signal.getsignal(signal.SIGTERM) is self._handler:
                    self.terminated_at = self.terminated_at or time.monotonic()

    def uninstall(self) -> None:
        global _listening
        if on_main_thread() and signal.getsignal(signal.SIGTERM) is self._handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if on_main_thread() and _listening is self:
            _listening = None
            if (descriptor := signal.set_wakeup_fd(-1)) != self._outbox.fileno():
                signal.set_wakeup_fd(descriptor)

    def close(self) -> None:
        if _listening is not self:
            self._inbox.close()
            self._outbox.close()

    def _on_sigterm(self) -> None:
        self.terminated_at = self.terminated_at or time.monotonic()
        self.wake()
        if self._react is not None:
            self._react()


def _uninstall_in_fork() -> None:
    if _listening is not None:
        _listening.uninstall()


os.register_at_fork(after_in_child=_uninstall_in_fork)
