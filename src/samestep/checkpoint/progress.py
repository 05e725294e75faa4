"""How far a run has come, which names its checkpoints."""

from collections.abc import Iterator, Mapping
from typing import Any

from samestep.loading.batch import Batch, portion_of
from samestep.loading.loader import Loader, identity_of, state_at, trail_of
from samestep.loading.trail import Bookmark


class Progress:
    """With one loader, `step` is its position. With several, it moves with the fastest at each look."""

    def __init__(
        self,
        loaders: Mapping[str, Loader],
        step: int | None,
        *,
        has_step: bool,
        objects: Mapping[str, Any] | None = None,
    ) -> None:
        self._loaders = loaders
        self._positions = {name: loader.step for name, loader in loaders.items()}
        self.step = max(self._positions.values(), default=0) if step is None else step
        # Where each loader stood after the furthest of its batches that a Step took.
        self._trained: dict[str, Bookmark] = {}
        self._untried: dict[str, Bookmark] = {}
        if has_step and len(loaders) == 1:
            self._untried = {name: trail_of(loader).latest for name, loader in loaders.items()}
        self._read_ahead: set[str] = set()

    def trained_on(self, batch: Batch) -> None:
        portion = portion_of(batch)
        for name, loader in self._loaders.items():
            if portion.identity is identity_of(loader) and (after := portion.after) is not None:
                self._trained[name] = max(after, self._trained.get(name, after), key=Bookmark.order)
                if loader.step > after.position.step:
                    self._read_ahead.add(name)

    def look(self, *, in_loop: bool = False) -> Mapping[str, dict[str, Any]]:
        """Bring `step` up to date. Returns the state to save for each loader that is ahead of training.

        A loop that reads ahead, or ends with `break` or in a `zip`, has drawn batches that it never trained
        on. Reading a state from the result may be a joint call.
        """
        ahead = {
            name: bookmark
            for name, last in (self._untried | self._trained).items()
            if (bookmark := self._first_untrained(name, last)) is not None
        }
        moved = 0
        for name, loader in self._loaders.items():
            position = ahead[name].position.step if name in ahead else loader.step
            moved = max(moved, position - self._positions[name])
            self._positions[name] = position
        self.step += moved
        return _States(self._loaders, ahead)

    def _first_untrained(self, name: str, last: Bookmark) -> Bookmark | None:
        """None if that is the batch that the loader gives next."""
        trail = trail_of(self._loaders[name])
        first = max(last, trail.sought, key=Bookmark.order)
        drawn = trail.latest.position.step - first.position.step
        # A loop that takes one batch at a time, and has let go of several untrained, meant to leave them.
        passed = drawn > 1 and name not in self._read_ahead and not trail.is_held(first.position.step)
        return first if drawn > 0 and not passed else None


class _States(Mapping[str, dict[str, Any]]):
    """Worked out when read, since most looks lead to no save."""

    def __init__(self, loaders: Mapping[str, Loader], bookmarks: dict[str, Bookmark]) -> None:
        self._loaders, self._bookmarks = loaders, bookmarks

    def __getitem__(self, name: str) -> dict[str, Any]:
        return state_at(self._loaders[name], self._bookmarks[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._bookmarks)

    def __len__(self) -> int:
        return len(self._bookmarks)
