"""How far a run has come, which names its checkpoints."""

from collections.abc import Mapping
from typing import Any

from samestep.checkpoint.state.lazy import LazyMapping
from samestep.checkpoint.state.repeated_epochs import RepeatedEpochs
from samestep.loading.batch import Batch, local_batch_of
from samestep.loading.loader import Loader, changes_of, epoch_loop_of, history_of, identity_of, state_at
from samestep.loading.position import Bookmark
from samestep.loading.resume.bytecode import RATE


class StepCounter:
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
            self._untried = {name: history_of(loader).latest for name, loader in loaders.items()}
        # Where each stood when the loop last went on with none of its batches waiting.
        self._passed: dict[str, Bookmark] = {}
        self._read_ahead: set[str] = set()
        # The loaders whose batches the script opens itself before a Step takes them.
        self._opens_first: set[str] = set()
        # The batches that the loop left out before each of its last two steps.
        self._gaps: dict[str, list[int]] = {name: [] for name in loaders}
        returning = [loader for loader in loaders.values() if epoch_loop_of(loader).is_returning]
        self._repeated_epochs = RepeatedEpochs(returning, objects or {}) if returning else None

    def trained_on(self, batch: Batch) -> None:
        local_batch = local_batch_of(batch)
        for name, loader in self._loaders.items():
            if local_batch.identity is identity_of(loader) and (after := local_batch.after) is not None:
                last = self._trained.get(name, after)
                if after.seeks == last.seeks and after.position.step > last.position.step:
                    self._gaps[name] = [*self._gaps[name][-1:], batch.step - last.position.step]
                self._trained[name] = max(after, last, key=Bookmark.order)
                if loader.step > after.position.step:
                    self._read_ahead.add(name)
                if history_of(loader).opened >= batch.step:
                    self._opens_first.add(name)

    def look(self, *, in_loop: bool = False) -> Mapping[str, dict[str, Any]]:
        """Bring `step` up to date. Returns what to save in place of loaders' own states.

        A loop that reads ahead, or ends with `break` or in a `zip`, has drawn batches that it never trained
        on. Reading a state from the result may be a joint call.

        Args:
            in_loop: The loop goes on from here.
        """
        if self._repeated_epochs is not None:
            self._repeated_epochs.on_save()
        ahead = {
            name: bookmark
            for name, last in (self._untried | self._trained).items()
            if (bookmark := self._first_untrained(name, last, in_loop)) is not None
        }
        moved = 0
        for name, loader in self._loaders.items():
            position = ahead[name].position.step if name in ahead else loader.step
            moved = max(moved, position - self._positions[name])
            self._positions[name] = position
        self.step += moved
        if in_loop:
            self._passed = {
                name: history_of(self._loaders[name]).latest for name in self._loaders.keys() - ahead
            }
        looping = {
            name: history_of(each).latest
            for name, each in self._loaders.items()
            if epoch_loop_of(each).is_known
        }
        bookmarks = looping | ahead
        # Lazily, since most looks lead to no save.
        return LazyMapping(bookmarks, lambda name: _state(self._loaders[name], bookmarks[name]))

    def _first_untrained(self, name: str, last: Bookmark, in_loop: bool) -> Bookmark | None:
        """None if that is the batch that the loader gives next."""
        history = history_of(self._loaders[name])
        first = max(last, history.last_seek, self._passed.get(name, last), key=Bookmark.order)
        step, gaps = first.position.step, self._gaps[name]
        if (drawn := history.latest.position.step - step) <= 0:
            return None
        # A loop that takes one batch at a time may mean to leave some. A `zip` drops one as it ends.
        is_dropped = not history.is_held(step) and (drawn > 1 or in_loop)
        is_used = history.opened >= step + drawn - 1 and name not in self._opens_first
        is_usual = len(gaps) == 2 and history.latest.position.step - last.position.step <= min(gaps)
        return None if name not in self._read_ahead and (is_dropped or is_used or is_usual) else first


def _state(loader: Loader, bookmark: Bookmark) -> dict[str, Any]:
    # A scheduler's `step` affects the run, as do a rate and whatever the data code has.
    loop = epoch_loop_of(loader).save(bookmark.position, lambda: {"step", RATE, *changes_of(loader).names()})
    return state_at(loader, bookmark) | ({} if loop is None else {"loop": dict(loop)})
