"""What a process tells the others about itself, twice a second."""

import gc
import linecache
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

import torch
import torch.distributed as dist

from samestep.runtime.comm.activity import Activity

_FRAMES = 8
# Where a thread waits for autograd, and for the script's own collectives.
_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_C10D_FILE = dist.get_rank.__code__.co_filename
_OWN_FOLDER = f"{Path(__file__).parents[2]}/"
_PLUMBING = ("<frozen runpy>", "/multiprocessing/", "/nn/modules/module.py", "/distributed/c10d_logger.py")
# A longer gap between two samples means that this process, or the whole job, was frozen.
_FROZEN_SECONDS = 2.5

Frame = tuple[FrameType, int]

# A fork waits for it, or would start with the collector off.
_reading_frames = threading.Lock()
os.register_at_fork(
    before=_reading_frames.acquire,
    after_in_parent=_reading_frames.release,
    after_in_child=_reading_frames.release,
)


@dataclass
class Status:
    rank: int
    beat: int = 0
    step: int | None = None
    phase: str = "starting"
    call: str = ""
    calls: int = 0
    # "joint" in a call of ours, "own" in the script's own call of torch.distributed, or "".
    waiting: str = ""
    # Only from a process that has stopped making progress.
    stack: list[str] = field(default_factory=list)
    # For a process that has closed its run: "left", "exited" with a status other than 0, or "raised".
    ending: str = ""
    error: str = ""
    # Seconds alive, loading, computing and waiting, and the micro-batches loaded.
    totals: tuple[float, float, float, float, int] = (0, 0, 0, 0, 0)
    # The next rank's step and phase, where shared memory shows them.
    next_rank_at: tuple[int | None, str] | None = None


class Stopwatch:
    """Counts the time for which something stays the same, but not while the process is frozen."""

    def __init__(self) -> None:
        self._value: object = None
        self._seconds, self._read_at = 0.0, time.monotonic()

    def read(self, value: object = None) -> float:
        """Call it at least once a second."""
        now = time.monotonic()
        self._seconds += min(now - self._read_at, _FROZEN_SECONDS)
        self._read_at = now
        if value != self._value:
            self._value, self._seconds = value, 0.0
        return self._seconds


class StatusSampler:
    """Looks at the thread that built it, from another."""

    def __init__(self, rank: int, activity: Activity) -> None:
        self._rank, self._activity = rank, activity
        self._thread = threading.get_ident()
        self._beat = 0
        self._position: object = None
        self._sampled = self._progressed = self._own_call_since = self._thawed = time.monotonic()
        self._frozen_for = 0.0
        # Seconds in the present wait, and since the last sign of progress.
        self.waited = self.idle = 0.0

    @property
    def just_frozen_for(self) -> float:
        """How long this process was frozen, if that has only just ended."""
        return self._frozen_for if time.monotonic() - self._thawed < 10 else 0.0

    def sample(self) -> Status:
        activity, now = self._activity, time.monotonic()
        if now - self._sampled > _FROZEN_SECONDS:
            self._thawed, self._frozen_for = now, now - self._sampled
        self._sampled = now
        self._beat += 1
        position = activity.step, activity.phase, activity.call, activity.calls
        if position != self._position:
            self._position, self._progressed = position, now
        frame = frame_of(self._thread)
        waiting, since = self._waiting(frame, now)
        self.waited = now - max(since, self._thawed)
        self.idle = now - max(self._progressed, self._thawed)
        stack = format_stack(outwards(frame)) if self._progressed < now else []
        seconds = activity.seconds_loading, activity.seconds_computing, activity.seconds_waiting
        totals = now, *seconds, activity.micro_batches
        return Status(self._rank, self._beat, *position, waiting, stack, totals=totals)

    def _waiting(self, frame: FrameType | None, now: float) -> tuple[str, float]:
        if (since := self._activity.waiting_since) is not None:
            return "joint", since
        if frame and in_backend(frame):
            # A mark tells this call from the next. Holding on to the frame would keep its tensors alive.
            if frame.f_trace_lines:
                frame.f_trace_lines, self._own_call_since = False, now
            return "own", self._own_call_since
        if self._activity.phase == "exchange" and frame and is_ours(frame):
            return "joint", self._progressed  # NCCL waits on the device, and the host waits for that.
        return "", now


def frame_of(thread: int | None) -> FrameType | None:
    """Where another thread is or, while it waits for a third that communicates, where that one is.

    On an accelerator, backward and its hooks run on a thread of autograd's, which Python did not start.
    """
    frames = _frames()
    # This thread's own leads back to `frames`. That cycle would keep all their tensors until a collection.
    del frames[threading.get_ident()]
    frame = frames.pop(thread or 0, None)
    in_backward = frame is not None and frame.f_code is _BACKWARD
    if not in_backward and (frame is None or frame.f_code.co_filename != threading.__file__):
        return frame
    names = {each.ident: each.name for each in threading.enumerate()}
    for ident, other in frames.items():
        name = names.get(ident, "Dummy")
        if (in_backward and name.startswith("Dummy")) or (
            in_backend(other) and not name.startswith("samestep")
        ):
            return other
    return frame


def _frames() -> dict[int, FrameType]:
    # Python 3.11 may collect garbage in `_current_frames`, while it holds the lock on the list of threads. If
    # a finalizer then lets go of the GIL and a thread starts or ends, as gloo's and a loader's do, all hang.
    with _reading_frames:
        collects = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if collects:
                gc.enable()


def outwards(frame: FrameType | None) -> Iterable[Frame]:
    return () if frame is None else traceback.walk_stack(frame)


def stack_of(thread: int | None) -> list[str]:
    return format_stack(outwards(frame_of(thread)))


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OWN_FOLDER)


def in_backend(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_filename == _C10D_FILE


def format_stack(innermost_first: Iterable[Frame]) -> list[str]:
    """The innermost frames as a traceback lists them, without ours and torch's plumbing."""
    lines: list[str] = []
    shown = 0
    for frame, number in innermost_first:
        path = frame.f_code.co_filename
        if shown and (is_ours(frame) or any(part in path for part in _PLUMBING)):
            continue
        source = linecache.getline(path, number or 0).strip()[:160]
        place = f'File "{path}", line {number}, in {frame.f_code.co_name}'
        lines[:0] = [place, f"  {source}"] if source else [place]
        if (shown := shown + 1) == _FRAMES:
            break
    return lines


def describe_error(error: BaseException) -> tuple[str, list[str]]:
    """An exception's first line, and its stack."""
    message = str(error).strip().partition("\n")[0][:300]
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return f"{type(error).__name__}{': ' * bool(message)}{message}", format_stack(frames)
