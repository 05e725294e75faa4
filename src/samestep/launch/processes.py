"""Starts and ends this host's processes, and hears from them."""

import ctypes
import json
import mmap
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from samestep.launchers.placement import LaunchError
from samestep.runtime import link
from samestep.runtime.link import Message, Round
from samestep.runtime.monitor.status import Stopwatch
from samestep.runtime.stop.die_with_parent import dying_with_parent

_PR_SET_CHILD_SUBREAPER = 36


@dataclass(eq=False)
class Process:
    pid: int
    line: socket.socket | None = None
    # Negative for a signal.
    code: int | None = None
    counter: mmap.mmap | None = None
    _frozen: Stopwatch = field(default_factory=Stopwatch)

    @property
    def step(self) -> int | None:
        """The latest that it has begun."""
        return None if self.counter is None else int(link.STEP.unpack_from(self.counter)[0])

    def send_signal(self, number: int, *, with_children: bool = False) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if self.code is None:
                os.kill(self.pid, number)
            if with_children:
                os.killpg(self.pid, number)

    def tell(self, message: Message, file: int | None = None) -> None:
        if self.line is not None:
            link.send(self.line, message, file)

    def frozen_for(self) -> float:
        """As by SIGSTOP. A debugger's stop is another state."""
        with suppress(psutil.Error):
            is_frozen = self.code is None and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
            return self._frozen.read(is_frozen) * is_frozen
        return 0.0


class Processes:
    """With `restarts`, on Linux, they are forks of a standby and have a line to the launcher.

    Attributes:
        running: The round's, by local rank.
    """

    def __init__(self, command: Sequence[str], *, restarts: bool) -> None:
        self._command, self.are_linked = command, restarts and sys.platform == "linux"
        self.running: list[Process] = []
        self._standby: Process | None = None
        self._is_ready = not self.are_linked
        if self.are_linked:
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            self._start_standby()

    @property
    def is_ready(self) -> bool:
        """Whether the next round's can start at once."""
        if (standby := self._standby) is not None:
            self.reap()
            if standby.code is not None and not self._is_ready and standby.code > 0:
                raise LaunchError(f"The script's imports have ended a process, with status {standby.code}.")
            if standby.code is not None:
                self._start_standby()
            elif not self._is_ready:
                self._is_ready = any(True for _ in _heard([standby], 0))
        return self._is_ready

    def start(self, variables: Sequence[Mapping[str, str]], start: Round) -> None:
        self.running = []
        for own in variables:
            if self._standby is None:
                self.running.append(Process(_spawn(["-u", "--", *self._command], {**os.environ, **own})))
                continue
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                while (pid := self._fork({**own, link.VARIABLE: [os.getpid(), start]}, theirs)) is None:
                    time.sleep(0.05)  # The standby has just been killed.
            self.running.append(Process(pid, ours))

    def heard(self, seconds: float) -> Iterator[tuple[Process, Message, int | None]]:
        """What they have sent. It waits so long for the first, or until one ends."""
        is_ending = any(each.line is None and each.code is None for each in self.running)
        return _heard(self.running, seconds / 10 if is_ending else seconds)

    def reap(self) -> None:
        """The processes, and whatever orphans of theirs have come to us."""
        known = {each.pid: each for each in (*self.running, self._standby) if each is not None}
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in known:
                    known[ended[0]].code = os.waitstatus_to_exitcode(ended[1])

    def send_signal(self, number: int, *, with_children: bool = False) -> None:
        for process in self.running:
            process.send_signal(number, with_children=with_children)

    def close(self) -> None:
        if self._standby is not None:
            self._standby.send_signal(signal.SIGKILL)

    def _fork(self, variables: Mapping[str, object], line: socket.socket) -> int | None:
        if not self.is_ready or self._standby is None or self._standby.line is None:
            return None
        self._standby.tell({"kind": "start", "variables": variables}, line.fileno())
        return next((int(message["pid"]) for message, _ in link.messages(self._standby.line)), None)

    def _start_standby(self) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            theirs.set_inheritable(True)
            arguments = [str(theirs.fileno()), str(os.getpid()), json.dumps([]), *self._command]
            # Or a library that only asks whether there is a GPU would start CUDA.
            variables = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **os.environ}
            pid = _spawn(["-u", "-P", "-m", "samestep.launch.standby", *arguments], variables)
        self._standby, self._is_ready = Process(pid, ours), False


def _spawn(arguments: Sequence[str], variables: Mapping[str, str]) -> int:
    """In a session of its own, so that Ctrl-C comes only through the launcher."""
    command = dying_with_parent(sys.executable, *arguments)
    defaults = (signal.SIGPIPE, signal.SIGXFSZ)  # Which Python ignores.
    return os.posix_spawn(command[0], command, variables, setsid=True, setsigdef=defaults)


def _heard(processes: Sequence[Process], seconds: float) -> Iterator[tuple[Process, Message, int | None]]:
    lines = {each.line.fileno(): each for each in processes if each.line is not None}
    poll = select.poll()
    for descriptor in lines:
        poll.register(descriptor, select.POLLIN)
    while events := poll.poll(1000 * seconds):
        seconds = 0
        for descriptor, _ in events:
            process = lines[descriptor]
            assert process.line is not None
            if (received := next(link.messages(process.line), None)) is not None:
                yield process, *received
                continue
            poll.unregister(descriptor)
            process.line.close()
            process.line = None
