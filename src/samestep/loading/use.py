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
    "The micro-batches of the Step's batch have moved away from a slow process, and this batch's have not, "
    "so the two do not pair. Load it after the Step's and outside no_grad, or pass init(balance=False)."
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
    # As `shares` knows the loader, and the steps that had ended when it gave the batch.
    loader: int
    loaded_after: int

    def before_step(self) -> None:
        if self.fault is not None:
            self.promise.refuse("epoch-loop", self.fault)
        if self.thread not in (None, threading.get_ident()):
            self.promise.note(*OTHER_THREAD)
        self.agreement.check()

    def on_open(self) -> None:
        if (shares := self.shares).waiting and shares.trained != self.loader:
            shares.may_pair, theirs = True, shares.waiting[1]
            is_paired = shares.is_in_passes or (self.loaded_after == shares.steps and torch.is_grad_enabled())
            if is_paired and theirs and theirs[-1] == self.micro_batches and theirs != self.bounds:
                raise RuntimeError(_UNPAIRED)
        self.history.opened = max(self.history.opened, self.step)
        if self.thread not in (None, threading.get_ident()):
            self.promise.note(*OTHER_THREAD)
            self.promise.flush()
