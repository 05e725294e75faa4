"""A copy of what data code holds, which shows what a call changed and can take it back."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from samestep.loading.state.holdings import ITEMS, Edit, Holdings, Table
from samestep.runtime.devices.checksum import checksum
from samestep.runtime.reach import MAX_OBJECTS
from samestep.runtime.rng.generators import get_state, set_state


class Copy:
    """Attributes and short containers are kept by reference, and the rest by value."""

    def __init__(self, held: Holdings, *, most_bytes: float = math.inf) -> None:
        """Arrays and long containers are copied up to `most_bytes` in all, the smallest first."""
        self._held, self._tables = held, held.read()
        self._generators = [(path, each, get_state(each)) for path, each in held.generators.items()]
        self._bulk: list[tuple[str, Any, Any]] = []
        for path, value in sorted(held.bulk.items(), key=lambda entry: size_of(entry[1])):
            if type(value) is np.ndarray and not value.flags.writeable:
                continue
            if (most_bytes := most_bytes - size_of(value)) >= 0:
                parts = (value, *_buckets(value)) if most_bytes == math.inf else (value,)
                self._bulk += [(path, each, _copy(each)) for each in parts]

    @property
    def is_whole(self) -> bool:
        """False if there is an iterator, whose position cannot be read."""
        return not any(issubclass(type(value), Iterator) for value in self._held.objects.values())

    def edits(self) -> list[Edit]:
        """Since the copy was made."""
        edits = self._held.edits_since(self._tables)
        for path, each, state in self._generators:
            if (now := get_state(each)) != state:
                edits.append(Edit(Table(path, (), dict, partial(_put_state, each)), ITEMS, state, now))
        for path, each, kept in self._bulk:
            if not _is_same(each, kept):
                edits.append(Edit(Table(path, (), dict, partial(fill, each)), ITEMS, kept, _copy(each)))
        return edits

    def restore(self) -> None:
        for edit in self.edits():
            edit.table.put(edit.key, edit.then)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor)


def size_of(value: Any) -> int:
    return int(value.nbytes if is_array(value) else 8 * len(value))


def fill(value: Any, _: Any, contents: Any) -> None:
    """In place, since the script may know it by another name."""
    if isinstance(value, Tensor):
        value.data.copy_(contents)
    elif isinstance(value, np.ndarray):
        value[...] = contents
    else:
        value.clear()
        (value.update if isinstance(value, dict | set) else value.extend)(contents)


def _put_state(generator: Any, _: Any, state: Any) -> None:
    set_state(generator, state)


def _buckets(value: Any) -> list[Any]:
    items = () if is_array(value) else value.values() if isinstance(value, dict) else value
    return [item for item in islice(items, MAX_OBJECTS) if type(item) in (list, np.ndarray)]


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)


def _is_same(value: Any, kept: Any) -> bool:
    if isinstance(value, Tensor):
        return value.shape == kept.shape and bool(checksum(value) == checksum(kept))
    if isinstance(value, np.ndarray):
        return bool(value.tobytes() == kept.tobytes())
    try:
        return bool(value == kept)
    except (ValueError, RuntimeError):  # Arrays that have changed places have no truth.
        return False
