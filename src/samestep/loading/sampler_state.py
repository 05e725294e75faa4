"""A copy of all that a sampler holds, which shows whether drawing an epoch changed it."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from samestep.loading.holdings import Holdings
from samestep.runtime.checksum import checksum
from samestep.runtime.generators import get_state, set_state
from samestep.runtime.reach import MAX_OBJECTS


class SamplerState:
    """It leaves out the dataset, which many samplers hold.

    Attributes:
        is_whole: False if the sampler holds an iterator, whose position cannot be read.
    """

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self._held = held = Holdings({"sampler": sampler}, without=None if dataset is sampler else dataset)
        self.is_whole = not any(issubclass(type(value), Iterator) for value in held.objects.values())
        self._generators = [(each, get_state(each)) for each in held.generators.values()]
        bulk = [each for each in held.bulk.values() if type(each) is not np.ndarray or each.flags.writeable]
        # Buckets, where there are many.
        outer = (each.values() if isinstance(each, dict) else each for each in bulk if not _is_array(each))
        inner = [item for each in outer for item in islice(each, MAX_OBJECTS) if _is_bucket(item)]
        self._copies = [(each, _copy(each)) for each in (*bulk, *inner)]
        self._edits: list[Any] = []

    def has_changed(self, *, told: int | None = None) -> bool:
        """Storing the epoch that it was `told` is no change, since it is told that again."""
        self._edits += self._held.edits()
        return (
            any(not (type(edit.now) is int and edit.now == told) for edit in self._edits)
            or any(get_state(each) != state for each, state in self._generators)
            or not all(_is_same(*pair) for pair in self._copies)
        )

    def restore(self) -> None:
        for edit in reversed(self._edits + self._held.edits()):
            edit.table.put(edit.key, edit.then)
        for each, state in self._generators:
            set_state(each, state)
        for each, kept in self._copies:
            if _is_same(each, kept):
                continue
            if _is_array(each):
                each[...] = kept
            else:
                each.clear()
                (each.update if isinstance(each, dict | set) else each.extend)(kept)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor)


def _is_bucket(value: Any) -> bool:
    return type(value) in (list, np.ndarray)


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
