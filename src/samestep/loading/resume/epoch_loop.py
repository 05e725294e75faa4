"""Brings a script's own loop over epochs back to where its checkpoint was taken.

`for epoch in range(3)` starts over on a resume, and `for epoch in range(loader.epoch, 3)` does not. The first
is known by its variables, which are as they were at step 0. The epochs that it has behind it are then empty.
"""

import platform
from collections.abc import Callable, Collection, Mapping
from types import FrameType
from typing import Any, NamedTuple

from samestep.loading.resume import bytecode
from samestep.loading.resume.frames import Iteration, iteration_at, spots
from samestep.order.order import Position

_WAY_OUT = "Take the count from loader.step or loader.epoch, or write loader.repeat(steps=N)."
_NOT_EPOCHS = (
    "The script's loop started over after the resume, and its turns are not whole epochs, so it would train "
    f"on past the end of an unbroken run. {_WAY_OUT}"
)
_LOOK = (
    "The script draws a batch before its loop, which after the resume is one that an unbroken run trains on. "
    "Look at it before building Checkpoints."
)
_UNREADABLE = (
    f"samestep cannot read the bytecode of Python {platform.python_version()}, so it cannot tell whether the "
    "script's loop over epochs started over after the resume. Upgrade samestep, or write "
    "loader.repeat(epochs=N)."
)


class Reentry(NamedTuple):
    """One `for batch in loader` of a resumed script, up to the first that has batches."""

    # The script's loop began again at its first iteration.
    starts_over: bool
    # The empty loops that are still to come, this one included.
    empty: int
    # The checkpoint was taken inside this loop.
    is_saved_one: bool
    has_set_rate: bool = False


class _Start(NamedTuple):
    """The first iteration that the run took from one place in the script."""

    place: str
    statement: list[int]
    values: list[Any]
    bounds: list[int | None]
    epoch: int
    # The batches that the script had drawn from its first epoch by then.
    looks: int


class EpochLoop:
    """Follows a script that takes each epoch in one `for batch in loader`.

    Attributes:
        is_open: Whether the latest of those loops has yet to run out.
        listener: Called with each `Reentry`.
    """

    def __init__(self, built_in: FrameType, tell: Callable[[str], None]) -> None:
        self._outside, self._tell = spots(built_in), tell
        self._starts: list[_Start] = []
        # The latest iteration's values, and what the rest of it does.
        self._latest: list[Any] | None = None
        self._rest: frozenset[str] = frozenset()
        # An iteration whose iterator has not been asked for a batch, and whether the run has it behind it.
        self._idle: tuple[Iteration, bool] | None = None
        # Whether the latest batch came from `repeat`.
        self._repeats = False
        self._epoch, self._step, self.is_open = 0, 0, False
        # Whether an iteration has left its epoch early, and whether one has had more than a look at a batch.
        self._is_cut = self._is_long = False
        # If a checkpoint's iterations were not whole epochs, the one that the script must not be in again.
        self._behind: _Start | None = None
        self._fault: str | None = None
        self._saved: Mapping[str, Any] | None = None
        self._resumed = Position()
        # Of the resumed script's next loop, once it has had one.
        self._next: int | None = None
        self._starts_over = False
        self.listener: Callable[[Reentry], None] | None = None

    @property
    def is_known(self) -> bool:
        return bool(self._starts)

    @property
    def is_returning(self) -> bool:
        return self._saved is not None

    @property
    def unfinished(self) -> int | None:
        """An epoch that has had its batches, but not what the script does to the run after them."""
        saved = self._saved
        return saved["epoch"] if saved is not None and saved["unfinished"] and self._next is None else None

    def enter(self, frame: FrameType, position: Position) -> bool:
        """Whether the loop that begins in this frame is one that the run has behind it."""
        if not bytecode.is_readable():
            return False
        may_start = self._repeats or not position.epoch
        if not (self.is_known or may_start) or (now := iteration_at(frame, self._outside)) is None:
            return False
        idle = self._idle
        if idle is None or (idle[0].values, idle[0].statement) != (now.values, now.statement):
            idle = self._idle = now, self._enter(now, position)
        return idle[1]

    def on_next(self, *, is_behind: bool) -> str | None:
        """At a loop's first `next`. Returns why an unbroken run would not take this batch here, once."""
        self._idle = None
        if is_behind:
            return None
        fault, self._fault, self._behind = self._fault, None, None
        return fault

    def on_repeat(self) -> None:
        """Before the first batch from `repeat`."""
        if self._saved is not None and self._next is None:
            self._behind = self._starts[0]
        elif self.listener is not None:
            self.listener(Reentry(self._starts_over, 0, is_saved_one=False))
        self._saved = self.listener = None
        self._repeats, self.is_open = True, False

    def save(self, position: Position, effects: Callable[[], Collection[str]]) -> Mapping[str, Any] | None:
        """`effects` names the attributes and methods by which an epoch's end could change the run."""
        if self._saved is not None:
            return self._saved
        if not self._starts or not position.step or position.epoch < self._epoch:
            return None
        if self._is_cut and (not self._is_long or self._latest == self._starts[0].values):
            return None
        has_ended = self.is_open and position.epoch > self._epoch and not self._is_cut
        return {
            "starts": [start._asdict() for start in self._starts],
            "latest": self._latest,
            "epoch": self._epoch,
            "open": self.is_open,
            "cut": self._is_cut,
            "unfinished": has_ended and not self._rest.isdisjoint(effects()),
        }

    def restore(self, saved: Mapping[str, Any] | None, position: Position) -> None:
        self._forget()
        if not bytecode.is_readable():
            self._fault = _UNREADABLE if position.step else None
        if saved is None or self._fault is not None:
            return
        self._starts = [_Start(**start) for start in saved["starts"]]
        self._latest, self._epoch, self._resumed = saved["latest"], saved["epoch"], position
        if saved["cut"]:
            self._behind, self._is_cut, self._is_long = self._starts[0], True, True
        else:
            self._saved, self._next = saved, None

    def _forget(self) -> None:
        self._starts, self._rest = [], frozenset()
        self._is_cut = self._is_long = self._repeats = self.is_open = False
        self._saved = self.listener = self._behind = self._fault = self._latest = self._idle = None

    def _enter(self, now: Iteration, position: Position) -> bool:
        if self._saved is not None:
            if self._reenter(self._saved, now, position):
                return True
        elif not position.step or not self.is_known:
            self._forget()
        elif self._behind is not None:
            is_back = (now.values, now.bounds) == (self._behind.values, self._behind.bounds)
            self._fault = _NOT_EPOCHS if is_back else None
        elif self._repeats or position.step != position.epoch_step:
            # A look at a few batches, in a loop of its own, leaves the first epoch to the next loop.
            if not position.epoch and all(start.statement != now.statement for start in self._starts):
                self._forget()
            else:
                self._is_cut = True
        elif not self._is_cut and (start := self._start_at(now)) and now.values == start.values:
            self._forget()  # Its iterations are not epochs.
            return False
        self._note(now, position.epoch, 0 if position.epoch else position.step)
        self._is_long |= self._latest is not None and position.step > self._step + 1
        self._latest, self._rest, self._repeats = now.values, now.rest, False
        self._epoch, self._step, self.is_open = position.epoch, position.step, True
        return False

    def _start_at(self, now: Iteration) -> _Start | None:
        return next((start for start in self._starts if start.place == now.place), None)

    def _note(self, now: Iteration, epoch: int, looks: int = 0) -> None:
        if self._start_at(now) is None:
            self._starts.append(_Start(now.place, now.statement, now.values, now.bounds, epoch, looks))

    def _reenter(self, saved: Mapping[str, Any], now: Iteration, position: Position) -> bool:
        epoch = self._resumed.epoch if self._fault == _LOOK else position.epoch
        if is_first := self._next is None:
            if self._starts[0].looks and position.step != self._resumed.step:
                self._fault, epoch = _LOOK, self._resumed.epoch
            self._next = self._number_of_first(saved, now, epoch)
        assert self._next is not None
        number, self._next = self._next, self._next + 1
        self._note(now, number)
        if self._starts_over and number == saved["epoch"] and now.values != saved["latest"]:
            self._fault = (
                f"The script's loop started over after the resume, and counts {now.values} in the epoch "
                f"where it had counted {saved['latest']}, so it would end elsewhere. {_WAY_OUT}"
            )
        if is_first and number < epoch:
            self._tell(
                f"samestep: the run has had {epoch} of its epochs, so `for batch in loader` gives no batches "
                "in those. An epoch's summary, such as total / n, must cope with none."
            )
        if self.listener is not None:
            is_saved_one = saved["open"] and number == saved["epoch"]
            self.listener(Reentry(self._starts_over, epoch - number, is_saved_one, now.has_set_rate))
        if number >= epoch:
            self._saved = self.listener = None
        return number < epoch

    def _number_of_first(self, saved: Mapping[str, Any], now: Iteration, epoch: int) -> int:
        """The epoch that the resumed script's first iteration stands for."""
        # An edit may have moved the lines.
        same = [start for start in self._starts if start.statement == now.statement]
        start = self._start_at(now) or (same or self._starts)[0]
        if not same and start.statement[0] == now.statement[0]:
            self._starts_over = False  # It has passed over the loops that the run has been in.
            return epoch
        again = saved["unfinished"] and now.values in (start.values, saved["latest"])
        shown: int = saved["epoch"] if again else epoch
        # As in `range(3 - loader.epoch)`, the script may count the epochs that are left.
        counts_left = any(
            old - new == shown - start.epoch or (now.subtracts and old == start.epoch)
            for old, new in zip(start.bounds, now.bounds, strict=False)
            if old is not None and new is not None and old != new
        )
        self._starts_over = now.values == start.values and not counts_left
        return start.epoch if self._starts_over else shown
