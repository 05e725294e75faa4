"""Tells datasets their epoch, in whichever process reads them."""

import weakref
from typing import Any

from samestep.loading.isolation import isolated
from samestep.loading.members import listeners_in

# Who told each dataset last, by the dataset's id. Training and evaluation may share one.
_tellers: "weakref.WeakValueDictionary[int, Epochs]" = weakref.WeakValueDictionary()


class Epochs:
    def __init__(self, dataset: Any, seed: int) -> None:
        self.listeners = list(listeners_in(dataset))
        self._seed = seed
        self._epoch: int | None = None

    def tell(self, epoch: int) -> bool:
        """Call `set_epoch` wherever the last call was another. Returns whether there was any to call."""
        told = False
        for number, listener in enumerate(self.listeners):
            if epoch != self._epoch or _tellers.get(id(listener)) is not self:
                with isolated(self._seed) as streams:
                    streams.key("set_epoch", epoch, number)
                    listener.set_epoch(epoch)
                _tellers[id(listener)], told = self, True
        self._epoch = epoch
        return told
