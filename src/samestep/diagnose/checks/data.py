"""Fetches a micro-batch again, to learn whether it follows anything but its samples and its step.

Caches and open files stay as the data code left them, since only it knows what belongs together. What a
repeat of the same fetch still changes is a tally, and is taken back.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from operator import is_
from typing import Any

from samestep.loading.batch import MicroBatch
from samestep.loading.fetch.digests import values_in
from samestep.loading.state.data_objects import DataObjects, is_plain
from samestep.observers import Fetch, Observer
from samestep.runtime.objects.snapshot import Change, undo
from samestep.runtime.objects.tables import ABSENT, DictTable, is_array

# The first fetch is checked, and then one in so many.
_EVERY = 4096
_COPIED_BYTES = 2**20
# Prime, so that what the data code does at every nth count stays rare.
_FAR_AHEAD = 1_000_003

Values = dict[str, object] | None


class Refetcher(Observer):
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.roots = roots
        self._calls = 0

    def on_fetch(self, fetch: Fetch) -> MicroBatch:
        call, self._calls = self._calls, self._calls + 1
        if call % _EVERY or (again := fetch.repeatable()) is None:
            return fetch()
        refetch = _Refetch(self.roots, again)
        part = fetch()
        if (difference := refetch.difference(part, is_first=not call)) is None:
            return part
        message = (
            f"The micro-batch of the samples {part.indices[:8].tolist()} {difference}. So it changes with "
            "the number of processes and workers, and after a resume. Let a sample depend only on its index, "
            "on set_epoch, and on generators that are global or were built before the loop. Copy a stored "
            "sample before you change it."
        )
        return replace(part, notes=(*part.notes, ("data-state", message)))

    def on_probe(self, fetch: Fetch) -> MicroBatch:
        objects = DataObjects(self.roots)
        before = objects.snapshot(_COPIED_BYTES)
        part = fetch()
        if made := {change.place: change for change in before.changes()}:
            after = objects.snapshot(_COPIED_BYTES)
            fetch()
            for tally in filter(_is_tally, after.changes()):
                tally.put(made.get(tally.place, tally).then)
        return part


class _Refetch:
    """Built before the fetch that it repeats."""

    def __init__(self, roots: Mapping[str, Any], again: Callable[[bool], MicroBatch]) -> None:
        self._objects, self._again = DataObjects(roots), again
        self._ignored = set(map(id, self._objects.objects.values()))
        self._before = self._objects.snapshot(_COPIED_BYTES)

    def difference(self, part: MicroBatch, *, is_first: bool) -> str | None:
        first, made = values_in(part.data, self._ignored), self._before.changes()
        after = self._objects.snapshot(_COPIED_BYTES)
        second = self._repeat()
        changed = after.changes()
        tallies = list(filter(_is_tally, changed))
        found = _difference(first, second, "when it is fetched again", changed or made)
        if found is None and (counts := [tally for tally in tallies if type(tally.now) is int]):
            for count in counts:
                count.put(count.now + _FAR_AHEAD)
            found = _difference(first, self._repeat(), "later in the run", counts)
        undo(tallies)
        kept = [change for change in made if change.place not in {tally.place for tally in tallies}]
        if found is None and second is not None and is_first and kept and all(map(_can_be_forgotten, kept)):
            return self._beside_a_new_process(kept)
        return found

    def _beside_a_new_process(self, kept: list[Change]) -> str | None:
        """A cache changes nothing. One of augmented samples does, and so does a vocabulary that grows."""
        remembering = self._repeat(variant=True)
        self._before.restore()
        new = self._repeat(variant=True)
        self._before.restore()
        self._repeat()
        return _difference(remembering, new, "in a process that has not fetched them before", kept)

    def _repeat(self, *, variant: bool = False) -> Values:
        try:
            return values_in(self._again(variant).data, self._ignored)
        except Exception:  # A collator may take its samples apart, which does no harm in one epoch.
            return None


def _difference(one: Values, other: Values, when: str, changes: list[Change]) -> str | None:
    if one is None or other is None or one == other:
        return None
    path = next(path for path in one | other if one.get(path) != other.get(path))
    where = f" in its field {path}" if path else ""
    changed = f", and fetching changes {', '.join(change.name for change in changes[:4])}" if changes else ""
    return f"differs{where} {when}{changed}"


def _is_tally(change: Change) -> bool:
    """A number, a list that grew, or counts that rose."""
    then, now = change.then, change.now
    if isinstance(then, list | tuple) and isinstance(now, list | tuple):
        is_longer = len(then) < len(now) and all(map(is_, then, now))
        return is_longer or (len(then) == len(now) and all(map(_has_risen, then, now)))
    if is_array(then) and is_array(now):
        return then.shape == now.shape and is_plain(now) and bool((then <= now).all())
    return isinstance(then, Real) and isinstance(now, Real)


def _has_risen(then: Any, now: Any) -> bool:
    return then is now or (isinstance(then, int | float) and isinstance(now, int | float) and then <= now)


def _can_be_forgotten(change: Change) -> bool:
    """A whole number in an attribute may say where a file or a buffer stands, which would not go back."""
    is_whole = isinstance(change.now, Real) and not isinstance(change.now, float)
    is_position = is_whole and not isinstance(change.table, DictTable)
    return not is_position and all(value is ABSENT or is_plain(value) for value in (change.then, change.now))
