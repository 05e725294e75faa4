"""What the script sets in its data code as it goes, such as an augmentation that it switches off."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from samestep.loading.state.data_objects import DataObjects, is_plain
from samestep.nested import map_tensors
from samestep.runtime.devices.checksum import version_of
from samestep.runtime.objects.snapshot import size_of
from samestep.runtime.objects.tables import ABSENT, ITEMS, SCALARS, is_array, is_same, refill

# Of an array or a long list, this many values show whether it was edited in place.
_STAMPED = 256
_MOST_BYTES, _MOST_ITEMS = 64 * 2**20, 2**16
# The path of what holds a value, and its key there.
Place = tuple[str, Any]
Saved = Mapping[str, Mapping[Any, Any]]


class DataSettings:
    """Call `look` before the loader runs any data code, and `accept` after it."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        # What each place held before the script first changed it.
        self._built: dict[Place, Any] = {}
        self._scan()

    @property
    def names(self) -> set[Any]:
        """Of the attributes and methods that the data code has."""
        return self._held.methods.union(*(table.read() for table in self._held.tables))

    def look(self) -> list[str]:
        """The paths of what the script has changed since the last call."""
        if not (edits := self._edits()):
            return []
        for place, then, _ in edits:
            self._built.setdefault(place, then)
        if not all(type(now) in SCALARS and type(then) in SCALARS for _, then, now in edits):
            self._scan()
        return [path for (path, _), _, _ in edits]

    def accept(self) -> None:
        """What has changed since `look` is the data code's own doing, such as its caches."""
        for place, _, _ in self._edits():
            self._built.pop(place, None)

    def forget(self) -> None:
        """The script has only been setting up, which it does again on a resume."""
        self._built.clear()

    def changed(self) -> tuple[dict[str, dict[Any, Any]], dict[str, Any]]:
        """As of `look`: the values that can be saved, by path and key, and the others, by name."""
        now = {place: self._read(place) for place in self._built}
        now = {place: value for place, value in now.items() if not is_same(value, self._built[place])}
        # Values may belong together, as an open file and its number do.
        whole = {path for (path, key), value in now.items() if not (_fits(value) and type(key) in (str, int))}
        saved: dict[str, dict[Any, Any]] = {}
        for (path, key), value in now.items():
            if path not in whole:
                saved.setdefault(path, {})[key] = _copied(value)
        return saved, {_name(place): value for place, value in now.items() if place[0] in whole}

    def has_set(self, names: Collection[str]) -> bool:
        return all(name in map(_name, self._built) for name in names)

    def load(self, saved: Saved, *, only: bool = False) -> None:
        """With `only`, the script's other changes are taken back. `look` then sees it all as the script's."""
        for (path, key), built in self._built.items() if only else ():
            if key not in saved.get(path, ()) and key != ITEMS and type(built) in SCALARS:
                self._put((path, key), built)
        for path, values in saved.items():
            for key, value in values.items():
                self._put((path, key), _copied(value))
                self._built.setdefault((path, key), ABSENT)

    def _scan(self) -> None:
        self._held = DataObjects(self._roots)
        self._tables = {table.path: table for table in self._held.tables}
        self._stamps = list(map(_stamp, self._held.bulk.values()))

    def _edits(self) -> list[tuple[Place, Any, Any]]:
        edits = [((edit.table.path, edit.key), edit.then, edit.now) for edit in self._held.changes()]
        stamps, self._stamps = self._stamps, list(map(_stamp, self._held.bulk.values()))
        if stamps != self._stamps:
            paths = zip(self._held.bulk, stamps, self._stamps, strict=True)
            edits += [((path, ITEMS), ABSENT, ABSENT) for path, then, now in paths if then != now]
        return edits

    def _read(self, place: Place) -> Any:
        path, key = place
        if key == ITEMS:
            return self._held.objects.get(path, ABSENT)
        return self._tables[path].read().get(key, ABSENT) if path in self._tables else self._built[place]

    def _put(self, place: Place, value: Any) -> None:
        path, key = place
        if key == ITEMS:
            present = self._held.objects.get(path)
            if type(present) is type(value) and getattr(present, "shape", 0) == getattr(value, "shape", 0):
                refill(present, value)
        elif path in self._tables:
            present = self._tables[path].read().get(key)
            device = present.device if isinstance(present, Tensor) else "cpu"
            self._tables[path].put(key, map_tensors(value, lambda tensor: tensor.to(device)))


def _name(place: Place) -> str:
    path, key = place
    return path if key == ITEMS else f"{path}.{key}"


def _fits(value: Any) -> bool:
    if is_array(value):
        return is_plain(value) and size_of(value) <= _MOST_BYTES
    return (type(value) not in (list, tuple, dict) or len(value) <= _MOST_ITEMS) and is_plain(value)


def _copied(value: Any) -> Any:
    return copy.deepcopy(map_tensors(value, Tensor.detach))


def _stamp(value: Any) -> object:
    if isinstance(value, Tensor):
        return version_of(value)
    if isinstance(value, np.ndarray):
        return value.flat[:: value.size // _STAMPED + 1].tobytes() if value.flags.writeable else 0
    return len(value), type(value) is list and list(map(id, value[:: len(value) // 16 + 1]))
