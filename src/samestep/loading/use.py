"""The checks that wait until a training batch is used, since only looking at one does no harm."""

import threading
from typing import NamedTuple

import torch

from samestep.loading.agreement import Agreement
from samestep.loading.isolation import OTHER_THREAD
from samestep.loading.position import LoaderHistory
from samestep.runtime.comm.shares import Bounds, Shares
from samestep.runtime.promise import Promise

_UNPAIRED = (
    "This batch was loaded before the one that the Step is to take, whose micro-batches have moved away "
    "from a slow process, so the two do not pair. Take the Step's batch first, or pass init(balance=False)."
)


class UseChecks(NamedTuple):
    """It leaves the loader out, so that a batch does not keep it alive."""

    promise: Promise
    history: LoaderHistory
    step: int
    # The one that fetched the batch, if that borrowed the global generators.
    thread: int | None
    agreement: Agreement
    # Why the resumed loop would not have this batch in an unbroken run.
    fault: str | None
    shares: Shares
    # How the processes share the batch.
    bounds: Bounds | None
    micro_batches: int

    def before_step(self) -> None:
        if self.fault is not None:
            self.promise.refuse("epoch-loop", self.fault)
        if self.thread not in (None, threading.get_ident()):
            self.promise.note(*OTHER_THREAD)
        self.agreement.check()

    def on_open(self) -> None:
        if (
            (waiting := self.shares.waiting)
            and waiting[1]
            and not self.bounds
            and torch.is_grad_enabled()
            and waiting[1][-1] == self.micro_batches
        ):
            raise RuntimeError(_UNPAIRED)
        self.history.opened = max(self.history.opened, self.step)
        if self.thread not in (None, threading.get_ident()):
            self.promise.note(*OTHER_THREAD)
            self.promise.flush()
