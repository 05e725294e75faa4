"""Tells datasets their epoch, in whichever process reads them."""

import operator
import weakref
from typing import Any

from samestep.loading.fetch.digests import digest_of
from samestep.loading.isolation import isolated
from samestep.loading.sources.members import outermost
from samestep.loading.state.data_objects import DataObjects

_COPIED_BYTES = 256 * 2**20
# Who told each dataset last, by the dataset's id. Training, evaluation and a sampler may share one.
_tellers: "weakref.WeakValueDictionary[int, EpochSetter]" = weakref.WeakValueDictionary()


class EpochSetter:
    """Calls `set_epoch` on a dataset, or on those inside it.

    Attributes:
        notes: What those calls showed to break the promise.
    """

    def __init__(self, dataset: Any, seed: int) -> None:
        # Each is left to tell its own members.
        self.listeners = list(outermost(dataset, lambda each: callable(getattr(each, "set_epoch", None))))
        self.notes: tuple[tuple[str, str], ...] = ()
        self._seed = seed
        self._furthest: dict[int, int] = {}
        self._told: dict[int, tuple[int, int, int]] = {}

    def tell(self, epoch: int) -> None:
        """Leaves out a dataset that was last told the same."""
        for number, listener in enumerate(self.listeners):
            last, call = _tellers.get(id(listener)), (self._seed, epoch, number)
            if last is None or last._told[id(listener)] != call:
                length = operator.length_hint(listener)
                furthest = -1 if last is None else last._furthest[id(listener)]
                if epoch > furthest + 1:
                    self._catch_up(listener, number, range(furthest + 1, epoch + 1))
                else:
                    self._call(listener, number, epoch)
                if operator.length_hint(listener) != length:
                    self.notes = (_resized(listener, length),)
            self._furthest[id(listener)] = max(epoch, -1 if last is None else last._furthest[id(listener)])
            self._told[id(listener)], _tellers[id(listener)] = call, self

    def _call(self, listener: Any, number: int, epoch: int) -> None:
        with isolated(self._seed) as streams:
            streams.key("set_epoch", epoch, number)
            listener.set_epoch(epoch)

    def _catch_up(self, listener: Any, number: int, epochs: range) -> None:
        """After a resume. One that builds on its last call, as by shuffling in place, is told every epoch."""
        before = DataObjects({"dataset": listener}).snapshot(_COPIED_BYTES)
        self._call(listener, number, epochs[-1])
        if all(type(edit.now) is int and edit.now == epochs[-1] for edit in before.changes()):
            return
        once = DataObjects({"dataset": listener}).snapshot(_COPIED_BYTES)
        self._call(listener, number, epochs[-1])
        if any(digest_of(edit.then) != digest_of(edit.now) for edit in once.changes()):
            before.restore()
            for epoch in epochs:
                self._call(listener, number, epoch)


def _resized(dataset: Any, length: int) -> tuple[str, str]:
    return (
        "data-state",
        f"set_epoch changed the length of the {type(dataset).__name__} from {length} to {len(dataset)}, and "
        "the loader keeps the one that it was built with. Keep the length, and choose each epoch's samples "
        "with sampler=.",
    )
