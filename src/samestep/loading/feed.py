"""What a `Loader` asks of the part that reads its dataset."""

from typing import NamedTuple, Protocol

from samestep.loading.batch import MicroBatch


class Position(NamedTuple):
    step: int = 0
    epoch: int = 0
    # The step at which that epoch began, and the samples that earlier epochs held.
    epoch_step: int = 0
    epoch_samples: int = 0


class Delivery(NamedTuple):
    # This process's, still on the host.
    parts: list[MicroBatch]
    # Over all processes, before any is skipped.
    size: int
    epoch: int
    # It travels with the batch, so that prefetch never shows in a saved state.
    after: Position


class Feed(Protocol):
    def load(self, position: Position, until: float) -> Delivery:
        """The step at this position. The loop that asks will stop before step `until`."""
