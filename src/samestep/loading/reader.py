"""From a feed's micro-batches to a `Batch`."""

import math
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from samestep.loading.batch import Batch, LocalBatch, MicroBatch
from samestep.loading.feed import Feed
from samestep.loading.feeds import Feeds
from samestep.loading.transfer import Transfer
from samestep.order.order import Position
from samestep.runtime.comm.shares import Bounds

# Steps that lose every sample point to a fault in the code, not in the data.
_MOST_LOST_IN_A_ROW = 1000


class BatchReader:
    """It has no position of its own, so training and evaluation share it."""

    def __init__(self, feeds: Feeds, *, pins: bool, skips: bool) -> None:
        self._feeds, self._job, self._skips = feeds, feeds.spec.job, skips
        self.identity = feeds.identity()
        if not feeds.training.can_move:
            self._job.shares.keep_even(feeds.spec.micro_batches)
        device = self._job.device
        self._transfer = None if device.type == "cpu" else Transfer(device, pin=pins)
        # The batch whose notes no Step may have told yet.
        self._noted: weakref.ref[LocalBatch] | None = None
        self._lost_in_a_row = 0

    def read(
        self, feed: Feed, position: Position, last_step: float, last_epoch: float, *, alone: bool = False
    ) -> tuple[Batch, Position]:
        """The batch at this position, and the position after it. With `alone`, it is no joint call."""
        if self._noted is not None and self._noted() is None:
            self.flush_notes()
        feeds, activity = self._feeds, self._job.activity
        started = time.perf_counter() - activity.seconds_waiting
        activity.phase = "loading"
        bounds = self._take_share(feed, position.step)
        with feeds.changes:
            feeds.changes.refresh(feed)
            fetched, planned, epoch, after = feed.load(position, last_step, last_epoch)
        parts = [part for part in fetched if part.count]
        size = self._count_kept(fetched, planned) if self._skips and not alone else planned
        activity.phase = "user code"
        activity.micro_batches += len(parts)
        activity.seconds_loading += time.perf_counter() - activity.seconds_waiting - started

        spec = feeds.spec
        local_batch = LocalBatch(
            parts,
            spec.micro_batches,
            self.identity,
            batch_size=spec.batch_size,
            skipped=planned - size,
            bounds=bounds,
            transfer=self._transfer,
        )
        for part in fetched:
            for cause, message in part.notes:
                self._job.promise.note(cause, message)
                self._noted = self._noted or weakref.ref(local_batch)
        infos = feeds.training_infos if feed is feeds.training else feeds.evaluation_infos
        return Batch(position.step, epoch, size, local_batch, infos.difficulties(position.step)), after

    def evaluation_batches(self) -> Iterator[Batch]:
        """Every sample once, in the same way each time."""
        return self._first_epoch(self._feeds.evaluation(), alone=False)

    def whole_batches(self) -> Iterator[Any]:
        """As a DataLoader gives them."""
        return (data for batch in self._first_epoch(self._feeds.whole(), alone=True) for data in batch)

    def flush_notes(self) -> None:
        """A Step tells them for all processes at once. This is for a loop that has none."""
        if self._noted is not None:
            self._noted = None
            self._job.promise.flush()

    def _take_share(self, feed: Feed, step: int) -> Bounds | None:
        """Another loader than the Step's may be paired with a batch that waits. Or it is evaluated on, with a
        joint call for each micro-batch, and so needs the even split. Either ends the moves.
        """
        shares, count = self._job.shares, self._feeds.spec.micro_batches
        if feed is not self._feeds.training or not feed.can_move:
            return None
        shares.readers.add((id(self), threading.get_ident()))
        if shares.trained == id(self.identity):
            shares.waiting = step, (bounds := shares.bounds(count))
        else:
            bounds = shares.waiting[1] if shares.waiting and torch.is_grad_enabled() else None
        feed.take(self._job.share_of(count, bounds := bounds if bounds and bounds[-1] == count else None))
        return bounds

    def _first_epoch(self, feed: Feed, *, alone: bool) -> Iterator[Batch]:
        position = Position()
        while position.epoch == 0:
            batch, position = self.read(feed, position, math.inf, 1, alone=alone)
            yield batch
        self.flush_notes()

    def _count_kept(self, parts: list[MicroBatch], planned: int) -> int:
        kept: int = sum(self._job.gather("counting skipped samples", sum(len(p.indices) for p in parts)))
        self._lost_in_a_row = 0 if kept else self._lost_in_a_row + planned
        if self._lost_in_a_row >= _MOST_LOST_IN_A_ROW:
            raise ValueError(
                f"{self._lost_in_a_row} samples in a row were skipped, so the fault is probably in the "
                "dataset's code. Remove on_error='skip' to see the error."
            )
        return kept
