"""The checks that wait until a training batch is used, since only looking at one does no harm."""

import threading
from typing import NamedTuple

from samestep.loading.agreement import Agreement
from samestep.loading.isolation import OTHER_THREAD
from samestep.loading.position import LoaderHistory
from samestep.runtime.promise import Promise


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

    def before_step(self) -> None:
        if self.fault is not None:
            self.promise.refuse("epoch-loop", self.fault)
        if self.thread not in (None, threading.get_ident()):
            self.promise.note(*OTHER_THREAD)
        self.agreement.check()

    def on_open(self) -> None:
        self.history.opened = max(self.history.opened, self.step)
        if self.thread not in (None, threading.get_ident()):
            self.promise.note(*OTHER_THREAD)
            self.promise.flush()
