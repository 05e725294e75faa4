"""What a `Loader` asks of the part that reads its dataset."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from samestep.loading.batch import MicroBatch
from samestep.order.order import Position


class Delivery(NamedTuple):
    # This process's, still on the host.
    parts: list[MicroBatch]
    # Over all processes, before any is skipped.
    size: int
    epoch: int
    # It travels with the batch, so that prefetch never shows in a saved state.
    after: Position


# A micro-batch to fetch again, in values that a checkpoint can hold.
Probe = Mapping[str, Any]


class Feed(Protocol):
    """A stream cannot be read at will, so it keeps the defaults and has no probes.

    Attributes:
        can_move: Whether it can `take` another share of the micro-batches.
    """

    can_move: bool = False

    def take(self, own: range) -> None:
        """From the next `load` on."""
        return

    def load(self, position: Position, last_step: float, last_epoch: float) -> Delivery:
        """The step at this position. The loop that asks will stop before `last_step` or `last_epoch`."""

    def steps_per_epoch(self) -> int | None:
        """None if only reading an epoch would tell."""

    def save(self, position: Position) -> dict[str, Any]:
        """What `restore` needs on any number of processes. It may be a joint call."""

    def restore(self, state: Mapping[str, Any]) -> Position: ...

    def refresh(self) -> None:
        """The script has changed its data code, so workers and what they fetched ahead are out of date."""

    def first_probe(self, position: Position) -> Probe | None:
        """Micro-batch 0 of the step at this position."""
        return None

    def latest_probe(self) -> Probe | None:
        """A micro-batch of the step last loaded."""
        return None

    def probe(self, *probes: Probe) -> str:
        """A digest of these micro-batches, as the data code makes them now."""
        return ""
