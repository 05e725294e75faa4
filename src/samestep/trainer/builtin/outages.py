"""Keeps a log or a tracker that fails from ending the run, whose work since the last save would be lost."""

import math
import time
from types import TracebackType

from samestep.runtime.log import RankLog
from samestep.urls import scrubbed

_QUIET_SECONDS = 600


class Outages:
    """An error in its `with` block is logged, at most every ten minutes, and goes no further."""

    def __init__(self, hook: object) -> None:
        self._name, self._told_at = type(hook).__name__, -math.inf

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if isinstance(error, Exception):
            self.tell(error)
        return isinstance(error, Exception)

    def tell(self, error: Exception) -> None:
        if time.monotonic() - self._told_at > _QUIET_SECONDS:
            self._told_at = time.monotonic()
            reason = f"{type(error).__name__}: {scrubbed(error)}"
            RankLog(0).warning("samestep: %s cannot log (%s). Training goes on.", self._name, reason)
