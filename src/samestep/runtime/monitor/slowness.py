"""Notices that this process keeps the others waiting, by comparing it with the next rank."""

from samestep.runtime.monitor.status import Status

_WINDOW_SECONDS = 2.0
_WINDOW_STEPS = 3
_WINDOWS = 5
# Slow means this much longer a micro-batch, while the next rank waits for this much more of its time.
_RATIO = 1.25
_EXTRA_WAIT = 0.1
_REPEAT_SECONDS = 600
_CAUSES = (
    "data: give the Loader more num_workers, or check this host's storage",
    "compute: check this host for other load and for a throttled device",
    "the script's own code between steps, such as logging",
)


class _Pace:
    """How a process spent the time between two of its beats."""

    def __init__(self, start: Status, end: Status) -> None:
        changes = (after - before for before, after in zip(start.totals, end.totals, strict=True))
        self.seconds, loading, computing, waiting, micro_batches = changes
        self.steps = (end.step or 0) - (start.step or 0) if micro_batches and computing else 0
        self.wait_share = waiting / max(self.seconds, 1e-9)
        # For a micro-batch, since a process that holds more of them is not slow.
        parts = loading, computing, max(0, self.seconds - loading - computing - waiting)
        self.costs = [part / max(micro_batches, 1) for part in parts]


class Slowness:
    def __init__(self, host: str) -> None:
        self._host = host
        self._readings: list[tuple[Status, Status]] = []
        self._quiet_until = 0.0

    def observe(self, own: Status, other: Status) -> str | None:
        """A warning, once this process has been the slower for several windows in a row."""
        if not self._readings or not self._readings[-1][1].beat:
            self._readings = [(own, other)]
        mine, theirs = _Pace(self._readings[-1][0], own), _Pace(self._readings[-1][1], other)
        if mine.seconds < _WINDOW_SECONDS or min(abs(mine.steps), abs(theirs.steps)) < _WINDOW_STEPS:
            return None
        waited_for = theirs.wait_share > mine.wait_share + _EXTRA_WAIT
        slow = waited_for and sum(mine.costs) > _RATIO * sum(theirs.costs)
        self._readings = [*(self._readings[-_WINDOWS:] if slow else ()), (own, other)]
        if len(self._readings) <= _WINDOWS or own.totals[0] < self._quiet_until:
            return None
        self._quiet_until = own.totals[0] + _REPEAT_SECONDS
        mine, theirs = _Pace(self._readings[0][0], own), _Pace(self._readings[0][1], other)
        excess = [a - b for a, b in zip(mine.costs, theirs.costs, strict=True)]
        return (
            f"samestep: rank {own.rank} (host {self._host}) has been slow for {mine.steps} steps. A "
            f"micro-batch takes it {1000 * sum(mine.costs):.1f} ms, against {1000 * sum(theirs.costs):.1f} "
            f"ms on rank {other.rank}, which waits {theirs.wait_share:.0%} of the time. The cause is "
            f"{_CAUSES[excess.index(max(excess))]}."
        )
