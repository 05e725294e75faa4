"""What follows when a training batch is used."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from samestep.loading.isolation import OTHER_THREAD
from samestep.loading.position import Trail
from samestep.runtime.promise import Promise


class Use(NamedTuple):
    """It leaves the loader out, so that a batch does not keep it alive."""

    promise: Promise
    trail: Trail
    step: int
    # The one that fetched the batch, if that borrowed the global generators.
    thread: int | None
    agree: Callable[[], None] | None
    # Why the resumed loop would not have this batch in an unbroken run. Only training on it does harm.
    fault: str | None

    def by_step(self) -> None:
        if self.fault is not None:
            self.promise.breach("epoch-loop", self.fault)
        if self.thread not in (None, threading.get_ident()):
            self.promise.note(*OTHER_THREAD)
        if self.agree is not None:
            self.agree()

    def by_script(self) -> None:
        self.trail.opened = max(self.trail.opened, self.step)
        if self.thread not in (None, threading.get_ident()):
            self.promise.note(*OTHER_THREAD)
            self.promise.flush()
