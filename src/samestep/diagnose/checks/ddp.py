"""Finds code that talks across processes under `reduction="ddp"`, and sees only a part of the batch."""

from contextlib import AbstractContextManager

from samestep.loading.batch import MicroBatch, local_batch_of
from samestep.observers import Observer
from samestep.runtime.comm.collectives import noticing_collectives
from samestep.step.attempt import Attempt


class PartialBatch(Observer):
    """For one step, in which a round of passes does not span the batch."""

    def __init__(self, attempt: Attempt) -> None:
        self._context, self._batch = attempt.passes.setup.context, attempt.passes.batch
        if (name := attempt.passes.setup.statistics.synced()) is not None:
            self._tell(f"the SyncBatchNorm {name}")

    def around_pass(self, part: MicroBatch | None) -> AbstractContextManager[object]:
        return noticing_collectives(lambda place: self._tell(f"the collective {place}"))

    def _tell(self, what: str) -> None:
        processes, micro_batches = self._context.group.size, local_batch_of(self._batch).micro_batches
        self._context.promise.note(
            "ddp-partial-batch",
            f'Under reduction="ddp", {what} sees one micro-batch of each process: {processes} of '
            f"{micro_batches} here, or about {self._batch.size * processes // micro_batches} of the batch's "
            f"{self._batch.size} samples. Set micro_batches to the number of processes, or use "
            "samestep.BatchLoss, which sees the whole batch on any number.",
        )
