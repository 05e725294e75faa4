"""What this process is doing, kept cheaply so that another thread can report it."""

import mmap
import struct
from dataclasses import dataclass

_STEP = struct.Struct("<q")
_PHASE = struct.Struct("<24s")
MIRROR_BYTES = _STEP.size + _PHASE.size


@dataclass(slots=True)
class Activity:
    step: int | None = None
    # Such as: starting, loading, forward, backward, exchange, update, evaluate, saving, user code.
    phase: str = "starting"
    # The latest joint call and how many came before it. Healthy processes make the same calls.
    call: str = ""
    calls: int = 0
    # On the monotonic clock; None unless this process is waiting for others.
    waiting_since: float | None = None
    # Counts `maybe_save` calls, and the looks of a wait for a save, which has its own end.
    advances: int = 0
    # Totals since the start.
    micro_batches: int = 0
    seconds_loading: float = 0.0
    seconds_computing: float = 0.0
    seconds_waiting: float = 0.0


class MirroredActivity(Activity):
    """Keeps step and phase in shared memory, where a neighbour can read them after this process has died."""

    __slots__ = ("_mirror",)

    def __init__(self, mirror: mmap.mmap) -> None:
        self._mirror = mirror
        super().__init__()

    @property
    def step(self) -> int | None:
        return read_mirror(self._mirror)[0]

    @step.setter
    def step(self, step: int | None) -> None:
        _STEP.pack_into(self._mirror, 0, -1 if step is None else step)

    @property
    def phase(self) -> str:
        return read_mirror(self._mirror)[1]

    @phase.setter
    def phase(self, phase: str) -> None:
        _PHASE.pack_into(self._mirror, _STEP.size, phase.encode())


def read_mirror(mirror: mmap.mmap) -> tuple[int | None, str]:
    (step,), (phase,) = _STEP.unpack_from(mirror), _PHASE.unpack_from(mirror, _STEP.size)
    return None if step < 0 else step, phase.rstrip(b"\0").decode(errors="replace")
