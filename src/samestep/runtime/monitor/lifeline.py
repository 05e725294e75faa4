"""Idle connections that the kernel cuts when a process dies. A missed beat cannot tell that from a pause."""

import os
import signal
import socket
import sys
import weakref
from contextlib import suppress

from samestep.runtime.join import network

Address = tuple[str, int]

_anchors: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def open_anchor(host: str) -> socket.socket:
    """A port for lifelines to end at. It accepts nothing and reads nothing."""
    anchor = network.listen(host)
    _anchors.add(anchor)
    if sys.platform == "linux":
        import fcntl

        # A new connection wakes this process if it is stopped, so that it can end with its job.
        fcntl.fcntl(anchor, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(anchor, fcntl.F_SETSIG, signal.SIGCONT)
        fcntl.fcntl(anchor, fcntl.F_SETFL, fcntl.fcntl(anchor, fcntl.F_GETFL) | os.O_ASYNC)
    return anchor


class Lifeline:
    """Stays slack where a firewall forbids it, and never reports a death then."""

    def __init__(self, address: Address | None) -> None:
        self._address = address
        self._cut = False
        self.socket: socket.socket | None = None
        with suppress(OSError):
            self._tie()

    def is_cut(self) -> bool:
        if self.socket is not None:
            with suppress(ConnectionError, TimeoutError):
                try:
                    self.socket.recv(1)
                except BlockingIOError:
                    return False
            # A firewall may reset an idle connection, but only a dead process refuses a new one.
            try:
                self._tie()
            except OSError as error:
                self._cut = isinstance(error, ConnectionError)
        return self._cut

    def tug(self) -> None:
        """Wake the process at the other end."""
        with suppress(OSError):
            self._tie()

    def close(self) -> None:
        if self.socket is not None:
            self.socket.close()
            self.socket = None

    def _tie(self) -> None:
        self.close()
        if self._address is not None:
            self.socket = socket.create_connection(self._address, timeout=1)
            self.socket.setblocking(False)


def _drop_anchors() -> None:
    """Or a loader's worker would keep its dead parent's open."""
    for anchor in list(_anchors):
        anchor.close()


os.register_at_fork(after_in_child=_drop_anchors)
