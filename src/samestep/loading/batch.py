"""One step's data, as this process sees it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samestep.order.permutation import Indices


class MicroBatch(NamedTuple):
    number: int
    # The samples that `data` holds.
    indices: Indices
    data: Any


@dataclass(slots=True)
class Portion:
    """This process's part of a batch, as samestep's own parts see it."""

    parts: list[MicroBatch]
    # Over all processes.
    micro_batches: int
    # What decides the loader's order. Processes compare it before they sum anything.
    identity: Mapping[str, object]
    # Each `Step` call on this batch takes the next random stream.
    uses: int = 0


@dataclass
class Batch:
    """Iterates over this process's non-empty micro-batches, which are on the device.

    Attributes:
        step: Counts from 0 across epochs.
        epoch: Counts from 0.
        size: The step's samples over all processes.
        difficulties: The curriculum's at this step, by metric.
    """

    step: int
    epoch: int
    size: int
    _portion: Portion = field(repr=False)
    difficulties: dict[str, int] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Any]:
        return (part.data for part in self._portion.parts)

    def __len__(self) -> int:
        return len(self._portion.parts)


def portion_of(batch: Batch) -> Portion:
    return batch._portion
