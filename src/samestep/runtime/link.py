"""A process's line to its `samestep launch`, if that restarts it. It is a socket without a name."""

import json
import mmap
import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

VARIABLE = "SAMESTEP_LINK"
# Why the launcher asks for a stop at a step's end. Only the second needs the disk.
JOIN, SAVE = "a change of hosts", "the loss of hosts"
STEP = struct.Struct("q")
_LONGEST = 2**17
_REPORT_SECONDS = 0.05

Message = dict[str, Any]


class Round(NamedTuple):
    """One start of the job's processes."""

    job: str
    number: int
    # Other launchers may come and go.
    has_hosts: bool
    # What earlier rounds have left with `Link.note`.
    notes: dict[str, Any]
    pause: str | None
    # Of this process's launcher among the round's.
    place: int = 0


class Link:
    """
    Attributes:
        pause: Why the processes are to stop where they can go on, if they are.
        listeners: Called from another thread when that is asked for.
        step: The latest that has begun.
    """

    def __init__(self, line: socket.socket, start: Round) -> None:
        self._line, self.round, self.pause = line, start, start.pause
        self.listeners: list[Callable[[], None]] = []
        self.step: int | None = None
        self._reported_at, self._asking = 0.0, threading.Lock()
        self._answers: queue.SimpleQueue[tuple[Message, int | None]] = queue.SimpleQueue()
        self._reader: threading.Thread | None = None

    def tell(self, kind: str, file: int | None = None, **facts: Any) -> None:
        send(self._line, {"kind": kind, **facts}, file)

    def listen(self) -> None:
        """Not before it is needed, since a script may fork first."""
        if self._reader is None:
            self._reader = threading.Thread(target=self._read, name="samestep-link", daemon=True)
            self._reader.start()

    def ask(self, kind: str, **facts: Any) -> list[tuple[Message, int | None]]:
        """The answers, each with an open file if it has one."""
        self.listen()
        with self._asking:
            self.tell(kind, **facts)
            return list(iter(self._answers.get, ({"kind": "end"}, None)))

    def begin_step(self, step: int) -> None:
        if self.step is None:  # In shared memory, where the launcher finds it after a crash.
            os.write(file := os.memfd_create("samestep-step"), STEP.pack(step))
            self._counter = mmap.mmap(file, 0)
            self.tell("counter", file)
            os.close(file)
        self.step = step
        STEP.pack_into(self._counter, 0, step)
        if (now := time.monotonic()) > self._reported_at + _REPORT_SECONDS:
            self._reported_at = now
            self.tell("step", step=step)

    def note(self, key: str, value: Any) -> None:
        """For the rounds to come. Only rank 0's count."""
        self.tell("note", key=key, value=value)

    def _read(self) -> None:
        for message, file in messages(self._line):
            if message["kind"] != "pause":
                self._answers.put((message, file))
                continue
            self.pause = message["reason"]
            for listener in list(self.listeners):
                listener()


@cache
def current_link() -> Link | None:
    """None in any other process than one that the launcher has started."""
    descriptor, launcher, start = json.loads(os.environ.get(VARIABLE, "[0, 0, 0]"))
    if launcher != os.getppid() or not descriptor:
        return None
    os.set_inheritable(descriptor, False)
    return Link(socket.socket(fileno=descriptor), Round(*start))


def confirm_round() -> None:
    """Before a write that others may see. It never returns on a host that the job has gone on without."""
    if (link := current_link()) is not None and link.round.has_hosts:
        link.ask("confirm")


def send(line: socket.socket, message: Message, file: int | None = None) -> None:
    """If the other side has gone, its end is noticed in another way."""
    with suppress(OSError):
        socket.send_fds(line, [json.dumps(message).encode()], [] if file is None else [file])


def messages(line: socket.socket) -> Iterator[tuple[Message, int | None]]:
    """Until the line is closed."""
    with suppress(OSError):
        while (received := socket.recv_fds(line, _LONGEST, 1))[0]:
            for file in received[1]:
                os.set_inheritable(file, False)
            yield json.loads(received[0]), next(iter(received[1]), None)


os.register_at_fork(after_in_child=current_link.cache_clear)
