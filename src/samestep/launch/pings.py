"""Whether other launchers answer over the network. A frozen one's kernel still takes the call."""

import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from samestep.launch.records import Host
from samestep.runtime.join import network
from samestep.runtime.monitor.status import Stopwatch

_EVERY_SECONDS = 0.25
_ANSWER_SECONDS = 1.0


def answer_pings(address: str, name: str) -> int:
    """From now on. Returns the port."""
    listener = network.listen(address)

    def serve() -> None:
        while True:
            with suppress(OSError), listener.accept()[0] as connection:
                connection.sendall(name.encode())

    threading.Thread(target=serve, name="samestep-pings", daemon=True).start()
    return int(listener.getsockname()[1])


class Ping:
    """Of one host, until it is closed.

    Attributes:
        has_ended: Its kernel says that nothing listens there, or another launcher does.
    """

    def __init__(self, host: Host) -> None:
        self._host, self._closed, self._silence = host, threading.Event(), Stopwatch()
        self.answers, self.has_ended = 0, False
        threading.Thread(target=self._run, name="samestep-ping", daemon=True).start()

    def silent_for(self) -> float:
        return self._silence.read(self.answers)

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                with socket.create_connection((self._host.address, self._host.port), _ANSWER_SECONDS) as line:
                    heard = line.recv(64).decode(errors="replace")
                self.answers += heard == self._host.id
                self.has_ended = heard not in ("", self._host.id)
            except OSError as error:
                self.has_ended = isinstance(error, ConnectionRefusedError)
            time.sleep(_EVERY_SECONDS)


class Pings:
    def __init__(self) -> None:
        self._pings: dict[str, Ping] = {}

    def __getitem__(self, host: Host) -> Ping:
        if host.id not in self._pings:
            self._pings[host.id] = Ping(host)
        return self._pings[host.id]

    def keep(self, hosts: Iterable[Host]) -> None:
        for name in self._pings.keys() - {host.id for host in hosts}:
            self._pings.pop(name).close()
