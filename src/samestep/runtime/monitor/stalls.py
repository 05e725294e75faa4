"""Reports a process that makes no progress while none waits for it. That may be meant, so it goes on."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from samestep.runtime.comm.group import Group
from samestep.runtime.log import RankLog
from samestep.runtime.monitor.blame import Diagnoses, text_of
from samestep.runtime.monitor.status import (
    Status,
    Stopwatch,
    frame_of,
    in_backend,
    is_ours,
    outwards,
    stack_of,
)
from samestep.runtime.stop import signals

_LOOK_SECONDS = 0.5
# Where other processes wait for this one, their verdict comes first.
_VERDICT_SECONDS = 4.0


class MainThread:
    """Follows the thread that built it, from another."""

    def __init__(self, group: Group) -> None:
        self._group, self._thread = group, threading.get_ident()
        self._still = Stopwatch()

    def still_for(self) -> float:
        """Seconds without progress. Call it about twice a second."""
        now = self._group.activity
        return self._still.read((now.step, now.phase, now.calls, now.micro_batches, now.advances))

    def waits_for_others(self) -> bool:
        return self._group.activity.waiting_since is not None or in_backend(frame_of(self._thread))

    def is_in_samestep(self) -> bool:
        return any(is_ours(frame) for frame, _ in outwards(frame_of(self._thread)))

    def status(self) -> Status:
        activity, stack = self._group.activity, stack_of(self._thread)
        return Status(self._group.rank, step=activity.step, phase=activity.phase, stack=stack)


@contextmanager
def watching_for_standstill(group: Group) -> Iterator[None]:
    main, diagnoses = MainThread(group), Diagnoses(group.members)
    limit = min(group.warn_after, group.timeout + _VERDICT_SECONDS * (group.size > 1))
    # By phase. A pause that comes in every step is reported once.
    limits: dict[str, float] = {}

    def look() -> None:
        seconds, phase = main.still_for(), group.activity.phase
        if seconds < limits.get(phase, limit) or main.waits_for_others():
            return
        # Before and after its loop, and at a prompt, a script may do what it likes.
        in_loop = phase not in ("starting", "user code") or signals.listened_for()
        if main.is_in_samestep() or (in_loop and not signals.is_interactive()):
            limits[phase] = 4 * seconds
            lines = diagnoses.standstill(main.status(), seconds).lines
            closing = "It goes on, since this may be meant. init(warn_after=...) sets when this is said."
            RankLog(0).warning("%s", text_of([*lines, closing]).rstrip())

    with repeating("samestep-standstill", look):
        yield


@contextmanager
def repeating(name: str, look: Callable[[], None]) -> Iterator[None]:
    """Calls `look` in another thread twice a second, for the length of the block."""
    over = threading.Event()

    def run() -> None:
        while not over.wait(_LOOK_SECONDS):
            look()

    threading.Thread(target=run, name=name, daemon=True).start()
    try:
        yield
    finally:
        over.set()
