"""A job's log: progress from rank 0, and trouble from whichever rank has it."""

import logging
import sys
from collections.abc import MutableMapping
from typing import Any


class _UnlessConfigured(logging.Handler):
    """Python's own last resort would drop everything below a warning."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and not logging.getLogger("samestep").handlers:
            print(self.format(record), file=sys.stderr, flush=True)


_logger = logging.getLogger("samestep.run")
_logger.addHandler(_UnlessConfigured())
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


class RankLog(logging.LoggerAdapter[logging.Logger]):
    """Passes on everything from rank 0, and from other ranks only warnings and errors."""

    def __init__(self, rank: int) -> None:
        super().__init__(_logger)
        self._rank = rank

    def isEnabledFor(self, level: int) -> bool:
        return (self._rank == 0 or level >= logging.WARNING) and super().isEnabledFor(level)

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        return f"[rank {self._rank}] {msg}" if self._rank else msg, kwargs
