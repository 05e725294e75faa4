"""Brings a script's own loop over epochs back to where its checkpoint was taken.

`for epoch in range(3)` starts over on a resume, and `for epoch in range(loader.epoch, 3)` does not. The first
is known by its variables, which are as they were at step 0. The epochs that it has behind it are then empty.
"""

from collections.abc import Callable, Collection, Mapping
from types import FrameType
from typing import Any, NamedTuple

from samestep.loading.turns import Turn, spots, turn_at
from samestep.order.order import Position


class Return(NamedTuple):
    """One `for batch in loader` of a resumed script, up to the first that has batches."""

    # The script's loop began again at its first turn.
    starts_over: bool
    # The empty loops that are still to come, this one included.
    empty: int
    # The checkpoint was taken inside this loop.
    is_saved_one: bool


class EpochLoop:
    """Follows a script that takes each epoch in one `for batch in loader`.

    Attributes:
        is_open: Whether the latest of those loops has yet to run out.
        listener: Called with each `Return`.
    """

    def __init__(self, built_in: FrameType) -> None:
        self._outside = spots(built_in)
        self._first: Turn | None = None
        self._latest: Turn | None = None
        self._epoch, self.is_open = 0, False
        self._saved: Mapping[str, Any] | None = None
        # Of the resumed script's next loop, once it has had one.
        self._next: int | None = None
        self._starts_over = False
        self.listener: Callable[[Return], None] | None = None

    @property
    def is_known(self) -> bool:
        return self._first is not None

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
        if (position.step and not self.is_known) or (turn := turn_at(frame, self._outside)) is None:
            return False
        if self._saved is not None:
            if self._return(self._saved, turn, position.epoch):
                return True
        elif not position.step:
            self._first = turn
        elif position.step != position.epoch_step or (self._first and turn.values == self._first.values):
            self.leave()  # Its turns are not epochs.
        self._latest, self._epoch, self.is_open = turn, position.epoch, True
        return False

    def leave(self) -> None:
        """The script takes its batches in another way."""
        self._first = self._saved = self.listener = None

    def save(self, position: Position, steering: Callable[[], Collection[str]]) -> Mapping[str, Any] | None:
        """`steering` names the attributes and methods by which a turn's end could change the run."""
        if self._saved is not None:
            return self._saved
        if self._first is None or self._latest is None or not position.step or position.epoch < self._epoch:
            return None
        has_ended = self.is_open and position.epoch > self._epoch
        return {
            "first": self._first.values,
            "bounds": self._first.bounds,
            "latest": self._latest.values,
            "epoch": self._epoch,
            "open": self.is_open,
            "unfinished": has_ended and not self._latest.rest.isdisjoint(steering()),
        }

    def restore(self, saved: Mapping[str, Any] | None) -> None:
        self.leave()
        if saved is not None:
            self._first = Turn(list(saved["first"]), list(saved["bounds"]), frozenset())
            self._saved, self._next = saved, None

    def _return(self, saved: Mapping[str, Any], turn: Turn, epoch: int) -> bool:
        if self._next is None:
            again = saved["unfinished"] and turn.values in (saved["first"], saved["latest"])
            shown = saved["epoch"] if again else epoch
            # As in `range(3 - loader.epoch)`, the script may count the epochs that are left.
            counts_left = any(
                then - now == shown or (turn.subtracts and not then)
                for then, now in zip(saved["bounds"], turn.bounds, strict=False)
                if then is not None and now is not None and then != now
            )
            self._starts_over = turn.values == saved["first"] and not counts_left
            self._next = 0 if self._starts_over else shown
        number, self._next = self._next, self._next + 1
        if self.listener is not None:
            self.listener(
                Return(self._starts_over, epoch - number, saved["open"] and number == saved["epoch"])
            )
        if number >= epoch:
            self._saved = self.listener = None
        return number < epoch
