"""One step's data, as this process sees it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samestep.loading.position import Bookmark
from samestep.order.permutation import Indices


class MicroBatch(NamedTuple):
    number: int
    # The samples that `data` was made from.
    indices: Indices
    data: Any
    # Its rows, if `collate_fn` or `post_process` dropped or repeated samples.
    rows: int | None = None
    # What making it showed to break the promise: causes, each with its message.
    notes: tuple[tuple[str, str], ...] = ()

    @property
    def count(self) -> int:  # type: ignore[override]
        """What a mean over this micro-batch is a mean of."""
        return len(self.indices) if self.rows is None else self.rows


@dataclass(slots=True, weakref_slot=True)
class LocalBatch:
    """This process's part of a batch, as samestep's own parts see it."""

    parts: list[MicroBatch]
    # Over all processes.
    micro_batches: int
    # What decides the loader's order. Processes compare it before they sum anything.
    identity: Mapping[str, object]
    # Each `Step` call on this batch takes the next random stream.
    uses: int = 0
    # Where the loader stood once it had given this batch. None in evaluation.
    after: Bookmark | None = None
    # The loader's, which a short batch falls below. None with a batch sampler.
    batch_size: int | None = None
    # The samples that could not be read, over all processes.
    skipped: int = 0
    # A joint call before each step on this batch. The first refuses processes that hold different data.
    agree: Callable[[], None] = lambda: None
    # Called when the script itself takes the micro-batches.
    on_open: Callable[[], None] = lambda: None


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
    _local_batch: LocalBatch = field(repr=False)
    difficulties: dict[str, int] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Any]:
        self._local_batch.on_open()
        return (part.data for part in self._local_batch.parts)

    def __len__(self) -> int:
        return len(self._local_batch.parts)


def local_batch_of(batch: Batch) -> LocalBatch:
    return batch._local_batch
