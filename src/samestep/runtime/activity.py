"""What this process is doing, kept cheaply so that another thread can report it."""

from dataclasses import dataclass


@dataclass(slots=True)
class Activity:
    step: int | None = None
    # One of: starting, loading, forward, backward, exchange, update, evaluate, user code.
    phase: str = "starting"
    # The latest joint call and how many came before it. Healthy processes make the same calls.
    call: str = ""
    calls: int = 0
    # On the monotonic clock; None unless this process is waiting for others.
    waiting_since: float | None = None
    # Totals since the start.
    seconds_loading: float = 0.0
    seconds_computing: float = 0.0
    seconds_waiting: float = 0.0
