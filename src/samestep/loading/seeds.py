"""Which seed a loader takes as it begins: the latest `seed_everything`'s, and not another loader's."""

import gc
import math
import weakref
from collections.abc import Mapping
from functools import cached_property
from itertools import count
from typing import Any

import torch.distributed as dist

from samestep.arguments import whole_number
from samestep.loading.indexed.orders import describe
from samestep.loading.sources.fingerprints import digest, fingerprints_in, is_attribute
from samestep.loading.sources.members import attributes_of, is_remote
from samestep.loading.sources.refusals import is_stream
from samestep.order.seeds import derive_seed
from samestep.runtime.objects.tables import SCALARS
from samestep.runtime.rng.seeding import chosen_seed
from samestep.runtime.run import active_context

_clock = count(1)
_living: "weakref.WeakSet[LoaderSeed]" = weakref.WeakSet()
# The seeds of `seed_everything` that this process's loaders have begun with, in turn.
_chosen: list[int] = []


class LoaderSeed:
    """The seed of a loader that was given none.

    Its loader alone holds it, so a loader that is built for each epoch leaves its number to the next.

    Attributes:
        seed: None until the loader has begun.
        number: 0, unless one over another dataset was built earlier, or has taken that.
    """

    def __init__(self, dataset: Any, of_run: int) -> None:
        self._of_run = of_run
        self._dataset, self._run, self._built = dataset, active_context(), next(_clock)
        self._began = math.inf
        # As it is built, since reading may change it. Of a stream, which has no fingerprints, all counts.
        held = [
            each for each in attributes_of(dataset).values() if type(each) in SCALARS or is_stream(dataset)
        ]
        names = [getattr(each, "__qualname__", each) for each in (type(dataset), *held)]
        self._outline = digest(names, movable=True)
        self.seed: int | None = None
        self.number = 0
        _living.add(self)

    def begin(self) -> int | None:
        """The seed of the loader's order and noise. None if a checkpoint has given it."""
        return self._take(_latest_seed(self._of_run)) if self.seed is None else None

    def save(self) -> dict[str, Any]:
        state = {} if self.seed in (None, self._of_run) else {"seed": self.seed}
        return {**state, "number": self.number} if self.number else state

    def restore(self, state: Mapping[str, Any]) -> int | None:
        """As `begin`. Without either entry, a run that has had steps took the run's seed as it is."""
        if not ("seed" in state or "number" in state or (state["step"] and self.seed is None)):
            return None
        seed = whole_number("seed", state.get("seed", self._of_run))
        return self._take(seed, whole_number("number", state.get("number", 0), 0))

    def _take(self, seed: int, number: int | None = None) -> int:
        self.seed, self._began = seed, next(_clock)
        if number is None and self._free_number():
            gc.collect()  # Or the number would follow when the collector last ran.
        self.number = self._free_number() if number is None else number
        return derive_seed(seed, "loader", self.number) if self.number else seed

    def _free_number(self) -> int:
        """Loaders that were built earlier come first, begun or not. So a look at a later one moves none."""
        others = [other for other in _living if other._run is self._run and other is not self]
        numbers = {other: other.number for other in others if other.seed == self.seed}
        # Without a run, nothing ties a loader that has not begun to this one.
        waiting = [
            other for other in others if self._run and other.seed is None and other._built < self._built
        ]
        for each in (*sorted(waiting, key=lambda other: other._built), self):
            same = (number for other, number in numbers.items() if each._repeats(other))
            taken = set(numbers.values())
            numbers[each] = min(same, default=next(number for number in count() if number not in taken))
        return numbers[self]

    def _repeats(self, other: "LoaderSeed") -> bool:
        """The same loader built anew, as for another trial, wants the same batches."""
        if other._dataset is self._dataset:
            return True
        is_alike = self._outline == other._outline and self._fingerprints == other._fingerprints
        # Two of the user's own class that were built side by side may hold anything.
        is_seen = not all(map(is_attribute, self._fingerprints))
        return is_alike and (is_seen or self._built > other._began)

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        if is_stream(dataset := self._dataset):
            return {"the stream": ""}
        return (
            {"the shards": str(describe(dataset))} if is_remote(dataset) else dict(fingerprints_in(dataset))
        )


def _latest_seed(of_run: int) -> int:
    """Rank 0's counts. It is no joint call, since rank 0 may look at a batch alone."""
    if (seed := chosen_seed()) is None:
        return of_run
    rank, size = (0, 1) if not dist.is_initialized() else (dist.get_rank(), dist.get_world_size())
    if (context := active_context()) is not None:  # In a pass, those are the micro-batch's.
        rank, size = context.group.rank, context.group.size
    if size == 1:
        return seed
    if _chosen[-1:] != [seed]:
        _chosen.append(seed)
    store, key = dist.distributed_c10d._get_default_store(), f"samestep/seed_everything/{len(_chosen)}"
    if rank == 0:
        store.set(key, str(seed))
        return seed
    return int(store.get(key))
