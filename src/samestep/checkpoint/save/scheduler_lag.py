"""Keeps `maybe_save` from saving before the loop has stepped its scheduler, which a resume would skip."""

from collections.abc import Iterable, Mapping
from typing import Any

from samestep.loading.batch import Batch, local_batch_of
from samestep.loading.loader import Loader, epoch_loop_of, history_of
from samestep.runtime.promise import Promise


class SchedulerLag:
    def __init__(self, schedulers: Mapping[str, Any], loaders: Iterable[Loader]) -> None:
        """`schedulers` has those that no `Step` advances."""
        self._loaders = list(loaders)
        self._schedulers = schedulers
        self._as_opened = self._counts()
        # Those that the loop steps before an update. A resumed loop does that too.
        self._leading: set[str] | None = None
        self._at_maybe_save: dict[str, object] | None = None
        self._late: set[str] = set()
        self._epoch: int | None = None
        self._at_epoch_start: dict[str, object] = {}
        self._ends_epoch = self._waited = False

    def before_step(self, batch: Batch, promise: Promise) -> None:
        if not self._schedulers:
            return
        now = self._counts()
        if self._leading is None:
            self._leading = _moved(self._as_opened, now)
        if self._at_maybe_save is not None:
            late, self._at_maybe_save = _moved(self._at_maybe_save, now) - self._leading, None
            if always := late & self._late:
                promise.refuse(
                    "lost-state",
                    f"The loop steps its {min(always)} after maybe_save(), so a resumed run would miss one "
                    "of those steps. Call maybe_save() last in the loop's body.",
                )
            self._late = late
        if batch.epoch != self._epoch:
            self._epoch, self._at_epoch_start = batch.epoch, now
        after = local_batch_of(batch).after
        self._ends_epoch = after is not None and after.position.epoch > batch.epoch

    def must_wait(self) -> bool:
        """At `maybe_save`: whether an epoch has just ended, and a scheduler has yet to be stepped for it."""
        self._at_maybe_save = now = self._counts()
        is_pending = self._ends_epoch and len(_moved(self._at_epoch_start, now)) < len(now)
        self._waited = is_pending and not self._waited and not any(map(_would_end_epoch, self._loaders))
        return self._waited

    def _counts(self) -> dict[str, object]:
        return {name: _count(scheduler) for name, scheduler in self._schedulers.items()}


def _count(scheduler: Any) -> object:
    """One that is written by hand counts in some whole number of its own."""
    if hasattr(scheduler, "last_epoch"):
        return scheduler.last_epoch
    return [value for value in getattr(scheduler, "__dict__", {}).values() if type(value) is int]


def _would_end_epoch(loader: Loader) -> bool:
    """Whether a resume would take the script through the rest of this epoch's turn."""
    loop = epoch_loop_of(loader).save(history_of(loader).latest.position, lambda: {"step"})
    return loop is not None and bool(loop["unfinished"])


def _moved(then: Mapping[str, object], now: Mapping[str, object]) -> set[str]:
    return {name for name, count in now.items() if count != then[name]}
