"""Keys the random generators that data code owns, as the global ones are."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from samestep.loading.isolation import CPU, isolated_on
from samestep.loading.state.data_objects import DataObjects
from samestep.runtime.objects.snapshot import Change
from samestep.runtime.rng.generators import OwnGenerators
from samestep.runtime.rng.streams import Streams

T = TypeVar("T")


class KeyedRunner:
    """Runs data code in isolation. It looks for generators in the process that first calls `run`."""

    def __init__(self, roots: Mapping[str, Any], seed: int, device: torch.device = CPU) -> None:
        self._roots, self._seed, self._device = roots, seed, device
        self._held: DataObjects | None = None

    def run(self, work: Callable[[Streams], T]) -> T:
        """If `work` builds a generator, as a Hugging Face collator does at first, it runs again with that."""
        known = self._look()
        with isolated_on(self._streams) as streams:
            result = work(streams)
        if self._look().keys() <= known.keys():
            return result
        with isolated_on(self._streams) as streams:
            return work(streams)

    def _look(self) -> dict[str, Any]:
        if self._held is None or any(map(_has_generator, self._held.changes())):
            self._held = DataObjects(self._roots)
            own = OwnGenerators(self._held.generators) if self._held.generators else None
            self._streams = Streams(self._seed, self._device, own)
        return self._held.generators


def _has_generator(change: Change) -> bool:
    return bool(DataObjects({"then": change.then, "now": change.now}).generators)
