"""One step's data, as this process sees it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from samestep.loading.position import Bookmark
from samestep.loading.transfer import Loan, Transfer, pinned
from samestep.order.permutation import Indices
from samestep.runtime.comm.shares import Bounds


@dataclass(slots=True, eq=False)
class MicroBatch:
    number: int
    # The samples that `data` was made from.
    indices: Indices
    # On an accelerator only while its `LocalBatch` lends it.
    data: Any
    # Its rows, if `collate_fn` or `post_process` dropped or repeated samples.
    rows: int | None = None
    # What making it showed to break the promise: causes, each with its message.
    notes: tuple[tuple[str, str], ...] = ()

    @property
    def count(self) -> int:
        """What a mean over this micro-batch is a mean of."""
        return len(self.indices) if self.rows is None else self.rows

    def pin_memory(self) -> "MicroBatch":
        """DataLoader calls it, on a thread of its own."""
        return replace(self, data=pinned(self.data))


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
    # How the processes share the micro-batches, unless evenly.
    bounds: Bounds | None = None
    # None on the CPU.
    transfer: Transfer | None = None
    _loans: dict[MicroBatch, Loan] = field(default_factory=dict)
    _staying: set[MicroBatch] = field(default_factory=set)
    # The script may hold their data, and edit it at any time.
    _given: set[MicroBatch] = field(default_factory=set)

    def lend(self, part: MicroBatch, *, stays: bool = False) -> None:
        """Put its data on the device, in the place of the last one's. With `stays`, until `take_back`."""
        if self.transfer is None or part in self._given:
            return
        for other in self._loans.keys() - self._staying - {part}:
            other.data = self._loans.pop(other).returned()
        if part not in self._loans:
            self._loans[part] = loan = Loan(self.transfer, part.data)
            part.data = loan.data
        if stays:
            self._staying.add(part)

    def take_back(self) -> None:
        """Before another use of the batch, which must not depend on which micro-batch came last."""
        while self._loans:
            part, loan = self._loans.popitem()
            part.data = loan.returned()
        self._staying.clear()

    def give(self, part: MicroBatch) -> Any:
        """Its data, on the device for good."""
        if self.transfer is not None and part not in self._given:
            self._given.add(part)
            if self._loans.pop(part, None) is None:
                part.data = self.transfer(part.data)
        return part.data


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
        return map(self._local_batch.give, self._local_batch.parts)

    def __len__(self) -> int:
        return len(self._local_batch.parts)


def local_batch_of(batch: Batch) -> LocalBatch:
    return batch._local_batch
