"""How fast a loop takes samples, and how long it waits for them."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Throughput:
    """Totals over a loader's training loops. Subtract an earlier reading to measure the steps between.

    Attributes:
        samples: Delivered over all processes.
        seconds: Spent in the loops, their bodies included.
        waiting: The seconds of those in which this process waited for a batch.
    """

    samples: int = 0
    seconds: float = 0.0
    waiting: float = 0.0

    @property
    def samples_per_second(self) -> float:
        """Over all processes."""
        return self.samples / self.seconds if self.seconds else 0.0

    @property
    def wait_share(self) -> float:
        """The share of the time spent waiting for data, from 0 to 1."""
        return self.waiting / self.seconds if self.seconds else 0.0

    def __sub__(self, earlier: "Throughput") -> "Throughput":
        return Throughput(
            self.samples - earlier.samples, self.seconds - earlier.seconds, self.waiting - earlier.waiting
        )

    def __str__(self) -> str:
        return f"{self.samples_per_second:,.1f} samples/s, {self.wait_share:.0%} waiting for data"


class Meter:
    """A clock that runs while a loop over the loader is open."""

    def __init__(self) -> None:
        self._now = time.perf_counter  # A loop left open closes at exit, when modules are already gone.
        self.samples, self.waiting = 0, 0.0
        self._seconds, self._since, self._loops = 0.0, 0.0, 0

    def __enter__(self) -> None:
        self._count(+1)

    def __exit__(self, *_: object) -> None:
        self._count(-1)

    def read(self) -> Throughput:
        self._count(0)
        return Throughput(self.samples, self._seconds, self.waiting)

    def _count(self, opened: int) -> None:
        now = self._now()
        if self._loops:
            self._seconds += now - self._since
        self._since, self._loops = now, self._loops + opened
