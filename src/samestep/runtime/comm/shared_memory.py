"""Memory that the processes of one Linux host share, and a barrier inside it."""

import ctypes
import mmap
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

FOLDER = "/dev/shm"
# Above sizeof(sem_t) everywhere, and a cache line of its own.
_SEMAPHORE_BYTES = 128
_SPIN_SECONDS = 0.002
_NAP_SECONDS = 0.1

AVAILABLE = sys.platform == "linux"


@dataclass(frozen=True)
class Ticket:
    """Lets another process of the host open a region while its creator holds the descriptor."""

    pid: int
    descriptor: int
    inode: int
    size: int


def create(size: int) -> Ticket:
    """Reserve a region, or raise OSError. The caller closes the descriptor once all have attached."""
    if sys.platform != "linux":
        raise OSError("shared memory needs Linux")
    # The file never has a name, so not even SIGKILL can leave it behind.
    descriptor = os.open(FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
    try:
        # Reserved now, since touching a page that a full tmpfs cannot supply is a SIGBUS.
        os.posix_fallocate(descriptor, 0, size)
    except OSError:
        os.close(descriptor)
        raise
    return Ticket(os.getpid(), descriptor, os.fstat(descriptor).st_ino, size)


def attach(ticket: Ticket) -> mmap.mmap:
    path = f"/proc/{ticket.pid}/fd/{ticket.descriptor}"
    if os.stat(path).st_ino != ticket.inode:
        raise OSError(f"{path} belongs to another process")
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), ticket.size)


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


class Barrier:
    """A dissemination barrier on POSIX semaphores.

    POSIX makes `sem_post` and `sem_wait` synchronise memory, so what a process wrote before the barrier
    is visible after it on weakly ordered processors (Arm) too. Polling a plain flag would not be.
    """

    def __init__(self, region: mmap.mmap, member: int, members: int, *, spin: bool) -> None:
        """Every member constructs this before any of them waits."""
        self._region = region
        self._libc = ctypes.CDLL(None)
        self._spin_seconds = _SPIN_SECONDS if spin else 0.0
        start = ctypes.addressof(ctypes.c_char.from_buffer(region))
        rounds = (members - 1).bit_length()

        def semaphore(owner: int, turn: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(start + (owner * rounds + turn) * _SEMAPHORE_BYTES)

        self._rounds = [
            (semaphore((member + 2**turn) % members, turn), semaphore(member, turn)) for turn in range(rounds)
        ]
        for _, own in self._rounds:
            if self._libc.sem_init(own, 1, 0):
                raise OSError("this system has no semaphores between processes")

    @staticmethod
    def size(members: int) -> int:
        """The bytes that it takes at the start of its region."""
        return members * (members - 1).bit_length() * _SEMAPHORE_BYTES

    def wait(self, check: Callable[[], None]) -> None:
        """Return when every member has arrived. `check` runs between naps, and raises to give up."""
        for partner, own in self._rounds:
            self._libc.sem_post(partner)
            if not self._spin(own):
                while not self._nap(own):
                    check()

    def _spin(self, semaphore: ctypes.c_void_p) -> bool:
        """Waking from a nap costs a small model a tenth of its step, so a spare core polls first."""
        deadline = time.perf_counter() + self._spin_seconds
        while self._libc.sem_trywait(semaphore):
            if time.perf_counter() >= deadline:
                return False
            os.sched_yield()
        return True

    def _nap(self, semaphore: ctypes.c_void_p) -> bool:
        deadline = _Timespec(*divmod(time.time_ns() + int(_NAP_SECONDS * 1e9), 10**9))
        return not self._libc.sem_timedwait(semaphore, ctypes.byref(deadline))
