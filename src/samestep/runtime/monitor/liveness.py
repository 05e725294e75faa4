"""Idle connections that the kernel cuts when a process dies. A missed beat cannot tell that from a pause."""

import os
import signal
import socket
import sys
import weakref
from contextlib import suppress

from samestep.runtime.join import network

Address = tuple[str, int]

_ports: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def open_liveness_port(host: str) -> socket.socket:
    """For other processes to connect to. It accepts nothing and reads nothing."""
    port = network.listen(host)
    _ports.add(port)
    if sys.platform == "linux":
        import fcntl

        # A new connection wakes this process if it is stopped, so that it can end with its job.
        fcntl.fcntl(port, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(port, fcntl.F_SETSIG, signal.SIGCONT)
        fcntl.fcntl(port, fcntl.F_SETFL, fcntl.fcntl(port, fcntl.F_GETFL) | os.O_ASYNC)
    return port


class LivenessSocket:
    """Where a firewall forbids the connection, it never reports a death."""

    def __init__(self, address: Address | None) -> None:
        self._address = address
        self._cut = False
        self.socket: socket.socket | None = None
        with suppress(OSError):
            self._connect()

    def is_cut(self) -> bool:
        if self.socket is not None:
            with suppress(ConnectionError, TimeoutError):
                try:
                    self.socket.recv(1)
                except BlockingIOError:
                    return False
            # A firewall may reset an idle connection, but only a dead process refuses a new one.
            try:
                self._connect()
            except OSError as error:
                self._cut = isinstance(error, ConnectionError)
        return self._cut

    def wake_peer(self) -> None:
        """Wake the process at the other end."""
        with suppress(OSError):
            self._connect()

    def close(self) -> None:
        if self.socket is not None:
            self.socket.close()
            self.socket = None

    def _connect(self) -> None:
        self.close()
        if self._address is not None:
            self.socket = socket.create_connection(self._address, timeout=1)
            self.socket.setblocking(False)


def _close_ports() -> None:
    """Or a loader's worker would keep its dead parent's open."""
    for port in list(_ports):
        port.close()


os.register_at_fork(after_in_child=_close_ports)
