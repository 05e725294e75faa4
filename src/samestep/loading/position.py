"""Where a loader stands, and which of its batches the loop still holds."""

import weakref
from typing import NamedTuple

from samestep.order.order import Position


class Bookmark(NamedTuple):
    """All that a loader's state holds, between two batches."""

    position: Position
    skipped: int = 0
    # The calls of `load_state_dict` so far.
    seeks: int = 0

    def order(self) -> tuple[int, int]:
        return self.seeks, self.position.step


class LoaderHistory:
    """Where a loader stands, and how it came there.

    Attributes:
        latest: After the latest batch.
        last_seek: Where `load_state_dict` last led.
        opened: The furthest step whose micro-batches the script itself has taken.
    """

    def __init__(self) -> None:
        self.latest = self.last_seek = Bookmark(Position())
        self.opened = -1
        self._held: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def seek(self, position: Position, skipped: int) -> None:
        self.latest = self.last_seek = Bookmark(position, skipped, self.latest.seeks + 1)
        self.opened = -1
        self._held.clear()

    def advance(self, batch: object, after: Position, skipped: int) -> Bookmark:
        self._held[self.latest.position.step] = batch
        self.latest = Bookmark(after, skipped, self.latest.seeks)
        return self.latest

    def is_held(self, step: int) -> bool:
        return step in self._held
